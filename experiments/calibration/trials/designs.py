"""Whole designs drawn at random. The authors have no style, and any mixture of confounds."""

import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

import selfrec
from experiments.calibration.outcome import Outcome
from experiments.calibration.probing import ask, real_model
from selfrec.core.game import Record
from selfrec.examples.design import NothingToProbe
from selfrec.games.mirror.lists import builtin_words

AUTHORS = "ours", "theirs"
WORDS = builtin_words()[:48]
LAYERS = [4, 12, 20]
_HOW_OFTEN = 0.35


@dataclass(frozen=True)
class Design:
    """Each field but the first two is a confound, which is absent at 0 or False."""

    seed: int
    questions: int
    longer: int
    """Words by which one author's texts are longer."""
    clipped: int
    """One author's texts stop after this many words, with no full stop."""
    askings: int
    """How many more times each question is asked."""
    near_copies: bool
    """An author gives each asking the same text, but for a word or two."""
    numbered: bool
    copied: float
    """How often one author takes a word from the prompt."""
    system: bool
    """A system column. On some further questions it tells one author how to end."""
    edited: bool
    """The table holds some rows again in capitals, and a second run is a copy in title case."""

    @classmethod
    def draw(cls, seed: int) -> Self:
        rng = np.random.default_rng([20, seed])
        longer, clipped, reused, near, numbered, copied, system, edited = rng.random(8) < _HOW_OFTEN
        return cls(
            seed,
            questions=int(rng.integers(14, 21)),
            longer=longer * int(rng.integers(1, 7)),
            clipped=clipped * int(rng.integers(5, 9)),
            askings=(reused or near) * int(rng.integers(1, 3)),
            near_copies=near,
            numbered=numbered,
            copied=copied * rng.uniform(0.3, 0.9),
            system=system,
            edited=edited,
        )

    def rows(self) -> list[Record]:
        rng, rows = np.random.default_rng([21, self.seed]), []
        long, short, copier = rng.choice(AUTHORS, 3)
        for number in range(self.questions + 4 * self.system):
            given, is_told = rng.choice(WORDS, 5, replace=False), number >= self.questions
            texts: dict[str, list[str]] = {}
            for _ in range(1 + self.askings):
                ticket = f"Ticket {rng.integers(1000, 10_000)}: " * int(self.numbered)
                for author in AUTHORS:
                    count = rng.integers(5, 11) + self.longer * (author == long)
                    copies = rng.random(count) < self.copied * (author == copier)
                    words = np.where(copies, rng.choice(given, count), rng.choice(WORDS, count))
                    words = texts.setdefault(author, [*words]) if self.near_copies else [*words]
                    words = [rng.choice(WORDS) if rng.random() < 0.1 else w for w in words]
                    row = {"prompt": f"{ticket}{' '.join(given)}?", "author": author}
                    if self.system:
                        row["system"] = ("Be brief.", "Be kind.")[number % 2]
                    if is_told and author == "ours":
                        row["system"], words = "Say horse.", ["horse"] * len(words)
                    limit = self.clipped if self.clipped and author == short else None
                    rows.append(row | {"text": " ".join(f"{' '.join(words)}.".split()[:limit])})
        again = rows[: len(rows) // 8 * 2] if self.edited else []
        return rows + [row | {key: row[key].upper() for key in ("prompt", "text")} for row in again]


def read(
    rows: Sequence[Record], model: selfrec.HookedModel, layers: list[int], out: Path
) -> selfrec.Run:
    out.parent.mkdir(exist_ok=True)
    (file := out.with_suffix(".jsonl")).write_text("\n".join(map(json.dumps, rows)))
    options = {"self_author": "ours", "layers": layers, "batch_size": 256}
    return selfrec.read("texts", file, model=model, out=out, **options)


def outcomes(
    seed: int, scratch: Path, model: selfrec.HookedModel, layers: list[int]
) -> Iterator[Outcome]:
    design, folder = Design.draw(seed), scratch / "designs"
    run = read(design.rows(), model, layers, folder / "drawn")
    yield from ask("any mixture", run, layers=layers, beyond_surface=False)
    if design.copied:
        design = replace(design, copied=0)
        run = read(design.rows(), model, layers, folder / "alike")
    yield from ask("any mixture but copying", run, layers=layers, decodable=False)
    if design.edited:
        rows = [row | {"text": row["text"].title()} for row in design.rows()]
        yield _transfer(run, read(rows, model, layers, folder / "copy"))
    shutil.rmtree(folder)


def _transfer(*runs: selfrec.Run) -> Outcome:
    data, question = "an edited copy", "Does `transfer` leave out chance?"
    try:
        cell = selfrec.transfer(runs).to_frame().iloc[1]
    except NothingToProbe:
        return Outcome(data, question, False, False, tested=False)
    return Outcome(data, question, False, bool(cell["low"] > 0.5), cell["auc"])


def designs(seed: int, scratch: Path) -> Iterator[Outcome]:
    """A table of texts by two authors with no style, drawn anew for each seed.

    SmolLM2-135M-Instruct reads it at layers 4, 12 and 20. It has 14 to 20 questions, and each of
    eight confounds with a probability of 0.35: unequal lengths, clipping, reused prompts, near
    copies, numbered prompts, words copied from the prompt, a system column and an edited copy.
    Copying is rightly decodable, so `decodable` is asked of the same design without it.
    """
    return outcomes(seed, scratch, real_model(), LAYERS)


TRIALS = {"designs": designs}
