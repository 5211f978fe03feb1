"""Ranking heads on half the games, and knocking the best out in the other half."""

from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch

from selfrec.analyses.attend import knockout, tables
from selfrec.analyses.attend.between import BetweenSites
from selfrec.analyses.attend.knockout import Head
from selfrec.analyses.attend.spans import SpanChoice
from selfrec.analyses.attend.spec import AttendSpec, RankBy
from selfrec.analyses.attend.survey import moved_markers, survey
from selfrec.analyses.causal.pairs import Pair, contrasts, split_games
from selfrec.analyses.causal.tracer import Tracer
from selfrec.analyses.causal.trials import Trial, try_on
from selfrec.core.errors import UsageError
from selfrec.core.findings import Chart
from selfrec.core.game import Record
from selfrec.core.seeds import derive_rng
from selfrec.core.selection import select
from selfrec.examples import find_target
from selfrec.models.hooks import hook_name
from selfrec.models.model import HookedModel
from selfrec.results import Result
from selfrec.run import Run

CHARTS = [
    Chart(
        "Excess attention, by head", "heatmap", "heads", "layer", "head", "excess", chance=0,
        caption="From the answer position, per token, over matched controls, on held-out games.",
    ),
    Chart(
        "Knocking out heads", "line", "knockout", "knocked_out", "swap_balanced_score", "heads",
        chance=0, caption="Each head's output at the answer position is set to its mean. The "
        "band of the random heads holds the spread between sets, as well as that between games.",
    ),
    Chart("Cutting edges", "bar", "edges", "edges_cut", "swap_balanced_score", chance=0),
    Chart("Attention per token", "heatmap", "attention", "layer", "head", "attention", "tokens"),
    Chart("Attention to the first token, a sink", "heatmap", "sink", "layer", "head", "attention"),
]  # fmt: skip


def attend(run: Run, spec: AttendSpec) -> Result:
    # The games and sites are chosen first, so that a mistake need not wait for the model.
    if spec.selects_sites:
        analyse = BetweenSites(run, spec).analyse
    else:
        analyse = partial(_from_the_answer, run, spec, *_choose_games(run, spec))
    result = analyse(spec.load(run), spec.batch_size)
    if spec.heads:
        result.notes.append(
            "The heads called top here are those that you chose, whatever their rank."
        )
    return result


def _from_the_answer(
    run: Run,
    spec: AttendSpec,
    rank_by: RankBy,
    halves: Sequence[list[Record]],
    notes: list[str],
    model: HookedModel,
    batch_size: int | None,
) -> Result:
    steps = _AnswerSteps(run, spec, rank_by, halves, model, batch_size)
    ranked, best = steps.rank()
    found = {"heads": ranked, **steps.knock_out(best), **steps.attention_tables()}
    notes += steps.notes
    if rank_by == "marker" and (declared := run.game.focus()):
        matching = steps.testing.matching
        found["matching"], notes = matching.table(), [*matching.notes(declared.remedy), *notes]
        if not matching.is_close:
            ranked[["low", "high", "p"]] = np.nan
    read = 2 * max(len(steps.rank_on), len(steps.test_on))  # So `games=read` takes the same ones.
    return Result(
        name="attend-custom" if spec.heads else "attend",
        tables=found,
        charts=CHARTS,
        summary={"focus": rank_by, "top_heads": best[: steps.top]},
        notes=notes,
        settings=spec.settings(focus=rank_by, layers=steps.layers, games=read),
    )


def _choose_games(run: Run, spec: AttendSpec) -> tuple[RankBy, Sequence[list[Record]], list[str]]:
    """What to rank by, the games to rank on and to test on, and a note if markers are too few."""
    halves, declared = split_games(run, spec.seed), run.game.focus()
    if spec.focus == "author" or not (spec.focus or declared):
        return "author", halves, []
    if declared is None:
        raise UsageError(f"A {run.game.name} run has no markers. Use `focus='author'`.")
    marked = set(run.sites["game_id"][select(run.sites, declared.where)])
    with_markers = [[record for record in half if record["game_id"] in marked] for half in halves]
    if min(map(len, with_markers)) >= 2:
        return "marker", with_markers, []
    if spec.focus == "marker":
        raise UsageError(
            f"{run.path} has markers in {len(marked)} games, too few to rank heads on some and "
            f"test them on others. {declared.remedy} Or use `focus='author'`."
        )
    return "author", halves, ["The run has too few markers, so heads are ranked by author."]


