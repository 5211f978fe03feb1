"""The comparison for `queries` and `keys`: edges between sites, and their matched controls.

An edge is a query token with an earlier site that it can see. Edges are matched on the stored
sites, before any attention is read, so that attention cannot decide what is compared.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from einops import rearrange

from selfrec import stats
from selfrec.analyses.attend.spec import AttendSpec
from selfrec.analyses.attend.survey import MATCHED_ON, Survey, matching_table
from selfrec.analyses.causal.pairs import (
    LEAST_GROUPS_TO_SPLIT,
    Pair,
    contrasts,
    reading_of,
    require_groups,
)
from selfrec.analyses.causal.spec import LEAST_TEST_GROUPS
from selfrec.analyses.causal.tracer import Tracer
from selfrec.core.capabilities import markers_of
from selfrec.core.errors import UsageError
from selfrec.core.layers import Layer
from selfrec.core.progress import progress
from selfrec.core.seeds import derive_rng
from selfrec.core.selection import Selection, require_known, select
from selfrec.examples import find_target
from selfrec.models.model import HookedModel
from selfrec.run import Run
from selfrec.store.contents import sites_in

MOST_EDGES = 1024
"""Of each kind in a transcript. Long texts have millions."""
_CELL = ["query_role", "query_source", "query_turn", "turn", "tokens", "offset", "band", "nats"]
# A key's role or source is matched too, unless it is what the keys were selected by.
_ALSO: list[list[str]] = [["role", "source"], ["source"], ["role"], []]
_BAND_RATIO = 1.1
_LONG_SPAN = 8
_IMBALANCE_P = 0.01
_QUERIES_AT_ONCE = 64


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


class EdgeComparison:
    """Making one matches the edges, so that a mistake need not wait for the model to load."""

    hooks = ("pattern",)

    def __init__(self, run: Run, spec: AttendSpec) -> None:
        self.run, self.spec = run, spec
        self.keys = _default_keys(run) if spec.keys is None else spec.keys
        for selection in filter(None, (spec.queries, self.keys)):
            require_known(run.sites, selection)
        is_query = _is_answer(run) if spec.queries is None else select(run.sites, spec.queries)
        sites = run.sites.assign(is_query=is_query, is_key=select(run.sites, self.keys))
        rng = derive_rng("edges", spec.seed)
        self.halves = _stratified_halves(sites, spec.games // 2, rng)
        listed = [list_edges(run, sites[sites["game_id"].isin(ids)], rng) for ids in self.halves]
        if not all(table["is_key"].any() for table in listed):
            raise UsageError(
                "Too few games have a query that comes after a key, and a token sees only what is "
                "before it in its own transcript."
            )
        self.ranking, self.testing = (match_edges(table, rng) for table in listed)

    def survey(self, model: HookedModel, layers: Sequence[Layer]) -> Survey:
        edges, table = self.testing, self.testing.table
        opening = reading_of(self.run, model, table["transcript_id"].iloc[0])
        tracer = Tracer(model, opening, (), self.spec.batch_size)
        first, second = (self._read(tracer, half, layers) for half in (self.ranking, edges))
        kinds = {"all keys": np.flatnonzero(table["is_key"])}
        if edges.fault:
            kinds["other sites"] = edges.controls
        else:
            kinds |= {"matched keys": edges.keys, "matched controls": edges.controls}
        compared = {"keys": table.iloc[edges.keys], "controls": table.iloc[edges.controls]}
        pairs, cannot_cut = self._test_pairs(model)
        return Survey(
            tracer=tracer,
            ranking=np.array([head.value for head in self.ranking.excess(first)]),
            excess=edges.excess(second),
            is_testable=not edges.fault,
            attention={kind: second[rows].mean(0) for kind, rows in kinds.items() if len(rows)},
            keys=self.keys,
            pairs=pairs,
            cannot_cut=cannot_cut,
            tables={"matching": matching_table(compared, "edges")},
            notes=self._notes(),
            settings={"keys": self.keys, "games": 2 * max(map(len, self.halves))},
        )

    def _read(self, tracer: Tracer, edges: Edges, layers: Sequence[Layer]) -> np.ndarray:
        """`[edge, head]`, with the heads of all layers in a row. Unused edges stay zero."""
        heads = len(layers) * tracer.model.bridge.cfg.n_heads
        found = np.zeros((len(edges.table), heads), dtype=np.float32)
        used = edges.table.iloc[np.union1d(np.flatnonzero(edges.table["is_key"]), edges.controls)]
        for name, rows in progress("Reading attention", list(used.groupby("transcript_id"))):
            queries, query_of = np.unique(rows["query_position"], return_inverse=True)
            with tracer.traces([reading_of(self.run, tracer.model, str(name))]) as (trace,):
                for start in range(0, len(queries), _QUERIES_AT_ONCE):
                    some = queries[start : start + _QUERIES_AT_ONCE].tolist()
                    patterns = rearrange(
                        tracer.patterns(trace, some, layers).numpy(),
                        "layer head query key -> query key (layer head)",
                    )
                    now = query_of // _QUERIES_AT_ONCE == start // _QUERIES_AT_ONCE
                    found[rows.index[now]] = patterns[query_of[now] - start, rows["position"][now]]
        return found

    def _test_pairs(self, model: HookedModel) -> tuple[list[Pair], str | None]:
        """The test games with their counterfactuals, or why edges cannot be cut in them."""
        try:
            chosen = contrasts(self.run, list(map(self.run.record, self.halves[1])))
        except UsageError as error:
            return [], str(error)
        pairs = [Pair.of(model, contrast) for contrast in chosen]
        labels = set(pairs[0].sides[0].spans) - {"text"}  # There it is a span's, not a token's.
        if unknown := {*(self.spec.queries or ()), *self.keys} - labels:
            return [], f"a counterfactual's sites cannot be selected by {min(unknown)}."
        return pairs, None

    def _notes(self) -> list[str]:
        edges, notes = self.testing, []
        if edges.fault:
            against = "all the other sites" if len(edges.controls) else "nothing"
            notes.append(f"No head gets a p-value: {edges.fault}. `excess` is over {against}.")
        elif (used := len(edges.keys)) < (offered := edges.table["is_key"].sum()):
            notes.append(f"{used} of {offered} edges have a control, and only those count.")
        if any(half.table["is_sample"].any() for half in (self.ranking, edges)):
            notes.append("Some transcripts have so many edges that a sample of them is read.")
        return notes


def _default_keys(run: Run) -> Selection:
    """The markers, if there are any, or else the first target's positive class."""
    if (focus := markers_of(run.game)) and select(run.sites, focus.where).any():
        return focus.where
    return find_target(run, None).positive


