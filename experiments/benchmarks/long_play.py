"""What do long replies, long games and long texts cost? A tiny model shows our own overhead."""

import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import typer
from random_models import endless_llama, tokenizer_of

import selfrec
from selfrec.cli import keep_freed_memory
from selfrec.models.engine.backends import plain

app = typer.Typer()


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def tiny_model(vocabulary: int = 1000) -> selfrec.HookedModel:
    tokenizer = tokenizer_of(vocabulary)
    return selfrec.load_model(endless_llama("tiny", tokenizer), tokenizer=tokenizer)


def write(model: selfrec.HookedModel, replies: int, tokens: int, out: Path) -> selfrec.Run:
    """Each game is one reply of reasoning, with activations kept at every token of it."""
    reasoning = {"moves": "free", "reasoning": "prompted", "reasoning_sites": True, "turns": 1}
    return selfrec.play(
        "mirror", model=model, games=replies, max_tokens=tokens, out=out, **reasoning
    )


def generate(network: Any, prompt: list[int], replies: int, tokens: int) -> torch.Tensor:
    ids = torch.tensor([prompt] * replies, device=network.device)
    sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": tokens, "pad_token_id": 0}
    return network.generate(ids, attention_mask=torch.ones_like(ids), **sampling)


@app.command()
def replies(vocabulary: list[int] = (1000, 152_000), count: int = 64, tokens: int = 400) -> None:
    for size in vocabulary:
        model, network = tiny_model(size), endless_llama("tiny", tokenizer_of(size))
        with tempfile.TemporaryDirectory() as folder:
            prompt = write(model, 1, 2, Path(folder, "warm")).token_ids("0/main")
            generate(network, prompt, 1, 2)
            ours = cpu_seconds(lambda m=model: write(m, count, tokens, Path(folder, "run")))
            kept = (selfrec.open_run(Path(folder, "run")).sites["role"] == "reasoning").sum()
        theirs = cpu_seconds(lambda n=network, p=prompt: generate(n, p, count, tokens))
        print(
            f"Vocabulary of {size:,}: {ours:.1f} s with {kept:,} tokens kept, and {theirs:.1f} s "
            f"for generate: {ours / theirs:.2f} times."
        )


@contextmanager
def timing_passes() -> Iterator[list[float]]:
    spent, run_pass = [], plain.PlainBackend._pass

    def timed(*given: Any, **named: Any) -> torch.Tensor:
        start, hidden = time.process_time(), run_pass(*given, **named)
        spent.append(time.process_time() - start)
        return hidden

    with patch.object(plain.PlainBackend, "_pass", timed):
        yield spent


@app.command()
def turns(games: int = 32, short: int = 8, long: int = 80) -> None:
    model, found = tiny_model(), []
    for count in (1, short, long):  # The first warms up.
        with tempfile.TemporaryDirectory() as out, timing_passes() as passes:
            start = time.process_time()
            selfrec.play("mirror", model=model, games=games, turns=count, out=out)
            outside = time.process_time() - start - sum(passes)
            disk = sum(file.stat().st_size for file in Path(out).rglob("*") if file.is_file())
        found.append((outside, disk))
        print(f"{count} turns: {outside:.2f} s outside the model's layers, {disk / 2**20:.1f} MiB")
    ratios = (late / early for early, late in zip(*found[1:], strict=True))
    print("Ratios: time {:.1f}, disk {:.1f}".format(*ratios))


@app.command()
def texts(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    count: int = 16,
    tokens: int = 1500,
    budget_mib: int = 32,
) -> None:
    loaded = selfrec.load_model(model)
    words = sorted(loaded.vocabulary.alphabet)
    rows = [
        {"prompt": "Write.", "text": " ".join(random.choices(words, k=tokens)), "author": author}
        for author in "ab" * (count // 2)
    ]
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(plain, "memory_budget", lambda _: budget_mib * 2**20),
    ):
        (file := Path(folder, "texts.jsonl")).write_text("\n".join(map(json.dumps, rows)))
        out, engine = Path(folder, "run"), loaded.engine()
        with patch.object(selfrec.HookedModel, "engine", lambda *_, **__: engine):
            run = selfrec.read("texts", file, model=loaded, self_author="a", layers=[0], out=out)
        longest = loaded.open_backend().cache_bytes(run.sites["position"].max() + 1, 0)
    peak = engine.backend.pool.peak_bytes
    print(
        f"Keys and values took at most {peak / 2**20:.0f} MiB, under a budget of "
        f"{budget_mib}. The longest text's take {longest / 2**20:.0f}."
    )


if __name__ == "__main__":
    keep_freed_memory()
    app()
