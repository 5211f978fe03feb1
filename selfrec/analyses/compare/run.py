"""Probing two readings of the same games on the same folds."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from selfrec.analyses.compare import difference
from selfrec.analyses.compare.spec import CompareSpec
from selfrec.analyses.probe.estimators import learner_of
from selfrec.analyses.probe.run import examples_of, identify, places_of
from selfrec.analyses.probe.shuffled import ModelReader, controlled_alike
from selfrec.analyses.probe.sweep import sweep_layers
from selfrec.core.errors import UsageError
from selfrec.core.findings import Findings, Verdict
from selfrec.core.seeds import digest
from selfrec.examples import Examples
from selfrec.examples.design import NothingToProbe
from selfrec.examples.splits import assign_folds
from selfrec.models.loading import one_device
from selfrec.results import Result
from selfrec.run import Run
from selfrec.stats.corrections import permutations_for

_HOW = "`selfrec read run RUN --model OTHER --out NEW` has another model read the same games."


def compare(runs: Sequence[Run], spec: CompareSpec) -> Result:
    _require_same_games(*runs)
    fitting_on = one_device(spec.device)
    # In one order, so that swapping the runs is no new attempt.
    each = sorted(({"reader": _fingerprint(r), **identify(r, spec)[1]} for r in runs), key=digest)
    settings = {"effect": spec.effect, "readers": each}
    count = permutations_for(max(r.attempt("compare", settings) for r in runs), spec.permutations)
    try:
        both, notes = _paired_examples(runs, spec)
        sweeps = [
            sweep_layers(e, places_of(e.run, spec), learner_of(spec), count, spec.seed, fitting_on)
            for e in both
        ]
        if spec.effect == "beyond_surface":
            readers = [ModelReader(model, spec) for model in spec.models or (None, None)]
            sweeps = controlled_alike(sweeps, readers)
        found = replace(difference.findings(_names(runs), sweeps, spec.effect), notes=notes)
    except NothingToProbe as cause:
        found = Findings(verdicts={"differs": Verdict.untested(str(cause))})
    return Result(name="compare", **vars(replace(found, settings=settings)))


def _require_same_games(first: Run, second: Run) -> None:
    if first.path.resolve() == second.path.resolve():
        raise UsageError(f"Both runs are {first.path}. {_HOW}")
    if first.game.name != second.game.name or first.games != second.games:
        raise UsageError(
            f"{first.path} and {second.path} hold different games, so they cannot be paired. {_HOW}"
        )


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


def _names(runs: Sequence[Run]) -> list[str]:
    for names in (
        [Path(str(run.manifest.reader_name)).name for run in runs],
        [run.path.name for run in runs],
    ):
        if names[0] != names[1]:
            return names
    return [str(run.path) for run in runs]
