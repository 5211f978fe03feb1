"""Comparing two readings of the same games. Both are probed on the same folds."""

from collections.abc import Iterator, Sequence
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
from selfrec.analyses.readings import reader_names, require_two_readings
from selfrec.core.analysis import MIN_GROUPS
from selfrec.core.errors import UsageError
from selfrec.core.findings import ALPHA, Chart, Findings, Verdict
from selfrec.core.places import Place
from selfrec.core.rewrites import Rewritable
from selfrec.core.seeds import digest
from selfrec.core.selection import values_of
from selfrec.examples import Examples, gather_examples
from selfrec.examples.design import NothingToProbe
from selfrec.examples.splits import assign_folds
from selfrec.results import Result
from selfrec.run import Run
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
    # One model may be read with other hooks, or read the texts rewritten.
    require_two_readings(runs, of_two_models=False, rewritten=True)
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
    notes = [*found.notes, *_about_rewrites(names, runs)]
    return Result(name="compare", **vars(replace(found, settings=settings, notes=notes)))


def _about_rewrites(names: Sequence[str], runs: Sequence[Run]) -> Iterator[str]:
    first, second = (run.manifest.identity for run in runs)
    if not (first.rewrites or second.rewrites):
        return
    readers = {each.reader.revision for each in (first, second) if each.reader}
    if len(readers) > 1 and _texts_differ(runs):
        yield "Both the reader and the texts differ, so either may cause a difference."
    # The first run's cautions go before every result's notes anyway.
    yield from (f"{names[1]}: {note}" for note in runs[1].rewrite_cautions)


def _texts_differ(runs: Sequence[Run]) -> bool:
    if not isinstance(game := runs[0].game, Rewritable):
        return False
    first, second = ({r["game_id"]: game.texts(r) for r in run.games} for run in runs)
    return any(first[i] != second[i] for i in first.keys() & second.keys())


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
    both, notes = _on_shared_groups(runs, spec)
    ids = [each.spans["span_id"] for each in both]
    shared = set(ids[0][both[0].usable]) & set(ids[1][both[1].usable])
    first, second = both = [
        replace(each, usable=own.isin(shared).to_numpy())
        for each, own in zip(both, ids, strict=True)
    ]
    games = first.spans["game_id"][first.usable]
    read = [each.spans["span_id"][each.spans["game_id"].isin(games)] for each in both]
    labels = [each.labels[each.usable].tolist() for each in both]
    if read[0].tolist() != read[1].tolist() or labels[0] != labels[1]:
        raise UsageError(
            "The two runs do not have the same spans and labels. A target that names tokens needs "
            "readers with one tokenizer."
        )
    notes = list(dict.fromkeys([*notes, *first.notes, *second.notes]))
    tokens = [each.spans["tokens"].to_numpy()[each.usable] for each in both]
    if (apart := (tokens[0] != tokens[1]).sum()) and not _texts_differ(runs):
        notes.append(
            f"The two tokenizers split {apart} of {len(shared)} spans differently, and that alone "
            "can make one reader better."
        )
    # The folds follow from the usable spans alone, so both get the same.
    folds = [assign_folds(e.spans, e.labels, e.usable, e.target, spec.seed) for e in both]
    return [replace(each, folds=own) for each, own in zip(both, folds, strict=True)], notes


def _on_shared_groups(runs: Sequence[Run], spec: CompareSpec) -> tuple[list[Examples], list[str]]:
    """Other groups go before prompts and lengths are matched, so that both are matched alike."""
    both = [examples_of(run, spec) for run in runs]
    first, second = (set(each.groups[each.usable]) for each in both)
    if first == second:
        return both, []
    if len(shared := first & second) < MIN_GROUPS:
        raise NothingToProbe(
            f"The two runs can both use {len(shared)} groups of games, and a probe needs "
            f"{MIN_GROUPS}."
        )
    target = both[0].target
    games = [game["game_id"] for game in runs[0].games if game["group_id"] in shared]
    games = sorted(set(games) & set(values_of(target.where.get("game_id", games))))
    target = replace(target, where={**target.where, "game_id": games})
    found = [gather_examples(run, target, spec.pooling, spec.seed) for run in runs]
    note = f"Groups left out because only one of the runs can use them: {len(first ^ second)}."
    return [replace(each, features=spec.features) for each in found], [note]


def _fingerprint(run: Run) -> str:
    """Two readers can share their files, and differ in precision, hooks or edited weights."""
    if not run.layers:
        return digest(run.manifest.identity.players)
    known, rewrites = run.manifest.reader_model, run.manifest.identity.rewrites
    state = [run.reader.dtype, known and known.log_probs, *rewrites]
    return f"{run.reader.revision}, {digest(state)}"
