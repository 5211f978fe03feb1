"""The statistics of `compare`: two sweeps of the same spans, on the same folds and permutations."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np
import pandas as pd

from selfrec import stats
from selfrec.analyses.compare.spec import Effect
from selfrec.analyses.probe.gain import SATURATED, gain, tested_gain
from selfrec.analyses.probe.sweep import BOTH, PROBE, SURFACE, Sweep
from selfrec.analyses.probe.verdicts import lacking_shuffled
from selfrec.core.findings import ALPHA, Chart, Findings, Verdict

_MEASURES = {"decodable": "held-out AUC", "beyond_surface": "gain in held-out AUC over the words"}
CHARTS = [
    Chart(
        "Each reader's probe, by layer", "line", "layers", "layer", "auc", "reader", chance=0.5,
        caption="AUC on held-out games. The intervals are each reader's own, so their overlap is "
        "no test of the difference.",
    ),
]  # fmt: skip


def findings(names: Sequence[str], sweeps: Sequence[Sweep], effect: Effect) -> Findings:
    readers = [
        {"reader": name, "best_at": str(sweep.best_place())}
        | _interval(sweep, effect).columns()
        | {"p": _effect(sweep, effect)[1]}
        for name, sweep in zip(names, sweeps, strict=True)
    ]
    places = [
        {"reader": name, **place.columns(), **sweep.interval(PROBE, place).columns("auc")}
        for name, sweep in zip(names, sweeps, strict=True)
        for place in sweep.places
    ]
    by_head = Chart(
        "Each reader's probe, by head", "heatmap", "layers", "head", "layer", "auc", "reader", 0.5
    )
    return Findings(
        tables={"readers": pd.DataFrame(readers), "layers": pd.DataFrame(places)},
        charts=CHARTS if sweeps[0].places[0].head is None else [by_head],
        verdicts={"differs": differs(names, sweeps, effect)},
    )


def differs(names: Sequence[str], sweeps: Sequence[Sweep], effect: Effect) -> Verdict:
    """The higher reader must also pass its own test: between two chance scores, none is better."""
    for name, sweep in zip(names, sweeps, strict=True):
        if effect == "beyond_surface" and (words := sweep.interval(SURFACE).estimate) >= SATURATED:
            return Verdict.untested(
                f"With {name}, the words alone score {words:.3f}, which leaves no room for a gain."
            )
    (first, first_p), (second, second_p) = (_effect(sweep, effect) for sweep in sweeps)
    gap = first - second
    if effect == "decodable":
        gap = _at_least(gap, _refitting_error(sweeps, (first.value + second.value) / 2))
    is_second, measure, interval = bool(gap.value < 0), _MEASURES[effect], gap.interval((-1, 1))
    two_sided = min(1.0, 2 * replace(gap, value=abs(gap.value)).p_above())
    p, metric = max(two_sided, second_p if is_second else first_p), f"difference in {measure}"
    both = f"{names[0]} has {first.value:.3f} and {names[1]} has {second.value:.3f}."
    if p <= ALPHA and effect == "beyond_surface" and not all(each.retest for each in sweeps):
        return lacking_shuffled(*sweeps)
    if p <= ALPHA:
        reason = f"The {measure} is higher with {names[is_second]}: {both}"
        return Verdict("yes", reason, metric, **asdict(interval), p=p)
    reason = f"The {measure} was not shown to differ: {both}"
    if two_sided <= ALPHA:
        reason += " The higher one is itself within chance."
    reason += f" The difference could be from {interval.low:+.3f} to {interval.high:+.3f}."
    return Verdict("not_detected", reason, metric, **asdict(interval), p=p)


def _effect(sweep: Sweep, effect: Effect) -> tuple[stats.Linearised, float]:
    if effect == "decodable":
        return sweep.auc(sweep.selected(PROBE)), sweep.decodable_p()
    return gain(sweep, BOTH, SURFACE)


def _interval(sweep: Sweep, effect: Effect) -> stats.Interval:
    return sweep.interval(PROBE) if effect == "decodable" else tested_gain(sweep, BOTH, SURFACE)[0]


def _refitting_error(sweeps: Sequence[Sweep], auc: float) -> float:
    """How far refitting alone moves the difference, as the shared permutations show it."""
    first, second = (sweep.permuted_aucs()[1:] for sweep in sweeps)
    return float((first - second).std() * np.sqrt(4 * auc * (1 - auc)))


def _at_least(found: stats.Linearised, error: float) -> stats.Linearised:
    scale = max(1.0, error / found.error) if found.error > 0 else 1.0
    return replace(found, influence=found.influence * scale)
