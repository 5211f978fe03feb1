"""Attention is not cause: knocking out heads, and cutting the edges to the tokens they look at."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import pandas as pd
from torch import Tensor

from selfrec import stats
from selfrec.analyses.attend.spans import SpanChoice
from selfrec.analyses.causal.edits import Cut, Overwrite, TensorEdit, head_columns
from selfrec.analyses.causal.pairs import Side
from selfrec.analyses.causal.trials import UNCHANGED
from selfrec.core.layers import Layer

Head = tuple[Layer, int]

TOP, RANDOM = "top-ranked", "random (median)"
RANDOM_SETS = 39
"""A further set falls between the lowest and the highest of 39 with a probability of 95%."""


def head_sets(
    ranked: Sequence[Head], top: int, rng: np.random.Generator
) -> dict[Hashable, list[Head]]:
    """The first k heads for k up to `top`, by rank and in random orders.

    A random set grows as the top one does, so a step of its curve comes from the added heads alone.
    """
    orders = [[ranked[i] for i in rng.permutation(len(ranked))] for _ in range(RANDOM_SETS)]
    sets: dict[Hashable, list[Head]] = {}
    for count in np.unique(np.geomspace(1, top, min(top, 5)).round().astype(int)).tolist():
        sets[TOP, count, 0] = list(ranked[:count])
        sets |= {(RANDOM, count, draw): order[:count] for draw, order in enumerate(orders)}
    return sets


def knock_out(side: Side, heads: Sequence[Head], means: Mapping[Layer, Tensor]) -> list[TensorEdit]:
    """Give each head, at the answer position, its mean output over other games."""
    count, answer = side.model.bridge.cfg.n_heads, [side.answering[0]]
    return [
        Overwrite(
            "head", layer, answer, means[layer][None], head_columns(head, count, means[layer])
        )
        for layer, head in heads
    ]


def cut_edges(
    side: Side, heads: Sequence[Head], choice: SpanChoice, column: str, control: bool
) -> list[TensorEdit]:
    """Cut the edges to the spans with that column set, or to as many other tokens nearby."""
    spans = choice.of(side)
    marked, plain = (
        [p for span in spans["positions"][spans[column] == v] for p in span] for v in (True, False)
    )
    keys = nearest(plain, marked) if control else marked
    return [Cut("scores", layer, [side.answering[0]], [head], keys) for layer, head in heads]


def nearest(others: Sequence[int], keys: Sequence[int]) -> list[int]:
    """As many of the other positions as there are keys, and as near to them as can be."""
    by_distance = sorted(others, key=lambda at: min((abs(at - key) for key in keys), default=0))
    return by_distance[: len(keys)]


def outcome(games: pd.DataFrame) -> dict[str, float]:
    score = stats.mean(games["score"], games["group"]).interval()
    return score.columns("swap_balanced_score") | {"accuracy": games["accuracy"].mean()}


def knockout_table(found: Mapping[Hashable, pd.DataFrame]) -> pd.DataFrame:
    rows: list[tuple] = [(kind, 0, outcome(found[UNCHANGED])) for kind in (TOP, RANDOM)]
    rows += [(*key[:2], outcome(games)) for key, games in found.items() if isinstance(key, tuple)]
    table = pd.DataFrame({"heads": kind, "knocked_out": count, **row} for kind, count, row in rows)
    by_size = table.groupby(["heads", "knocked_out"], sort=False)
    merged, scores = by_size.median(), by_size["swap_balanced_score"]
    score = merged["swap_balanced_score"]
    merged = merged.assign(sets=scores.size(), lowest_set=scores.min(), highest_set=scores.max())
    # Heads and games are drawn independently, so their errors add in squares.
    merged["low"] = score - np.hypot(score - merged["low"], score - merged["lowest_set"])
    merged["high"] = score + np.hypot(merged["high"] - score, merged["highest_set"] - score)
    merged = merged.astype({"n": int}).reset_index()
    return merged.sort_values(["heads", "knocked_out"], ascending=[False, True])