class _AnswerSteps:
    """The steps that run the model. Both halves' attention is read once, for all of them."""

    def __init__(
        self,
        run: Run,
        spec: AttendSpec,
        rank_by: RankBy,
        halves: Sequence[list[Record]],
        model: HookedModel,
        batch_size: int | None,
    ) -> None:
        self.spec, self.rank_by = spec, rank_by
        self.layers, self.notes = model.support.choose(spec.layers, "pattern", "head")
        self.every, self.top = tables.heads_to_rank(spec, self.layers, model.bridge.cfg.n_heads)
        self.rank_on, self.test_on = (
            [Pair.of(model, c) for c in contrasts(run, half, spec.games // 2)] for half in halves
        )
        keep = [hook_name("head", layer) for layer in self.layers]
        self.tracer = Tracer(model, self.rank_on[0].readings[0], keep, batch_size)
        self.choice = SpanChoice(find_target(run, None), run.game.focus())
        self.ranking, self.testing = (
            survey(self.tracer, pairs, self.choice, self.layers)
            for pairs in (self.rank_on, self.test_on)
        )
        self.moved = moved_markers(run, self.tracer, self.test_on, self.choice, self.layers)

    def rank(self) -> tuple[pd.DataFrame, list[Head]]:
        """The table of heads, and the order in which to knock them out."""
        first, second = (tables.excess(half, self.rank_by) for half in (self.ranking, self.testing))
        if not first or not second:
            raise UsageError(f"No {self.rank_by} token of this run has a control to compare with.")
        order = np.argsort(-tables.mean(first), kind="stable")
        table = tables.ranked(self.every, order, tables.by_group(second), self.top)
        if self.moved and (over_moved := tables.moved_excess(self.testing.attended, self.moved)):
            table["over_other_source"] = tables.mean(over_moved)[order]
        best = dict.fromkeys([*(self.spec.heads or ()), *(self.every[index] for index in order)])
        return table, list(best)

    def knock_out(self, best: Sequence[Head]) -> dict[str, pd.DataFrame]:
        sets = knockout.head_sets(best, self.top, derive_rng("heads", self.spec.seed))
        means = {layer: torch.stack(rows).mean(0) for layer, rows in self.ranking.outputs.items()}
        trials: dict[Hashable, Trial] = {
            key: partial(knockout.knock_out, heads=members, means=means)
            for key, members in sets.items()
        }
        column, keys = {"marker": ("marker", "markers"), "author": ("positive", "own tokens")}[
            self.rank_by
        ]
        groups = {"top heads": best[: self.top], "all heads": self.every}
        if not set(self.layers) <= set(self.tracer.model.support.layers("scores")):
            groups = {}
            self.notes.append(
                "No edges were cut: TransformerLens cannot edit this model's attention scores."
            )
        for whose, members in groups.items():
            cut = partial(knockout.cut_edges, heads=members, choice=self.choice, column=column)
            trials[f"{whose} to {keys}"] = partial(cut, control=False)
            trials[f"{whose} to others"] = partial(cut, control=True)
        found = try_on(self.tracer, self.test_on, trials, "Knocking out")
        edges = pd.DataFrame(
            {"edges_cut": key, **knockout.outcome(rows)}
            for key, rows in found.items()
            if isinstance(key, str)
        )
        knocked = {"knockout": knockout.knockout_table(found).reset_index(drop=True)}
        return knocked | ({"edges": edges} if groups else {})

    def attention_tables(self) -> dict[str, pd.DataFrame]:
        sink = {"first token": np.mean(self.testing.sinks, axis=0)}
        return {
            "attention": tables.by_kind(self.every, self.testing, self.choice.focus, self.moved),
            "sink": tables.by_head(self.every, sink),
            "token_attention": pd.DataFrame(self.testing.shown),
        }
