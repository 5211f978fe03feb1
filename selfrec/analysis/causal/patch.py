"""`selfrec.patch`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import pandas as pd

from selfrec import stats
from selfrec.analysis.causal import pairs
from selfrec.analysis.causal.edits import Component, hook_name
from selfrec.analysis.causal.effects import Cell, Effects, Patches, Sweep, attributed, exact
from selfrec.analysis.causal.pairs import Pair
from selfrec.analysis.causal.readouts import Metric, metric_name, readouts
from selfrec.analysis.causal.tracer import Tracer
from selfrec.analysis.probes.trained import Probe
from selfrec.core.errors import UsageError
from selfrec.core.findings import Chart
from selfrec.core.layers import Layer, LayerChoice, choose_layers, evenly_spaced
from selfrec.core.messages import Contrast
from selfrec.core.progress import progress
from selfrec.core.selection import Selection, select
from selfrec.models.model import HookedModel
from selfrec.results import Result
from selfrec.run import RunLike, open_run

Method = Literal["exact", "attribution"]

DIRECTIONS = ("into the original", "into the counterfactual")
_DEFAULT_LAYERS = 8
_LARGEST = 8
# Below this, a share of the score would be a share of noise.
_LEAST_SCORE = 0.05
_CAPTION = "How much of the swap-balanced score each patch removes, as a mean over games."


def patch(
    run: RunLike,
    contrasts: Contrast | Sequence[Contrast] | None = None,
    *,
    component: Component = "residual",
    sites: Selection | None = None,
    by: Sequence[str] = ("role",),
    layers: LayerChoice = None,
    heads: Sequence[int] | None = None,
    method: Method = "exact",
    metric: Metric = None,
    games: int = 16,
    model: HookedModel | str | Path | None = None,
    device: str | None = None,
    dtype: str | None = None,
    batch_size: int | None = None,
    trust_remote_code: bool = False,
    save: bool = True,
) -> Result:
    """Copy activations between each game and its counterfactual, in both directions.

    `sites` selects by the original's columns, and those that agree in the columns `by` are
    patched together. By default, heads are patched at the answer position of every layer, and
    other components at every site of 8 evenly spaced layers (all of them, with attribution).
    `metric` is a probe, or a function of the answer position's logits and the contrast.
    """
    run = open_run(run)
    for name, value, kind in (("component", component, Component), ("method", method, Method)):
        if value not in get_args(kind):
            raise UsageError(f"No {name} is {value!r}. Choose from: {', '.join(get_args(kind))}.")
    if heads is not None and component != "head":
        raise UsageError("--heads needs --component head.")
    if isinstance(metric, Probe):
        metric.require_model(run.manifest.reader_name, run.reader.revision)
    if not (metric is None or callable(metric)) or not isinstance(sites or {}, Mapping):
        raise UsageError("`metric` takes a probe or a function, and `sites` a dict of columns.")
    own = [contrasts] if isinstance(contrasts, Contrast) else contrasts
    chosen = pairs.contrasts(run, run.games, games) if own is None else list(own)
    if not chosen:
        raise UsageError("The list of contrasts is empty.")
    if run.manifest.identity.interventions and {c.original.seat for c in chosen} != {
        run.reader.seats[0]
    }:
        raise UsageError(f"A steered run can be patched in the view of {run.reader.seats[0]} only.")
    if sites is None and component == "head" and (end := chosen[0].original.end):
        sites = {"role": end.role}
    by = [by] if isinstance(by, str) else list(by)

    model = run.load_model(model, device=device, dtype=dtype, trust_remote_code=trust_remote_code)
    units = _units(model, component, method, layers, heads)
    every = [Pair.of(model, contrast, run.intervention) for contrast in chosen]
    sweeps = [
        Sweep(pair, readouts(run, pair, metric), component, patches)
        for pair in every
        if (patches := _patches(pair, units, sites or {}, by))
    ]
    if not sweeps:
        roles = ", ".join(dict.fromkeys(role for p in every for role in p.slots["role"]))
        raise UsageError(f"No site of these games matches {sites}. Their roles are: {roles}.")

    keep = [hook_name(component, layer) for layer, _ in units]
    tracer = Tracer(model, sweeps[0].pair.readings[0], keep, run.intervention, batch_size)
    exactly = partial(exact, tracer)
    found = _measure(
        sweeps, exactly if method == "exact" else partial(attributed, run.intervention)
    )
    each = found.drop_duplicates("pair")
    score = stats.mean(each["score"], each["group"]).interval()
    is_clear = abs(score.estimate) >= _LEAST_SCORE and (score.low > 0 or score.high < 0)
    effects = _summarise(found, is_clear)
    sizes = found.groupby("cell", sort=False)["effect"].mean().abs()
    top = set(sizes.nlargest(_LARGEST).index)
    largest = effects[effects["cell"].isin(top)].sort_values("effect", key=abs, ascending=False)

    named = metric_name(metric, chosen[0])
    summary = {"metric": named, "score": asdict(score)}
    notes = [] if is_clear else ["The score is not clearly off zero, so effects are given raw."]
    if method == "attribution":
        again = [
            replace(sweep, patches={cell: at for cell, at in sweep.patches.items() if cell in top})
            for sweep in sweeps
        ]
        confirmed = _summarise(_measure(again, exactly), False)
        confirmed = confirmed[["cell", "direction", "effect"]].rename(columns={"effect": "exact"})
        largest = largest.merge(confirmed, on=["cell", "direction"])
        summary["agreement"], note = _agreement(largest)
        notes.append(note)
    name = "patch" if component == "residual" else f"patch-{component}"
    result = Result(
        name=name if own is None and metric is None else f"{name}-custom",
        tables={
            "effects": effects.drop(columns="cell"),
            "largest": largest.drop(columns="cell").reset_index(drop=True),
            "score": pd.DataFrame([{"metric": named, **score.columns("swap_balanced_score")}]),
        },
        charts=[_chart(component, method)],
        summary=summary,
        notes=notes,
        settings={"component": component, "method": method, "sites": sites, "by": by},
    )
    if component == "head":
        panels = effects["site"] + ", " + effects["direction"]
        result.tables["effects"].insert(0, "patch", panels)
    return run.conclude(result, save=save)


def _units(
    model: HookedModel,
    component: Component,
    method: Method,
    layers: LayerChoice,
    heads: Sequence[int] | None,
) -> list[tuple[Layer, int | None]]:
    chosen = choose_layers(layers, model.layers if component == "residual" else model.layers[1:])
    if component == "head":
        count = model.bridge.cfg.n_heads
        wanted = list(dict.fromkeys(range(count) if heads is None else heads))
        if not wanted or not set(wanted) <= set(range(count)):
            raise UsageError(f"{model.name} has heads 0 to {count - 1}, not {wanted}.")
        return [(layer, head) for layer in chosen for head in wanted]
    if layers is None and method == "exact":
        chosen = evenly_spaced(chosen, _DEFAULT_LAYERS)
    return [(layer, None) for layer in chosen]


def _patches(
    pair: Pair, units: Sequence[tuple[Layer, int | None]], sites: Selection, by: Sequence[str]
) -> Patches:
    select(pair.slots, {column: [] for column in by})  # Refuses an unknown column.
    named: dict[str, list[tuple[int, int]]] = {}
    # Patching the answer position moves the answer whatever its turn, so it is kept apart.
    answer = end.role if (end := pair.contrast.original.end) else None
    for slot in pair.slots[select(pair.slots, sites)].to_dict("records"):
        columns = by
        if slot["role"] == answer:
            if sites and "role" not in sites:
                continue
            columns = ["role"] if by and "role" not in by else by
        parts = [f"{c} {slot[c]}".removeprefix("role ") for c in columns if not pd.isna(slot[c])]
        named.setdefault(", ".join(parts) or ("other" if by else "all"), []).extend(slot["aligned"])
    return {
        Cell(layer, head, site): list(dict.fromkeys(aligned))
        for layer, head in units
        for site, aligned in named.items()
    }


def _measure(sweeps: Sequence[Sweep], effects: Callable[[Sweep], Effects]) -> pd.DataFrame:
    rows = []
    for number, sweep in enumerate(progress("Patching", sweeps)):
        score, found = effects(sweep)
        game = {"pair": number, "group": sweep.pair.contrast.group_id, "score": score}
        rows += [
            {**game, "cell": cell, "direction": direction, "effect": effect}
            for cell, both in zip(sweep.patches, found, strict=True)
            for direction, effect in zip(DIRECTIONS, both, strict=True)
        ]
    return pd.DataFrame(rows)


def _summarise(found: pd.DataFrame, with_shares: bool) -> pd.DataFrame:
    rows = []
    for (cell, direction), games in found.groupby(["cell", "direction"], sort=False):
        effect = stats.mean(games["effect"], games["group"]).interval()
        row = {"cell": cell, "direction": direction, "layer": str(cell.layer), "head": cell.head}
        rows.append({**row, "site": cell.site, **effect.columns("effect")})
        if with_shares and abs(score := games["score"].mean()) >= _LEAST_SCORE:
            rows[-1]["share"] = effect.estimate / score
    table = pd.DataFrame(rows)
    return table.drop(columns="head") if table["head"].isna().all() else table


def _agreement(largest: pd.DataFrame) -> tuple[dict[str, float], str]:
    estimates, truths = largest["effect"], largest["exact"]
    error = float((estimates - truths).abs().max())
    varies = estimates.std() > 0 and truths.std() > 0
    correlation = float(estimates.corr(truths)) if varies else np.nan
    note = (
        f"Effects are first-order estimates. On the {len(largest)} largest, exact patches "
        f"correlate {correlation:.2f} with them and differ by up to {error:.3g}."
    )
    return {"correlation": correlation, "largest_error": error, "n": len(largest)}, note


def _chart(component: Component, method: Method) -> Chart:
    what = {"residual": "the residual stream", "head": "heads"}.get(
        component, f"{component} output"
    )
    title = f"Patching {what}" + (", by attribution" if method == "attribution" else "")
    x, y, facet = (
        ("layer", "head", "patch") if component == "head" else ("layer", "site", "direction")
    )
    return Chart(title, "heatmap", "effects", x, y, "effect", facet, chance=0, caption=_CAPTION)
