"""Edges from one selection of sites to another, and their matched controls.

An edge is a query token with an earlier site that it can see. All of this comes from the stored
sites, before any attention is read, so that attention cannot decide what is compared.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from selfrec import stats
from selfrec.analyses.attend.transcripts import sites_in
from selfrec.analyses.causal.spec import LEAST_TEST_GROUPS
from selfrec.run import Run

MOST_EDGES = 1024
"""Of each kind in a transcript. Long texts have millions."""
MATCHED_ON = ["distance", "tokens", "surprisal"]
_CELL = ["query_role", "query_source", "query_turn", "turn", "tokens", "offset", "band", "nats"]
# A key's role or source is matched too, unless it is what the keys were selected by.
_ALSO: list[list[str]] = [["role", "source"], ["source"], ["role"], []]
_BAND_RATIO = 1.1
_LONG_SPAN = 8
_IMBALANCE_P = 0.01


@dataclass(frozen=True)
class Edges:
    table: pd.DataFrame
    """`is_key` tells the selected edges from the others."""
    keys: np.ndarray
    """The rows of the selected edges that are compared."""
    controls: np.ndarray
    """The rows that they are compared with: one for each, unless there is a `fault`."""
    fault: str | None
    """Why the comparison cannot be tested."""

    @property
    def needed(self) -> np.ndarray:
        return np.union1d(np.flatnonzero(self.table["is_key"]), self.controls)

    def excess(self, attention: np.ndarray) -> list[stats.Linearised]:
        """For each column of `[edge, head]`. An edge's error counts toward its own group."""
        groups = self.table["group_id"].to_numpy()[np.concatenate([self.keys, self.controls])]
        _, codes = np.unique(groups, return_inverse=True)
        sides = [attention[rows].astype(float) for rows in (self.keys, self.controls) if len(rows)]
        signed = [side * sign for side, sign in zip(sides, (1, -1), strict=False)]
        shares = np.concatenate([(side - side.mean(0)) / len(side) for side in signed])
        means = np.sum([side.mean(0) for side in signed], axis=0)
        return [
            stats.Linearised(float(mean), np.bincount(codes, column))
            for mean, column in zip(means, shares.T, strict=True)
        ]

    def balance(self) -> pd.DataFrame:
        kinds = {"keys": self.keys, "controls": self.controls}
        return pd.DataFrame(
            {"tokens_of": kind, "edges": len(rows), **self.table.iloc[rows][MATCHED_ON].mean()}
            for kind, rows in kinds.items()
        )


def list_edges(run: Run, sites: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """`sites` are those of some games, with the columns `is_query` and `is_key`."""
    spans = sites.groupby("span_id")["position"]
    sites = sites.assign(
        tokens=spans.transform("size"),
        offset=sites["position"] - spans.transform("min"),
        source=sites["source"].astype(str).fillna(""),
    )
    columns = ["group_id", "is_key", "role", "source", "turn", "tokens", "offset", "surprisal"]
    parts = []
    for _, game in sites.groupby("game_id"):
        for transcript_id, queries in game[game["is_query"]].groupby("transcript_id", sort=False):
            seen = sites_in(run, str(transcript_id), game)
            for _, kind in seen.groupby("is_key"):
                is_earlier = kind["position"].to_numpy() < queries[["position"]].to_numpy()
                query, key = rng.permutation(np.argwhere(is_earlier))[:MOST_EDGES].T
                is_sample = len(key) < is_earlier.sum()
                asking = queries.iloc[query][["position", "role", "source", "turn"]]
                looked_at = kind.iloc[key][["position", *columns]].reset_index(drop=True)
                edges = looked_at.join(asking.add_prefix("query_").reset_index(drop=True))
                parts.append(edges.assign(transcript_id=transcript_id, is_sample=is_sample))
    table = pd.concat(parts, ignore_index=True)
    return table.assign(distance=table["query_position"] - table["position"])


def match_edges(table: pd.DataFrame, rng: np.random.Generator) -> Edges:
    """Coarsened exact matching: within a cell of like edges, keys and others are paired by lot."""
    is_key = table["is_key"].to_numpy(dtype=bool)
    also = next(columns for columns in _ALSO if not columns or _overlap(table, columns))
    cells = table.assign(
        band=np.floor(np.log(table["distance"]) / np.log(_BAND_RATIO)),
        nats=np.floor(table["surprisal"]),
        tokens=table["tokens"].clip(upper=_LONG_SPAN),
        offset=table["offset"].clip(upper=_LONG_SPAN),
    ).groupby([*_CELL, *also], dropna=False)
    dealt = pd.DataFrame({"cell": cells.ngroup(), "is_key": is_key}).iloc[
        rng.permutation(len(table))
    ]
    dealt = dealt.assign(lot=dealt.groupby(["cell", "is_key"]).cumcount(), row=dealt.index)
    pairs = dealt[dealt["is_key"]].merge(dealt[~dealt["is_key"]], on=["cell", "lot"])
    keys, controls = pairs["row_x"].to_numpy(), pairs["row_y"].to_numpy()
    if fault := _fault(table.iloc[keys], table.iloc[controls]):
        keys, controls = np.flatnonzero(is_key), np.flatnonzero(~is_key)
    return Edges(table, keys, controls, fault)


def _overlap(table: pd.DataFrame, columns: list[str]) -> bool:
    return bool((table.groupby(columns)["is_key"].nunique() == 2).any())


def _fault(keys: pd.DataFrame, controls: pd.DataFrame) -> str | None:
    if (groups := min(side["group_id"].nunique() for side in (keys, controls))) < LEAST_TEST_GROUPS:
        return (
            f"the keys have close controls in {groups} groups of test games, and a test takes "
            f"{LEAST_TEST_GROUPS}"
        )
    for column in MATCHED_ON:
        gaps = keys[column].to_numpy(float) - controls[column].to_numpy(float)
        lean = stats.mean(gaps * np.sign(gaps.mean()), keys["group_id"])
        if lean.p_above() < _IMBALANCE_P / 2 or abs(np.sign(gaps).mean()) == 1:
            return (
                f"even their closest controls differ steadily from the keys in {column}, by "
                f"{abs(gaps.mean()):.2g}"
            )
    return None
