"""Controls for markers: other spans that differ from them in nothing else that draws attention."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from selfrec.analyses.attend.spans import SpanAttention
from selfrec.analyses.causal.spec import LEAST_TEST_GROUPS

MATCHED_ON = ["distance", "tokens", "surprisal"]
_DISTANCE_SHARE, _DISTANCE_TOKENS, _SURPRISAL_NATS = 0.1, 3, 1.0
_UNUSABLE = 1e9


@dataclass(frozen=True)
class Matching:
    """Markers, and row for row their controls."""

    markers: SpanAttention
    controls: SpanAttention
    offered: int
    """How many markers there were."""
    is_close: bool
    """If not, each control is only the nearest that there was, and nothing can be tested."""

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"tokens_of": kind, "spans": len(found.spans), **found.spans[MATCHED_ON].mean()}
            for kind, found in (("marker", self.markers), ("matched non-marker", self.controls))
        )

    def notes(self, remedy: str) -> list[str]:
        if self.is_close:
            used = len(self.markers.spans)
            some = f"{used} of {self.offered} markers have a close control, and only those count."
            return [some] if used < self.offered else []
        far = _too_far(self.markers.spans, self.controls.spans)
        causes = [name for name, pairs in far.items() if np.diagonal(pairs).any()]
        if not causes:
            return [
                f"No head gets a p-value: that takes markers in {LEAST_TEST_GROUPS} test games."
            ]
        means = self.table()[MATCHED_ON].items()
        gaps = "; ".join(f"{name} {both[0]:.1f} and {both[1]:.1f}" for name, both in means)
        return [
            f"No head gets a p-value: the markers could not be matched on {', '.join(causes)}, and "
            f"any excess may be due to that. Their means and the nearest controls' are: {gaps}. "
            f"{remedy}"
        ]


def match_controls(attended: SpanAttention) -> Matching:
    """Each marker gets the likest unused non-marker of its source and author, from any game.

    If enough games have a marker with a close control, the other markers are left out.
    """
    attended = attended.where(attended.spans["side"] == 0)
    offered = int(attended.spans["marker"].sum())
    markers, controls = _assign(attended, only_close=True)
    if markers.spans["group_id"].nunique() >= LEAST_TEST_GROUPS:
        return Matching(markers, controls, offered, is_close=True)
    return Matching(*_assign(attended, only_close=False), offered, is_close=False)


def _assign(attended: SpanAttention, only_close: bool) -> tuple[SpanAttention, SpanAttention]:
    spans = attended.spans
    features = spans[MATCHED_ON].astype(float)
    features = (features / features.std().replace(0, 1)).fillna(0).to_numpy()
    chosen = [np.empty((2, 0), dtype=int)]
    for rows in spans.groupby(["source", "positive"]).indices.values():
        is_marker = spans["marker"].to_numpy(dtype=bool)[rows]
        markers, others = rows[is_marker], rows[~is_marker]
        costs = cdist(features[markers], features[others])
        for far in _too_far(spans.iloc[markers], spans.iloc[others]).values() if only_close else ():
            costs[far] = _UNUSABLE
        first, second = linear_sum_assignment(costs)
        chosen.append(
            np.stack([markers[first], others[second]])[:, costs[first, second] < _UNUSABLE]
        )
    found, controls = map(attended.rows, np.concatenate(chosen, axis=1))
    return found, controls


def _too_far(markers: pd.DataFrame, others: pd.DataFrame) -> dict[str, np.ndarray]:
    """`[marker, other]` for each way in which a control can differ too much."""

    def gap(column: str) -> np.ndarray:
        return abs(np.subtract.outer(*(side[column].to_numpy(float) for side in (markers, others))))

    reach = np.maximum(_DISTANCE_SHARE * markers["distance"].to_numpy(float), _DISTANCE_TOKENS)
    return {
        "distance": (gap("turn") > 0) | (gap("distance") > reach[:, None]),
        "length": gap("tokens") > 0,
        "surprisal": gap("surprisal") > _SURPRISAL_NATS,
    }
