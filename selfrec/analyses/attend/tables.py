"""Attention by layer and head, as tables."""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
import pandas as pd
from einops import rearrange, reduce

from selfrec import stats
from selfrec.analyses.attend.knockout import Head
from selfrec.analyses.attend.spans import SpanAttention
from selfrec.analyses.attend.spec import AttendSpec
from selfrec.analyses.attend.survey import Survey
from selfrec.core.errors import UsageError, require_range
from selfrec.core.layers import Layer
from selfrec.core.selection import Focus, select

ByGame = Mapping[tuple[int, int], np.ndarray]
"""`[layer, head]` by game and group."""


def excess(survey: Survey, rank_by: str) -> ByGame:
    """Attention to markers over their controls', or to the positive class over the other's.

    Each author is seen as both sources, so the second is matched on source too.
    """
    attended = survey.attended
    if rank_by == "marker":
        markers, controls = survey.matching.markers, survey.matching.controls
        return SpanAttention(markers.spans, markers.attention - controls.attention).by_game()
    return _less(
        *(attended.where(attended.spans["positive"] == v).by_game() for v in (True, False))
    )


def moved_excess(attended: SpanAttention, moved: SpanAttention) -> ByGame:
    """Attention to a marker where its author put it, less that to it in the other source."""
    spans = attended.spans
    own = attended.where(spans["marker"] & spans["positive"] & (spans["side"] == 0))
    return _less(own.by_game(), moved.by_game())


def heads_to_rank(spec: AttendSpec, layers: Sequence[Layer], count: int) -> tuple[list[Head], int]:
    """Every head of those layers, and how many of them are called top."""
    every = list(product(layers, range(count)))
    if not set(spec.heads or ()) <= set(every):
        raise UsageError(f"`heads` must be (layer, head) pairs from {every[0]} to {every[-1]}.")
    top = len(set(spec.heads)) if spec.heads else spec.top
    require_range("`top`", top, 1, len(every))
    return every, top


def mean(values: ByGame) -> np.ndarray:
    return reduce(list(values.values()), "game layer head -> (layer head)", "mean")


def by_group(values: ByGame) -> list[stats.Linearised]:
    """Each head's mean, with its error over groups."""
    games = rearrange(list(values.values()), "game layer head -> (layer head) game")
    return [stats.mean(row, [group for _, group in values]) for row in games]


def ranked(
    heads: Sequence[Head], order: np.ndarray, tested: Sequence[stats.Linearised], top: int
) -> pd.DataFrame:
    """In the order that other games gave. So the p of the `top` need correct only for those."""
    rows = []
    for rank, index in enumerate(order, start=1):
        found = tested[index]
        p = min(1.0, found.p_above() * (top if rank <= top else len(heads)))
        head = {"rank": rank, "layer": str(heads[index][0]), "head": heads[index][1]}
        rows.append({**head, **found.interval().columns("excess"), "p": p})
    return pd.DataFrame(rows)


def by_kind(
    heads: Sequence[Head], survey: Survey, focus: Focus | None, moved: SpanAttention | None
) -> pd.DataFrame:
    """Mean attention for each token of a kind."""
    attended, markers = survey.attended, survey.matching.markers
    kinds = {
        role: attended.where(attended.spans["role"] == role)
        for role in attended.spans["role"].unique()
    }
    if focus:
        kinds |= {
            kind: markers.where(select(markers.spans, where)) for kind, where in focus.kinds.items()
        }
        kinds["matched non-marker"] = survey.matching.controls
    if moved:
        kinds["marker moved to the other source"] = moved
    means = {kind: found.attention.mean(0) for kind, found in kinds.items() if len(found.spans)}
    return by_head(heads, means)


def by_head(heads: Sequence[Head], means: Mapping[str, np.ndarray]) -> pd.DataFrame:
    return pd.DataFrame(
        {"tokens": kind, "layer": str(layer), "head": head, "attention": float(value)}
        for kind, values in means.items()
        for (layer, head), value in zip(heads, values.ravel(), strict=True)
    )


def _less(first: ByGame, second: ByGame) -> ByGame:
    return {game: values - second[game] for game, values in first.items() if game in second}
