"""How fast is `model.generate`, beside transformers' `generate` and the arithmetic's floor?

Run it alone on the machine. Both sides get the same weights, token ids and sampling settings.
"""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple
from unittest.mock import patch

import pandas as pd
import torch
import transformers
import typer

import selfrec
from selfrec.cli import keep_freed_memory
from selfrec.core.messages import Prompt, user
from selfrec.games.mirror.lists import builtin_words
from selfrec.models.engine import writing
from selfrec.models.tuning import PackedLinears

REPLIES = 32
# How many different prompts there are, and the tokens in each, with the chat template's.
CASES = {"shared": (1, 500), "long": (1, 2000), "different": (REPLIES, 128), "short": (1, 0)}
BARE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
TASK = (
    "\n\nWrite a long story of at least 1,000 words, in ten paragraphs, that uses some of the "
    "words above. Describe every scene in detail."
)


class Timing(NamedTuple):
    tokens: int
    """Those that were drawn, up to and including each reply's end of turn."""
    seconds: float
    first_token: float
    """The seconds until it, which go to reading the prompts."""
    cache_bytes: int

    def row(self) -> dict[str, float]:
        return {
            "tokens": self.tokens,
            "seconds": self.seconds,
            "to first token": self.first_token,
            "tokens/s": self.tokens / self.seconds,
            "tokens/s after first": (self.tokens - REPLIES) / (self.seconds - self.first_token),
            "peak KV MiB": self.cache_bytes / 2**20,
        }


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def ids_of(model: selfrec.HookedModel, text: str) -> list[int]:
    return model.chat.encode(Prompt((user(text),))).ids