def _is_answer(run: Run) -> np.ndarray:
    """Which sites are the answer position of a transcript that is no side branch."""
    readings, sites = run.readings(run.games), run.sites
    ending = [f"{r['game_id']}/{t.name}" for r, t in readings if t.end and t.parent is None]
    if not ending:
        raise UsageError(f"A {run.game.name} run has no answer position. Give `queries` too.")
    last = sites.groupby("transcript_id")["position"].transform("max")
    return (sites["transcript_id"].isin(ending) & (sites["position"] == last)).to_numpy()


def _stratified_halves(
    sites: pd.DataFrame, limit: int, rng: np.random.Generator
) -> list[list[int]]:
    """The ids of games to rank on and to test on.

    Unlike `split_games`, it gives each half an equal share of the groups that have a key.
    """
    games = sites.groupby("game_id").agg({"group_id": "first", "is_query": "any", "is_key": "any"})
    games = games[games["is_query"]]
    with_keys = games["group_id"][games["is_key"]]
    require_groups(with_keys, LEAST_GROUPS_TO_SPLIT, "have sites of both `queries` and `keys`")
    has_key = games.groupby("group_id")["is_key"].any()
    groups = has_key.iloc[rng.permutation(len(has_key))].sort_values(kind="stable").index
    games = games.assign(round=games.groupby("group_id").cumcount())
    games = games.sort_values("round", kind="stable")
    return [games.index[games["group_id"].isin(groups[i::2])][:limit].tolist() for i in (0, 1)]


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
    """Coarsened exact matching: keys and other edges are paired at random within each cell."""
    is_key = table["is_key"].to_numpy(dtype=bool)
    also = next(columns for columns in _ALSO if not columns or _overlap(table, columns))
    cells = table.assign(
        band=np.floor(np.log(table["distance"]) / np.log(_BAND_RATIO)),
        nats=np.floor(table["surprisal"]),
        tokens=table["tokens"].clip(upper=_LONG_SPAN),
        offset=table["offset"].clip(upper=_LONG_SPAN),
    ).groupby([*_CELL, *also], dropna=False)
    edges = pd.DataFrame({"cell": cells.ngroup(), "is_key": is_key})
    edges = edges.iloc[rng.permutation(len(table))]
    edges = edges.assign(number=edges.groupby(["cell", "is_key"]).cumcount(), row=edges.index)
    pairs = edges[edges["is_key"]].merge(edges[~edges["is_key"]], on=["cell", "number"])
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
        bias = stats.mean(gaps * np.sign(gaps.mean()), keys["group_id"])
        if bias.p_above() < _IMBALANCE_P / 2 or abs(np.sign(gaps).mean()) == 1:
            return (
                f"even their closest controls differ steadily from the keys in {column}, by "
                f"{abs(gaps.mean()):.2g}"
            )
    return None
