"""`selfrec.attend`."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch

from selfrec.analysis.attention import knockout, tables
from selfrec.analysis.attention.looks import Looks, authored, look
from selfrec.analysis.causal.edits import hook_name
from selfrec.analysis.causal.pairs import Pair, contrasts, split_games
from selfrec.analysis.causal.tracer import Tracer
from selfrec.analysis.causal.trials import Trial, try_on
from selfrec.analysis.probes.examples import find_target
from selfrec.core.errors import UsageError, require_range
from selfrec.core.findings import Chart
from selfrec.core.layers import Layer, LayerChoice, choose_layers
from selfrec.core.progress import progress
from selfrec.core.seeds import derive_rng
from selfrec.models.model import HookedModel
from selfrec.results import Result
from selfrec.run import Run, RunLike, open_run

# The games whose every token's attention is kept, for the report's explorer.
_SHOWN_GAMES = 3

CHARTS = [
    Chart(
        "Excess attention, by head", "heatmap", "heads", "layer", "head", "excess", chance=0,
        caption="From the answer position, per token, over matched controls, on held-out games.",
    ),
    Chart(
        "Knocking out heads", "line", "knockout", "knocked_out", "swap_balanced_score", "heads",
        chance=0, caption="Each head's output at the answer position is set to its mean.",
    ),
    Chart("Cutting edges", "bar", "edges", "edges_cut", "swap_balanced_score", chance=0),
    Chart("Attention per token", "heatmap", "attention", "layer", "head", "attention", "tokens"),
    Chart("Attention to the first token, a sink", "heatmap", "sink", "layer", "head", "attention"),
]  # fmt: skip


def attend(
    run: RunLike,
    *,
    focus: Literal["marker", "author"] | None = None,
    top: int = 4,
    heads: Sequence[tuple[int, int]] | None = None,
    layers: LayerChoice = None,
    games: int = 64,
    seed: int = 0,
    model: HookedModel | str | Path | None = None,
    device: str | None = None,
    dtype: str | None = None,
    batch_size: int | None = None,
    trust_remote_code: bool = False,
    save: bool = True,
) -> Result:
    """Rank heads on half the games by where they look from the answer, and test them on the rest.

    `focus` ranks by attention to markers (the default, if the run has enough) or to the model's
    own tokens. The `top` heads are then knocked out, unless `heads` names `(layer, head)` pairs.
    """
    run = open_run(run)
    if focus not in (None, "marker", "author"):
        raise UsageError(f"There is no focus {focus!r}. Choose from: marker, author.")
    require_range("--games", games, 4, math.inf)
    sites = run.sites
    marked = set(sites["game_id"][sites["marker"]]) if "marker" in sites else set()
    halves = split_games(run, seed)
    with_markers = [[record for record in half if record["game_id"] in marked] for half in halves]
    notes = []
    if min(map(len, with_markers)) < 2:
        if focus == "marker":
            raise UsageError(
                f"{run.path} has markers in {len(marked)} games, too few to rank heads on some and "
                "test them on others. Plant one with `play --plant TEXT`, or use --focus author."
            )
        if focus is None and "marker" in sites:
            notes.append("The run has too few markers, so heads are ranked by author.")
        focus = "author"
    focus = focus or "marker"

    model = run.load_model(model, device=device, dtype=dtype, trust_remote_code=trust_remote_code)
    chosen = choose_layers(layers, model.layers[1:])
    every = tables.heads_of(chosen, model.bridge.cfg.n_heads)
    if heads is not None and not (heads and all(head in every for head in heads)):
        raise UsageError(f"`heads` must be (layer, head) pairs from {every[0]} to {every[-1]}.")
    require_range("--top", top := len(heads) if heads else top, 1, len(every))
    rank_on, test_on = (
        [
            Pair.of(model, contrast, run.intervention)
            for contrast in contrasts(run, half, games // 2)
        ]
        for half in (with_markers if focus == "marker" else halves)
    )
    keep = [hook_name("head", layer) for layer in chosen]
    tracer = Tracer(model, rank_on[0].readings[0], keep, run.intervention, batch_size)
    ranking, testing = (_survey(run, tracer, half, chosen) for half in (rank_on, test_on))
    moved = _moved_markers(run, tracer, test_on, chosen)
    first, second = (tables.excess(survey.looks, focus) for survey in (ranking, testing))
    if not first or not second:
        raise UsageError(f"No {focus} token of this run has a control to be compared with.")
    order = np.argsort(-tables.mean(first), kind="stable")
    best = [every[index] for index in order]
    if heads:
        best = list(dict.fromkeys([*((layer, head) for layer, head in heads), *best]))

    sets = knockout.head_sets(best, top, derive_rng("heads", seed))
    means = {layer: torch.stack(rows).mean(0) for layer, rows in ranking.outputs.items()}
    trials: dict[Hashable, Trial] = {
        key: partial(knockout.knock_out, heads=members, means=means)
        for key, members in sets.items()
    }
    column, target = "marker" if focus == "marker" else "positive", find_target(run, None)
    for where, members in (("top heads", best[:top]), ("all heads", every)):
        for what, control in (
            ("markers" if focus == "marker" else "own tokens", False),
            ("others", True),
        ):
            cut = partial(knockout.cut_edges, heads=members, target=target, column=column)
            trials[f"{where} to {what}"] = partial(cut, control=control)
    found = try_on(tracer, test_on, trials, "Knocking out")

    over_moved = tables.moved_excess(testing.looks, moved) if moved else {}
    results = {
        "heads": tables.ranked(every, order, second, over_moved, top),
        "knockout": knockout.knockout_table(found).reset_index(drop=True),
        "edges": pd.DataFrame(
            {"edges_cut": key, **knockout.outcome(rows)}
            for key, rows in found.items()
            if isinstance(key, str)
        ),
        "attention": tables.by_kind(every, testing.looks, moved),
        "sink": tables.by_head(every, {"first token": np.mean(testing.sinks, axis=0)}),
        "token_attention": pd.DataFrame(testing.shown),
    }
    if heads:
        notes.append("The heads called top here are those that you chose, whatever their rank.")
    if focus == "marker":
        results["matching"] = tables.balance(testing.looks)
    summary = {"focus": focus, "top_heads": best[:top]}
    settings = {
        "focus": focus,
        "layers": chosen,
        "games": len(rank_on) + len(test_on),
        "seed": seed,
    }
    result = Result(
        name="attend-custom" if heads else "attend",
        tables=results,
        charts=CHARTS,
        summary=summary,
        notes=notes,
        settings=settings,
    )
    return run.conclude(result, save=save)


@dataclass
class _Survey:
    parts: list[Looks] = field(default_factory=list)
    sinks: list[np.ndarray] = field(default_factory=list)
    outputs: dict[Layer, list[torch.Tensor]] = field(default_factory=dict)
    """All heads' outputs at the answer position."""
    shown: list[dict[str, Any]] = field(default_factory=list)

    @property
    def looks(self) -> Looks:
        return Looks.join(self.parts)


