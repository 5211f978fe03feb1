"""Comparing two readings of the same games. Both are probed on the same folds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from selfrec.analyses.compare.spec import CompareSpec, Effect
from selfrec.analyses.compare.spoken import compare_spoken, wording
from selfrec.analyses.probe.gain import SATURATED, gain, leads_of, retested_if_needed
from selfrec.analyses.probe.run import examples_of, identify, sweep_examples
from selfrec.analyses.probe.shuffled import ShuffledReader
from selfrec.analyses.probe.spec import BOTH, PROBE, SURFACE
from selfrec.analyses.probe.sweep import Sweep, refitting_error
from selfrec.analyses.probe.verdicts import lacking_retest
from selfrec.core.errors import UsageError
from selfrec.core.findings import ALPHA, Chart, Findings, Verdict
from selfrec.core.places import Place
from selfrec.core.seeds import digest
from selfrec.examples import Examples
from selfrec.examples.design import NothingToProbe
from selfrec.examples.splits import assign_folds
from selfrec.results import Result
from selfrec.run import Run, reader_names, require_two_readings
from selfrec.stats import Interval, Linearised, Tested

_MEASURES = {"decodable": "held-out AUC", "beyond_surface": "gain in held-out AUC over the words"}
_BY_LAYER = Chart(
    "Each reader's probe, by layer", "line", "layers", "layer", "auc", "reader", chance=0.5,
    caption="AUC on held-out games. The intervals are each reader's own, so their overlap is no "
    "test of the difference.",
)  # fmt: skip
_BY_HEAD = Chart(
    "Each reader's probe, by head", "heatmap", "layers", "head", "layer", "auc", "reader", 0.5
)


def compare(runs: Sequence[Run], spec: CompareSpec) -> Result:
    require_two_readings(runs, of_two_models=False)  # One model may be read with other hooks.
    names, is_spoken = reader_names(runs), spec.effect == "spoken"
    # No option of the probe decides the spoken verdict, so none makes a new attempt at it.
    each = [
        {"reader": _fingerprint(r), **({} if is_spoken else identify(r, spec)[1])} for r in runs
    ]
    # Sorted, so that swapping the runs is no new attempt.
    settings = {"effect": spec.effect, "readers": sorted(each, key=digest)}
    if is_spoken:
        found = _with_layers(compare_spoken(names, runs), names, runs, spec)
    else:
        found = _compare_probes(
            names, runs, spec, max(r.attempt("compare", settings) for r in runs)
        )
    return Result(name="compare", **vars(replace(found, settings=settings)))


def _compare_probes(
    names: Sequence[str], runs: Sequence[Run], spec: CompareSpec, attempt: int
) -> Findings:
    try:
        sweeps, notes = _sweeps(runs, spec, attempt)
    except NothingToProbe as cause:
        return Findings(verdicts={"differs": Verdict.untested(str(cause))})
    readers = pd.DataFrame(
        {"reader": name, "best_at": str(sweep.best_place), **_effect(sweep, spec.effect).columns()}
        for name, sweep in zip(names, sweeps, strict=True)
    )
    tables, verdict = _by_layer(names, sweeps, spec.effect), differs(names, sweeps, spec.effect)
    return Findings(
        {"readers": readers, **tables}, _charts(spec), {"differs": verdict}, notes=notes
    )


def _with_layers(
    found: Findings, names: Sequence[str], runs: Sequence[Run], spec: CompareSpec
) -> Findings:
    """The probes beside the spoken answers, if both readings can be probed."""
    if not found.tables:
        return found
    try:
        sweeps, notes = _sweeps(runs, spec, attempt=1)
    except UsageError as cause:
        return replace(found, notes=[*found.notes, f"The table `layers` is left out. {cause}"])
    tables, charts = found.tables | _by_layer(names, sweeps, spec.effect), _charts(spec)
    return replace(found, tables=tables, charts=found.charts + charts, notes=found.notes + notes)


def _sweeps(runs: Sequence[Run], spec: CompareSpec, attempt: int) -> tuple[list[Sweep], list[str]]:
    both, notes = _paired_examples(runs, spec)
    sweeps = [
        sweep_examples(examples, spec, attempt, spec.device, ShuffledReader(run, model, spec))
        for run, examples, model in zip(runs, both, spec.models or (None, None), strict=True)
    ]
    return retested_if_needed(sweeps) if spec.effect == "beyond_surface" else sweeps, notes


def _by_layer(
    names: Sequence[str], sweeps: Sequence[Sweep], effect: Effect
) -> dict[str, pd.DataFrame]:
    """Each reader's effect at each place, and the paired difference where both have the place."""

    def statistic(sweep: Sweep, place: Place) -> Linearised:
        index = sweep.places.index(place)
        if effect == "beyond_surface":
            return min(leads_of(sweep, BOTH, SURFACE, index=index), key=lambda lead: lead.value)
        return sweep.auc(sweep.scores(PROBE)[index])

    gaps, rows = {}, []
    for place in (place for place in sweeps[0].places if place in sweeps[1].places):
        permuted = [sweep.aucs[sweep.places.index(place)].sum(0) for sweep in sweeps]
        gap = _gap([statistic(sweep, place) for sweep in sweeps], permuted, effect)
        gaps[place] = gap.interval((-1, 1))
    for name, sweep in zip(names, sweeps, strict=True):
        for place in sweep.places:
            row = {"reader": name, **place.columns(), **sweep.interval(PROBE, place).columns("auc")}
            row |= {"gain": statistic(sweep, place).value} if effect == "beyond_surface" else {}
            at = gaps.get(place, Interval(np.nan, np.nan, np.nan, 0))
            ends = {"difference_low": at.low, "difference_high": at.high}
            rows.append(row | {"difference": at.estimate} | ends)
    differences = [place.columns() | at.columns("difference") for place, at in gaps.items()]
    return {"layers": pd.DataFrame(rows), "differences": pd.DataFrame(differences)}


