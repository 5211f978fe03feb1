"""`attend` from any sites to any others."""

from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np
import pandas as pd
from einops import rearrange

from selfrec.analyses.attend import knockout, tables
from selfrec.analyses.attend.edges import Edges, list_edges, match_edges
from selfrec.analyses.attend.knockout import Head
from selfrec.analyses.attend.spec import AttendSpec
from selfrec.analyses.attend.transcripts import reading_of
from selfrec.analyses.causal.edits import Cut, TensorEdit
from selfrec.analyses.causal.pairs import Pair, Side, contrasts
from selfrec.analyses.causal.tracer import Tracer
from selfrec.analyses.causal.trials import Trial, try_on
from selfrec.core.errors import UsageError
from selfrec.core.findings import Chart
from selfrec.core.layers import Layer
from selfrec.core.progress import progress
from selfrec.core.seeds import derive_rng
from selfrec.core.selection import Selection, require_known, select
from selfrec.examples import find_target
from selfrec.models.model import HookedModel
from selfrec.results import Result
from selfrec.run import Run

CHARTS = [
    Chart(
        "Excess attention, by head", "heatmap", "heads", "layer", "head", "excess", chance=0,
        caption="From each query to each key, over the controls, on held-out games.",
    ),
    Chart("Cutting edges", "bar", "edges", "edges_cut", "swap_balanced_score", chance=0),
    Chart("Attention per token", "heatmap", "attention", "layer", "head", "attention", "tokens"),
]  # fmt: skip

_QUERIES_AT_ONCE = 64


class BetweenSites:
    """Making one chooses the edges and their controls, which needs no model."""

    def __init__(self, run: Run, spec: AttendSpec) -> None:
        self.run, self.spec = run, spec
        self.notes: list[str] = []
        self.keys = _default_keys(run) if spec.keys is None else spec.keys
        for selection in filter(None, (spec.queries, self.keys)):
            require_known(run.sites, selection)
        is_query = _answers(run) if spec.queries is None else select(run.sites, spec.queries)
        sites = run.sites.assign(is_query=is_query, is_key=select(run.sites, self.keys))
        rng = derive_rng("edges", spec.seed)
        self.games = _split_games(sites, spec, rng)
        listed = [list_edges(run, sites[sites["game_id"].isin(half)], rng) for half in self.games]
        if not all(table["is_key"].any() for table in listed):
            raise UsageError(
                "Too few games have a query that comes after a key, and a token sees only what is "
                "before it in its own transcript."
            )
        if any(table["is_sample"].any() for table in listed):
            self.notes.append("Some transcripts have so many edges that a sample of them is read.")
        self.ranking, self.testing = (match_edges(table, rng) for table in listed)

    def analyse(self, model: HookedModel, batch_size: int | None) -> Result:
        spec, run, testing = self.spec, self.run, self.testing
        layers, left_out = model.support.choose(spec.layers, "pattern")
        every, top = tables.heads_to_rank(spec, layers, model.bridge.cfg.n_heads)
        opening = reading_of(run, model, testing.table["transcript_id"].iloc[0])
        tracer = Tracer(model, opening, (), batch_size)
        first, second = (self._read(tracer, half, layers) for half in (self.ranking, testing))
        order = np.argsort([-found.value for found in self.ranking.excess(first)], kind="stable")
        heads = tables.ranked(every, order, testing.excess(second), top)
        best = list(dict.fromkeys([*(spec.heads or ()), *(every[i] for i in order)]))[:top]
        notes, offered = [*self.notes, *left_out], int(testing.table["is_key"].sum())
        if testing.fault:
            heads[["low", "high", "p"]] = np.nan
            against = "all the other sites" if len(testing.controls) else "nothing"
            notes.insert(0, f"No head gets a p-value: {testing.fault}. `excess` is over {against}.")
        elif len(testing.keys) < offered:
            notes.insert(
                0, f"{len(testing.keys)} of {offered} edges have a control, and only those count."
            )
        kinds = {"all keys": np.flatnonzero(testing.table["is_key"])}
        kinds |= {} if testing.fault else {"matched keys": testing.keys}
        kinds["other sites" if testing.fault else "matched controls"] = testing.controls
        means = {kind: second[rows].mean(0) for kind, rows in kinds.items() if len(rows)}
        found = {"heads": heads, "attention": tables.by_head(every, means)}
        found["matching"] = testing.balance()
        try:
            found["edges"] = self._cut(tracer, layers, {"top heads": best, "all heads": every})
        except _CannotCut as cause:
            notes.append(f"No edges were cut, so nothing here shows a cause: {cause}")
        return Result(
            name="attend-sites",
            tables=found,
            charts=CHARTS,
            summary={"top_heads": best},
            notes=notes,
            settings=spec.settings(
                keys=self.keys, layers=layers, games=2 * max(map(len, self.games))
            ),
        )

    def _read(self, tracer: Tracer, edges: Edges, layers: Sequence[Layer]) -> np.ndarray:
        """`[edge, head]`, with the heads of all layers in a row. Unused edges stay zero."""
        heads = len(layers) * tracer.model.bridge.cfg.n_heads
        found = np.zeros((len(edges.table), heads), dtype=np.float32)
        by_transcript = list(edges.table.iloc[edges.needed].groupby("transcript_id"))
        for transcript_id, rows in progress("Reading attention", by_transcript):
            queries, places = np.unique(rows["query_position"], return_inverse=True)
            with tracer.traces([reading_of(self.run, tracer.model, str(transcript_id))]) as (
                trace,
            ):
                for start in range(0, len(queries), _QUERIES_AT_ONCE):
                    some = queries[start : start + _QUERIES_AT_ONCE].tolist()
                    patterns = rearrange(
                        tracer.patterns(trace, some, layers).numpy(),
                        "layer head query key -> query key (layer head)",
                    )
                    here = places // _QUERIES_AT_ONCE == start // _QUERIES_AT_ONCE
                    found[rows.index[here]] = patterns[places[here] - start, rows["position"][here]]
        return found

    def _cut(
        self, tracer: Tracer, layers: Sequence[Layer], groups: dict[str, list[Head]]
    ) -> pd.DataFrame:
        """The answer's score when those heads cannot look from the queries to the keys."""
        run, model, queries = self.run, tracer.model, self.spec.queries
        if not set(layers) <= set(model.support.layers("scores")):
            raise _CannotCut("TransformerLens cannot edit this model's attention scores.")
        try:
            chosen = contrasts(run, [run.record(i) for i in self.games[1]], len(self.games[1]))
        except UsageError as error:
            raise _CannotCut(str(error)) from None
        pairs = [Pair.of(model, contrast) for contrast in chosen]
        labels = set(pairs[0].sides[0].spans) - {"text"}  # There it is a span's, not a token's.
        if unknown := {*(queries or ()), *self.keys} - labels:
            raise _CannotCut(f"a counterfactual's sites cannot be selected by {min(unknown)}.")
        cut = partial(_cuts, queries=queries, keys=self.keys)
        if not any(cut(pair.sides[0], groups["top heads"], control=False) for pair in pairs):
            raise _CannotCut("these queries are not in the transcript that ends in the answer.")
        trials: dict[Hashable, Trial] = {}
        for whose, heads in groups.items():
            trials[f"{whose} to keys"] = partial(cut, heads=heads, control=False)
            trials[f"{whose} to others"] = partial(cut, heads=heads, control=True)
        found = try_on(tracer, pairs, trials, "Cutting edges")
        return pd.DataFrame({"edges_cut": key, **knockout.outcome(r)} for key, r in found.items())


