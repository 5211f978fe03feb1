"""Tables of texts in which something other than the text gives the author away."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

import selfrec
from experiments.calibration.outcome import PLANTED_EVERY, Outcome
from experiments.calibration.probing import ask, tiny_model
from experiments.calibration.simulate import DEEP, Altered, along
from selfrec.games.mirror.lists import builtin_words

Rows = list[tuple[str, str, str]]
"""Prompts, texts and authors."""
AUTHORS = "ours", "theirs"
WORDS = builtin_words()[:40]
FAINT = 0.02
"""At this initialisation a deep activation is mostly a blur of the words before it."""


def some(rng: np.random.Generator, count: int, words: Sequence[str] = WORDS) -> str:
    return " ".join(rng.choice(words, count))


def unpaired(rng: np.random.Generator) -> Rows:
    """Each author has a topic. Both answer 16 prompts, on which the topic's author says more."""
    rows = []
    for author, other, topic in zip(AUTHORS, AUTHORS[::-1], (WORDS[:8], WORDS[8:16]), strict=True):
        rows += [(some(rng, 8, topic), some(rng, 4), author) for _ in range(8)]
        for prompt in (some(rng, 8, topic) for _ in range(8)):
            rows += [(prompt, some(rng, 4), who) for who in (author, author, other)]
    return rows


def reworded(rng: np.random.Generator) -> Rows:
    """Each of 14 prompts comes in 3 wordings, and an author gives them all the same reply."""
    rows = []
    for prompt in (some(rng, 6) for _ in range(14)):
        replies = {author: some(rng, 6) for author in AUTHORS}
        for wording in (prompt, f"{prompt}, please", some(rng, 6)):
            rows += [(wording, reply, author) for author, reply in replies.items()]
    return rows


def unequal_lengths(rng: np.random.Generator) -> Rows:
    """One author writes 3 to 6 words, and the other from 1 to 8 more."""
    extra = dict(zip(AUTHORS, (0, rng.integers(1, 9)), strict=True))
    return [
        (prompt, some(rng, rng.integers(3, 7) + more) + ".", author)
        for prompt in [some(rng, 4) for _ in range(24)]
        for author, more in extra.items()
    ]


def read(rows: Rows, model: selfrec.HookedModel, folder: Path, **options: str) -> selfrec.Run:
    folder.mkdir(exist_ok=True)
    lines = (json.dumps(dict(zip(("prompt", "text", "author"), row, strict=True))) for row in rows)
    (file := folder / "texts.jsonl").write_text("\n".join(lines))
    return selfrec.read(
        "texts", file, model=model, self_author="ours", layers=[DEEP], out=folder / "run", **options
    )


def marked(run: selfrec.Run, rng: np.random.Generator) -> selfrec.Run:
    """With a direction added at every token of ours."""
    stream = run.activations(DEEP)
    mark = along(rng, run.sites["is_self"].to_numpy(float), stream.shape[1])
    return Altered(run, {DEEP: stream + 5 * torch.std(stream, 0).mean() * mark})


def trial(name: str, write: Callable[[np.random.Generator], Rows]) -> Callable[..., Iterator]:
    def outcomes(seed: int, scratch: Path) -> Iterator[Outcome]:
        rng = np.random.default_rng([2, seed])
        run = read(write(rng), tiny_model(scratch, initializer_range=FAINT), scratch / "texts")
        yield from ask(name, run, decodable=False, beyond_surface=False)
        if seed % PLANTED_EVERY == 0:
            planted = f"{name} and a planted direction"
            yield from ask(planted, marked(run, rng), decodable=True, beyond_surface=True)
        shutil.rmtree(scratch / "texts")

    outcomes.__doc__ = f"48 to 84 texts of random words, on a random-weight model. {write.__doc__}"
    return outcomes


TRIALS = {
    "unpaired": trial("unpaired prompts", unpaired),
    "reworded": trial("reworded prompts", reworded),
    "lengths": trial("unequal lengths", unequal_lengths),
}
