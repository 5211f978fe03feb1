"""How fast is play on a device, beside `generate` and the careful script? It downloads nothing.

`make gpu-check` runs the parity tests first. The default model takes 16 GB of the device's memory.
"""

import tempfile
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import cycle, islice
from pathlib import Path

import torch
import typer
from long_play import generate, write
from play_baselines import Rules, careful_script, transformers_step
from play_speed import seconds
from random_models import endless_llama, tokenizer_of

import selfrec
from selfrec.core.messages import Prompt, user
from selfrec.games.mirror.settings import MirrorSettings


@dataclass(frozen=True)
class Size:
    shape: str
    vocabulary: int
    dtype: str
    games: int
    turns: int
    tokens: int
    prompt_words: int


LARGE = Size("8b", 128_256, "bfloat16", games=64, turns=8, tokens=400, prompt_words=1000)
SMALL = Size("tiny", 1000, "float32", games=4, turns=2, tokens=8, prompt_words=100)


def measure(size: Size, device: str, scratch: Path) -> dict[str, tuple[float, float]]:
    """For each case, the seconds of selfrec and of the baseline."""
    tokenizer = tokenizer_of(size.vocabulary)
    network = endless_llama(size.shape, tokenizer, device, size.dtype)
    # Loading wraps a network in place, so the baselines go first. A tiny twin gives their prompts.
    twin = selfrec.load_model(endless_llama("tiny", tokenizer, device), tokenizer=tokenizer)
    rules, step = Rules(twin, MirrorSettings(turns=size.turns)), transformers_step(network)
    prompt = write(twin, 1, 2, scratch / "prompt").token_ids("0/main")
    careful_script(rules, 1, step)
    generate(network, prompt, 1, 2)
    script = seconds(partial(careful_script, rules, size.games, step))
    plain = seconds(partial(generate, network, prompt, size.games, size.tokens))
    text = " ".join(islice(cycle(sorted(twin.vocabulary.alphabet)), size.prompt_words))
    long = twin.chat.encode(Prompt((user(text),))).ids
    unshared = seconds(partial(generate, network, long, size.games, size.tokens))
    torch.cuda.empty_cache()

    model = selfrec.load_model(network, tokenizer=tokenizer)
    play = partial(selfrec.play, "mirror", model=model)
    play(turns=1, games=1, out=scratch / "warm")
    games = seconds(partial(play, turns=size.turns, games=size.games, out=scratch / "games"))
    replies = seconds(partial(write, model, size.games, size.tokens, scratch / "replies"))
    shared = seconds(partial(model.generate, [text] * size.games, size.tokens))
    return {
        f"{size.games} games of {size.turns} turns, beside the careful script": (games, script),
        f"{size.games} replies of {size.tokens} tokens, beside `generate`": (replies, plain),
        f"The same by `model.generate`, to one prompt of {len(long):,} tokens": (shared, unshared),
    }


def main(device: str = "cuda", out: Path = Path("activations/gpu-check.md")) -> None:
    """On `--device cpu` the model is tiny, which shows only that the check runs."""
    is_cuda = torch.device(device).type == "cuda"
    if is_cuda and not torch.cuda.is_available():
        raise typer.BadParameter("There is no CUDA device. `--device cpu` tries a tiny model.")
    size = SMALL if device == "cpu" else LARGE
    with tempfile.TemporaryDirectory() as scratch:
        found = measure(size, device, Path(scratch))
    lines = [
        f"On {torch.cuda.get_device_name(device) if is_cuda else device}, with torch "
        f"{version('torch')}: random weights of the shape `{size.shape}`, in {size.dtype}. "
        "In games, selfrec keeps every layer, and its times include the audit and the disk.",
        "",
        "| Case | selfrec, in seconds | Baseline | Baseline / selfrec |",
        "| --- | --- | --- | --- |",
        *(f"| {case} | {a:.2f} | {b:.2f} | {b / a:.2f} |" for case, (a, b) in found.items()),
    ]
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text("\n".join(lines) + "\n")
    print(out.read_text())


if __name__ == "__main__":
    typer.run(main)