def _charts(spec: CompareSpec) -> list[Chart]:
    measure = "gain" if spec.effect == "beyond_surface" else "AUC"
    title = f"The first reader's {measure} less the second's"
    caption = "Paired by group. The intervals are not corrected for the number of places."
    gaps = Chart(title, "line", "differences", "layer", "difference", chance=0, caption=caption)
    if spec.component == "head":
        return [_BY_HEAD, replace(gaps, kind="heatmap", x="head", y="layer", color="difference")]
    return [_BY_LAYER, gaps]


def differs(names: Sequence[str], sweeps: Sequence[Sweep], effect: Effect) -> Verdict:
    """A two-sided paired test. The higher reader must also beat chance by its own test."""
    for name, sweep in zip(names, sweeps, strict=True):
        if effect == "beyond_surface" and (words := sweep.interval(SURFACE).estimate) >= SATURATED:
            return Verdict.untested(
                f"With {name}, the words alone score {words:.3f}, which leaves no room for a gain."
            )
    tests = [_effect(sweep, effect) for sweep in sweeps]
    both = [test.statistic for test in tests]
    gap = _gap(both, [sweep.permuted_aucs for sweep in sweeps], effect)
    two_sided = min(1.0, 2 * replace(gap, value=abs(gap.value)).p_above())
    test = Tested(gap, gap.interval((-1, 1)), max(two_sided, tests[int(gap.value < 0)].p))
    if test.p <= ALPHA and effect == "beyond_surface" and not all(each.retest for each in sweeps):
        return lacking_retest(*sweeps)
    measure, values = _MEASURES[effect], [each.value for each in both]
    reason = wording(names, values, measure, test.interval, two_sided, test.p)
    return test.verdict(test.p <= ALPHA, reason, f"difference in {measure}")


def _gap(both: Sequence[Linearised], permuted: Sequence[np.ndarray], effect: Effect) -> Linearised:
    """For AUCs, the error is at least how far refitting moves it in the shared permutations."""
    gap = both[0] - both[1]
    if effect == "beyond_surface" or not gap.error > 0:
        return gap
    spread = (permuted[0] - permuted[1])[1:].std()
    least = refitting_error(spread, (both[0].value + both[1].value) / 2)
    return gap.with_error_times(max(1.0, least / gap.error))


def _effect(sweep: Sweep, effect: Effect) -> Tested:
    return sweep.probe_test if effect == "decodable" else gain(sweep)


def _paired_examples(runs: Sequence[Run], spec: CompareSpec) -> tuple[list[Examples], list[str]]:
    """The spans that both can use, in the same folds. Tokenizers may cut texts differently."""
    first, second = both = [examples_of(run, spec) for run in runs]
    usable = first.usable & second.usable if len(first.spans) == len(second.spans) else None
    if (
        usable is None
        or not first.spans["span_id"].equals(second.spans["span_id"])
        or (first.labels != second.labels)[usable].any()
    ):
        raise UsageError(
            "The two runs do not have the same spans and labels. A target that names tokens needs "
            "readers with one tokenizer."
        )
    folds = assign_folds(first.spans, first.labels, usable, first.target, spec.seed)
    notes = list(dict.fromkeys([*first.notes, *second.notes]))
    if apart := (first.spans["tokens"] != second.spans["tokens"])[usable].sum():
        notes.append(
            f"The two tokenizers split {apart} of {usable.sum()} spans differently, and that alone "
            "can make one reader better."
        )
    return [replace(e, labels=first.labels, usable=usable, folds=folds) for e in both], notes


def _fingerprint(run: Run) -> str:
    """Two readers can share their files, and differ in precision, hooks or edited weights."""
    if not run.layers:
        return digest(run.manifest.identity.players)
    known = run.manifest.reader_model
    return f"{run.reader.revision}, {digest([run.reader.dtype, known and known.log_probs])}"