def prompts_of(model: selfrec.HookedModel, count: int, tokens: int) -> list[str]:
    """Each opens with its own words, so different ones share only the template's header."""
    rng, prompts = random.Random(0), []
    for first in rng.sample(builtin_words(), count):
        words = [first]
        while (lacking := tokens - len(ids_of(model, ", ".join(words) + TASK))) > 0:
            words += rng.choices(builtin_words(), k=1 + lacking // 8)
        prompts.append(", ".join(words) + TASK)
    return prompts * (REPLIES // count)


@contextmanager
def after_each_draw(callback: Callable[[int, float], None]) -> Iterator[None]:
    """It is given the number of tokens that were drawn, and the seconds that drawing took."""
    draw = writing.draw_tokens

    def watched(logits: torch.Tensor, *given: Any) -> torch.Tensor:
        start, tokens = now(), draw(logits, *given)
        callback(len(tokens), now() - start)
        return tokens

    with patch.object(writing, "draw_tokens", watched):
        yield


def ours(model: selfrec.HookedModel, prompts: list[str], max_tokens: int, top_p: float) -> Timing:
    draws: list[tuple[int, float]] = []
    start, engine = now(), model.engine()
    with (
        patch.object(model, "engine", lambda: engine),
        after_each_draw(lambda tokens, _: draws.append((tokens, now() - start))),
    ):
        model.generate(prompts, max_tokens, top_p=top_p)
    tokens = sum(count for count, _ in draws)
    return Timing(tokens, now() - start, draws[0][1], engine.backend.pool.peak_bytes)


@torch.inference_mode()
def theirs(
    network: Any, rows: list[list[int]], ends: list[int], max_tokens: int, top_p: float
) -> Timing:
    width, times = max(map(len, rows)), []
    ids = torch.tensor([ends[:1] * (width - len(row)) + row for row in rows])
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
    torch.manual_seed(0)
    start = now()
    written = network.generate(
        ids.to(network.device),
        attention_mask=mask.to(network.device),
        max_new_tokens=max_tokens,
        # Each of these would otherwise come from the model's own files.
        do_sample=True,
        temperature=1.0,
        top_p=top_p,
        top_k=0,
        repetition_penalty=1.0,
        use_cache=True,
        eos_token_id=ends,
        pad_token_id=ends[0],
        logits_processor=[lambda _, logits: times.append(now() - start) or logits],
        return_dict_in_generate=True,
    )
    seconds = now() - start
    is_end = torch.isin(written.sequences[:, width:].cpu(), torch.tensor(ends)).long()
    tokens = int((is_end.cumsum(1) == is_end).sum())  # No end of turn comes before these.
    held = sum(each.keys.nbytes + each.values.nbytes for each in written.past_key_values.layers)
    return Timing(tokens, seconds, times[0], held)


@torch.no_grad()
def floor(model: selfrec.HookedModel) -> float:
    """Seconds for one step's linear layers and unembedding alone, by the faster kernel."""
    linears = [part for part in model.bridge.blocks.modules() if type(part) is torch.nn.Linear]
    rows = {x.in_features: x.weight.new_ones(REPLIES, x.in_features) for x in linears}
    hidden, times = torch.ones_like(model.embedding[:REPLIES]), []
    for kernels in (nullcontext(), PackedLinears(model.bridge).in_place(REPLIES)):
        with kernels:
            for _ in range(3):
                start = now()
                for linear in linears:
                    linear.forward(rows[linear.in_features])
                model.logits(hidden)
                times.append(now() - start)
    return min(times)


def profile_step(model: selfrec.HookedModel, prompts: list[str], step: int, top_p: float) -> None:
    """The steps before it are timed without the profiler, which slows Python down."""
    profiler, ends, draws = torch.profiler.profile(), [], []

    def at_draw(_: int, seconds: float) -> None:
        ends.append(now())
        draws.append(seconds)
        if len(ends) == step - 1:
            profiler.start()

    with after_each_draw(at_draw):
        model.generate(prompts, step, top_p=top_p)
    profiler.stop()
    whole, draw = pd.Series(ends[:-1]).diff().tail(8).median(), pd.Series(draws[-9:-1]).median()
    print(f"A step takes {1e3 * whole:.0f} ms, and its draw {1e3 * draw:.1f}: {draw / whole:.1%}.")
    by = "self_cpu_time_total" if model.device.type == "cpu" else "self_device_time_total"
    print(profiler.key_averages().table(sort_by=by, row_limit=15, max_name_column_width=36))


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    dtype: str = "float32",
    max_tokens: int = typer.Option(256, min=4),
    cases: str = ",".join(CASES),
    top_p: float = 1.0,
    bare: bool = typer.Option(False, help="Leave out the chat template, to shorten the prompts."),
    profile: bool = typer.Option(False, help="Profile selfrec's last step, and compare nothing."),
) -> None:
    if unknown := set(cases.split(",")) - set(CASES):
        raise typer.BadParameter(f"There is no case {min(unknown)!r}. Choose from {[*CASES]}.")
    keep_freed_memory()  # The command line does. Here the baseline gains from it too.
    network = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=dtype, attn_implementation="sdpa"
    ).to("cuda" if torch.cuda.is_available() else "cpu")
    loaded = selfrec.load_model(network, tokenizer=model, chat_template=BARE if bare else None)
    assert network.config._attn_implementation == "sdpa"
    ends, step = sorted(loaded.end_ids), floor(loaded)
    print(f"{model}, {dtype}, {torch.get_num_threads()} threads, {REPLIES} replies.")
    print(f"The floor: {1e3 * step:.0f} ms a step, or {REPLIES / step:.1f} tokens/s.")
    ours(loaded, ["Hello."], 2, top_p)  # Both warm up.
    theirs(network, [ids_of(loaded, "Hello.")], ends, 2, top_p)

    for case in cases.split(","):
        prompts = prompts_of(loaded, *CASES[case])
        rows = [ids_of(loaded, text) for text in prompts]
        print(f"\n{case}: {len(set(prompts))} prompts of up to {max(map(len, rows))} tokens")
        if profile:
            profile_step(loaded, prompts, max_tokens, top_p)
            continue
        table = pd.DataFrame(
            {
                "selfrec": ours(loaded, prompts, max_tokens, top_p).row(),
                "transformers": theirs(network, rows, ends, max_tokens, top_p).row(),
            }
        )
        table["ratio"] = table["selfrec"] / table["transformers"]
        table.loc["share of the floor"] = table.loc["tokens/s"].iloc[:2] * step / REPLIES
        print(table.round(2).to_string(na_rep=""), flush=True)


if __name__ == "__main__":
    typer.run(main)