class _CannotCut(Exception):
    pass


def _cuts(
    side: Side, heads: Sequence[Head], control: bool, queries: Selection | None, keys: Selection
) -> list[TensorEdit]:
    def positions(chosen: np.ndarray) -> list[int]:
        return [at for span in side.spans["positions"][chosen] for at in span]

    is_key = select(side.spans, keys)
    asking = side.answering[:1] if queries is None else positions(select(side.spans, queries))
    edits: list[TensorEdit] = []
    for query in asking:
        cut, others = ([at for at in positions(kind) if at < query] for kind in (is_key, ~is_key))
        if cut := knockout.nearest(others, cut) if control else cut:
            edits += [
                Cut("scores", layer, [query], [h for n, h in heads if n == layer], cut)
                for layer in dict(heads)
            ]
    return edits


def _default_keys(run: Run) -> Selection:
    """The markers, if there are any, or else the first target's positive class."""
    if (focus := run.game.focus()) and select(run.sites, focus.where).any():
        return focus.where
    return find_target(run, None).positive


def _answers(run: Run) -> np.ndarray:
    """Which sites are the answer position of a transcript that is no side branch."""
    readings = run.game.readings(run.games, run.reader.seats)
    ending = [f"{r['game_id']}/{t.name}" for r, t in readings if t.end and t.parent is None]
    if not ending:
        raise UsageError(f"A {run.game.name} run has no answer position. Give `queries` too.")
    sites = run.sites
    last = sites.groupby("transcript_id")["position"].transform("max")
    return (sites["transcript_id"].isin(ending) & (sites["position"] == last)).to_numpy()


def _split_games(
    sites: pd.DataFrame, spec: AttendSpec, rng: np.random.Generator
) -> list[list[int]]:
    """Games to rank on and to test on, from different groups, and from as many as there are."""
    games = sites.groupby("game_id").agg({"group_id": "first", "is_query": "any", "is_key": "any"})
    games = games[games["is_query"]]
    if (count := games["group_id"][games["is_key"]].nunique()) < 4:
        raise UsageError(
            f"{count} groups of games have both a query and a key. Ranking heads on some and "
            "testing them on the rest takes 4. Play more games, or select more sites."
        )
    has_key = games.groupby("group_id")["is_key"].any()
    groups = has_key.iloc[rng.permutation(len(has_key))].sort_values(kind="stable").index
    games = games.assign(round=games.groupby("group_id").cumcount())
    games = games.sort_values("round", kind="stable")
    return [
        games.index[games["group_id"].isin(groups[half::2])][: spec.games // 2].tolist()
        for half in (0, 1)
    ]
