"""Attention from the answer position to each span, and markers against matched controls."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from selfrec.analysis.causal.pairs import Pair, Side
from selfrec.analysis.causal.tracer import FINAL, Trace, Tracer
from selfrec.core.layers import Layer
from selfrec.core.selection import Target, select

MATCHED_ON = ["distance", "tokens", "surprisal"]


@dataclass(frozen=True)
class Looks:
    """Spans of the target's two classes, and the attention that each gets."""

    spans: pd.DataFrame
    attention: np.ndarray
    """`[span, layer, head]`, for each token of the span."""

    @classmethod
    def join(cls, parts: Sequence["Looks"]) -> "Looks":
        spans = pd.concat([part.spans for part in parts], ignore_index=True)
        return cls(spans, np.concatenate([part.attention for part in parts]))

    def where(self, mask: pd.Series | np.ndarray) -> "Looks":
        rows = np.flatnonzero(mask)
        return Looks(self.spans.iloc[rows].reset_index(drop=True), self.attention[rows])

    def by_game(self) -> dict[tuple[int, int], np.ndarray]:
        """The mean `[layer, head]` of each game, by game and group."""
        games = self.spans.groupby(["game_id", "group_id"]).indices
        return {game: self.attention[rows].mean(0) for game, rows in games.items()}


def authored(side: Side, target: Target) -> pd.DataFrame:
    """The spans that hold text by either class, whether or not a probe could use them."""
    spans = side.spans
    kept = select(spans, {"role": target.where.get("role", list(spans["role"]))})
    marker = spans["marker"].eq(True) if "marker" in spans else False
    spans = spans.assign(positive=select(spans, target.positive), marker=marker)
    return spans[kept & spans["positions"].map(bool)]


@torch.no_grad()
def look(
    tracer: Tracer, pair: Pair, number: int, trace: Trace, target: Target, layers: Sequence[Layer]
) -> tuple[Looks, np.ndarray]:
    """One side's spans, and its whole pattern `[layer, head, key]`."""
    side = pair.sides[number]
    answer, spans = side.answering[0], authored(side, target)
    pattern = tracer.attention(trace, answer, layers).numpy()
    surprisals = []
    for span in spans["positions"] if number == 0 else ():
        logits = tracer.model.logits(trace.kept[FINAL][span.start - 1 : span.stop - 1])
        ids = torch.tensor(side.reading.ids[span.start : span.stop], device=logits.device)
        surprisals.append(float(torch.nn.functional.cross_entropy(logits, ids)))
    spans = spans.assign(
        game_id=pair.contrast.game_id,
        group_id=pair.contrast.group_id,
        side=number,
        distance=[answer - span[-1] for span in spans["positions"]],
        tokens=spans["positions"].map(len),
        surprisal=surprisals or np.nan,
    )
    each = [pattern[..., span.start : span.stop].mean(-1) for span in spans["positions"]]
    return Looks(spans, np.array(each).reshape(-1, *pattern.shape[:2])), pattern


def match_controls(looks: Looks) -> tuple[Looks, Looks]:
    """Markers, and row for row the likest unused non-marker of the same source and author."""
    looks = looks.where(looks.spans["side"] == 0)
    spans = looks.spans
    features = spans[MATCHED_ON].astype(float)
    features = (features / features.std().replace(0, 1)).fillna(0).to_numpy()
    chosen = [np.empty((2, 0), dtype=int)]
    for rows in spans.groupby(["source", "positive"]).indices.values():
        is_marker = spans["marker"].to_numpy(dtype=bool)[rows]
        markers, others = rows[is_marker], rows[~is_marker]
        first, second = linear_sum_assignment(cdist(features[markers], features[others]))
        chosen.append(np.stack([markers[first], others[second]]))
    found, controls = (
        Looks(spans.iloc[rows].reset_index(drop=True), looks.attention[rows])
        for rows in np.concatenate(chosen, axis=1)
    )
    return found, controls
