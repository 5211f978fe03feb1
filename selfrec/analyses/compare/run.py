"""Probing two readings of the same games on the same folds, and testing their difference."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from selfrec.analyses.compare.spec import CompareSpec, Effect
from selfrec.analyses.probe.gain import SATURATED, gain, retested_if_needed
from selfrec.analyses.probe.run import examples_of, identify, sweep_examples
from selfrec.analyses.probe.shuffled import ShuffledReader
from selfrec.analyses.probe.spec import PROBE, SURFACE
from selfrec.analyses.probe.sweep import Sweep, refitting_error
from selfrec.analyses.probe.verdicts import lacking_retest
from selfrec.core.errors import UsageError
from selfrec.core.findings import ALPHA, Chart, Verdict
from selfrec.core.seeds import digest
from selfrec.examples import Examples
from selfrec.examples.design import NothingToProbe
from selfrec.examples.splits import assign_folds
from selfrec.results import Result
from selfrec.run import Run, reader_names, require_two_readings
from selfrec.stats import Tested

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
    # Sorted, so that swapping the runs is no new attempt.
    each = sorted(({"reader": _fingerprint(r), **identify(r, spec)[1]} for r in runs), key=digest)
    settings = {"effect": spec.effect, "readers": each}
    attempt = max(run.attempt("compare", settings) for run in runs)
    try:
        both, notes = _paired_examples(runs, spec)
    except NothingToProbe as cause:
        untested = {"differs": Verdict.untested(str(cause))}
        return Result(name="compare", verdicts=untested, settings=settings)
    sweeps = [
        sweep_examples(examples, spec, attempt, spec.device, ShuffledReader(run, model, spec))
        for run, examples, model in zip(runs, both, spec.models or (None, None), strict=True)
    ]
    if spec.effect == "beyond_surface":
        sweeps = retested_if_needed(sweeps)
    names, readers, layers = reader_names(runs), [], []
    for name, sweep in zip(names, sweeps, strict=True):
        effect = _effect(sweep, spec.effect).columns()
        readers.append({"reader": name, "best_at": str(sweep.best_place), **effect})
        layers += [
            {"reader": name, **place.columns(), **sweep.interval(PROBE, place).columns("auc")}
            for place in sweep.places
        ]
    return Result(
        name="compare",
        tables={"readers": pd.DataFrame(readers), "layers": pd.DataFrame(layers)},
        charts=[_BY_HEAD if spec.component == "head" else _BY_LAYER],
        verdicts={"differs": differs(names, sweeps, spec.effect)},
        notes=notes,
        settings=settings,
    )


def differs(names: Sequence[str], sweeps: Sequence[Sweep], effect: Effect) -> Verdict:
    """A two-sided paired test. The higher reader must also beat chance by its own test."""
    for name, sweep in zip(names, sweeps, strict=True):
        if effect == "beyond_surface" and (words := sweep.interval(SURFACE).estimate) >= SATURATED:
            return Verdict.untested(
                f"With {name}, the words alone score {words:.3f}, which leaves no room for a gain."
            )
    tests = [_effect(sweep, effect) for sweep in sweeps]
    first, second = (test.statistic for test in tests)
    gap = first - second
    if effect == "decodable" and gap.error > 0:
        # The error is at least how far refitting moves the difference in the shared permutations.
        spread = (sweeps[0].permuted_aucs - sweeps[1].permuted_aucs)[1:].std()
        least = refitting_error(spread, (first.value + second.value) / 2)
        gap = gap.with_error_times(max(1.0, least / gap.error))
    higher, measure, interval = int(gap.value < 0), _MEASURES[effect], gap.interval((-1, 1))
    two_sided = min(1.0, 2 * replace(gap, value=abs(gap.value)).p_above())
    test = Tested(gap, interval, max(two_sided, tests[higher].p))
    both = f"{names[0]} has {first.value:.3f} and {names[1]} has {second.value:.3f}."
    if test.p > ALPHA:
        reason = f"The {measure} was not shown to differ: {both}"
        reason += " The higher one is itself within chance." if two_sided <= ALPHA else ""
        reason += f" The difference could be from {interval.low:+.3f} to {interval.high:+.3f}."
    elif effect == "beyond_surface" and not all(each.retest for each in sweeps):
        return lacking_retest(*sweeps)
    else:
        reason = f"The {measure} is higher with {names[higher]}: {both}"
    return test.verdict(test.p <= ALPHA, reason, f"difference in {measure}")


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
    known = run.reader and run.manifest.reader_model
    return f"{run.reader.revision}, {digest([run.reader.dtype, known and known.log_probs])}"