def _survey(run: Run, tracer: Tracer, pairs: Sequence[Pair], layers: Sequence[Layer]) -> _Survey:
    survey, target = _Survey(), find_target(run, None)
    for count, pair in enumerate(progress("Reading attention", pairs)):
        with tracer.traces(pair.readings) as traces:
            for number, (side, trace) in enumerate(zip(pair.sides, traces, strict=True)):
                looks, pattern = look(tracer, pair, number, trace, target, layers)
                survey.parts.append(looks)
                survey.sinks.append(pattern[..., 0])
                for layer in layers:
                    output = trace.kept[hook_name("head", layer)][side.answering[0]]
                    survey.outputs.setdefault(layer, []).append(output.clone())
                if number == 0 and count < _SHOWN_GAMES:
                    name = f"{pair.contrast.game_id}/{pair.contrast.original.name}"
                    survey.shown += [
                        {"transcript_id": name, "layer": layer, "head": head, "attention": row}
                        for layer, rows in zip(
                            layers, pattern.astype(float).round(4).tolist(), strict=True
                        )
                        for head, row in enumerate(rows)
                    ]
    return survey


def _moved_markers(
    run: Run, tracer: Tracer, pairs: Sequence[Pair], layers: Sequence[Layer]
) -> Looks | None:
    """The model's own markers, each shown as the other source's move of that turn."""
    target, parts = find_target(run, None), []
    for pair in pairs:
        spans = authored(pair.sides[0], target)
        if turns := set(spans["turn"][spans["marker"] & spans["positive"]]):
            contrast = run.counterfactual(pair.contrast.game_id, swap_turns=turns)
            moved = Pair.of(tracer.model, contrast, run.intervention)
            with tracer.traces(moved.readings[1:]) as (trace,):
                looks, _ = look(tracer, moved, 1, trace, target, layers)
            parts.append(looks.where(looks.spans["turn"].isin(turns) & ~looks.spans["positive"]))
    return Looks.join(parts) if parts else None
