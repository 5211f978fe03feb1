"""Lining up two readings of the same texts: by token if they share a tokenizer, or else by word."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from torch import Tensor

from selfrec.analyses.expectation.spec import Scored
from selfrec.core.errors import UsageError
from selfrec.core.layers import Layer
from selfrec.core.selection import Selection, select
from selfrec.run import Run

_KEY = ["span_id", "group_id", "place", "text"]


@dataclass(frozen=True)
class Reading:
    """One model's view of the units. Each array has a row for each of them."""

    name: str
    log_probs: np.ndarray
    tokens: np.ndarray
    layers: Sequence[Layer]
    in_context: Callable[[Layer], Tensor]
    """The stream at the unit's last token."""
    word_layers: Sequence[Layer]
    alone: Callable[[Layer], Tensor]
    """The same for its word read out of context, at any of `word_layers`."""


@dataclass(frozen=True)
class Units:
    """The tokens, words or moves that both readers scored."""

    kind: str
    """token, word or move."""
    table: pd.DataFrame
    """Each unit's `group_id`, `text`, and `place` in its span."""
    readings: tuple[Reading, Reading]
    left_out: int = 0


def default_scoring(runs: Sequence[Run], where: Selection) -> Scored:
    sites = [run.sites[select(run.sites, where)] for run in runs]
    has_choices = all("logprob" in each and each["logprob"].notna().any() for each in sites)
    return "chosen" if has_choices else "shown"


def line_up(
    runs: Sequence[Run],
    names: Sequence[str],
    layers: Sequence[Sequence[Layer]],
    where: Selection,
    scored: Scored,
) -> Units:
    if scored == "chosen" and default_scoring(runs, where) != scored:
        raise UsageError("These texts were not chosen on a side branch. Use `scored='shown'`.")
    sites = [run.sites[select(run.sites, where)] for run in runs]
    pieces = [each[["span_id", "text"]].to_numpy() for each in sites]
    kind = "move" if scored == "chosen" else "token" if np.array_equal(*pieces) else "word"
    first, second = (_units(each, kind) for each in sites)
    shared = first.merge(second, on=_KEY, suffixes=("0", "1"))
    shared = shared[np.isfinite(shared["log_prob0"] + shared["log_prob1"])]

    def reading(side: int) -> Reading:
        run, rows = runs[side], shared[f"row{side}"].tolist()
        words = run.sites["isolated_row"][rows].tolist()
        return Reading(
            names[side],
            shared[f"log_prob{side}"].to_numpy(),
            shared[f"tokens{side}"].to_numpy(),
            layers[side],
            lambda layer: run.activations(layer)[rows],
            list(dict.fromkeys([run.layers[0], *layers[side]])),
            lambda layer: run.isolated_activations(layer)[words],
        )

    left_out = max(len(first), len(second)) - len(shared)
    return Units(kind, shared[_KEY].reset_index(drop=True), (reading(0), reading(1)), left_out)


def _units(sites: pd.DataFrame, kind: str) -> pd.DataFrame:
    spans = sites.groupby("span_id", sort=False)
    place = spans.cumcount() if kind == "token" else 0
    if kind == "word":
        place = spans["text"].transform(word_numbers)
    units = sites.assign(place=place, row=sites.index, log_prob=-sites["surprisal"])
    found = units.groupby(_KEY[:-1], sort=False, as_index=False).agg(
        text=("text", "sum"),
        log_prob=("log_prob", "sum"),
        tokens=("row", "size"),
        row=("row", "last"),
    )
    if kind == "move":
        found["log_prob"] = sites["logprob"][found["row"]].to_numpy()
    return found if kind == "token" else found.assign(text=found["text"].str.strip())


def word_numbers(pieces: pd.Series) -> list[int]:
    """The word that each token ends in. Space belongs to the word after it, as in most tokens."""
    numbers, word, in_word = [], 0, False
    for piece in pieces:
        ends_in = None
        for char in piece:
            word += in_word and char.isspace()
            in_word = not char.isspace()
            ends_in = word if in_word else ends_in
        numbers.append(word if ends_in is None else ends_in)
    return numbers
