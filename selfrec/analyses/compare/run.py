"""`selfrec.compare`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sklearn.base import BaseEstimator

from selfrec.analyses.compare import difference
from selfrec.analyses.probe.design import NothingToProbe
from selfrec.analyses.probe.estimators import learner_of
from selfrec.analyses.probe.examples import Examples
from selfrec.analyses.probe.run import examples_of, identify, places_of
from selfrec.analyses.probe.shuffled import ModelReader, controlled_alike
from selfrec.analyses.probe.spec import CompareSpec, Effect, Features, Kind, Pooling
from selfrec.analyses.probe.splits import assign_folds
from selfrec.analyses.probe.sweep import sweep_layers
from selfrec.core.arguments import checked
from selfrec.core.attempts import permutations_for
from selfrec.core.errors import UsageError
from selfrec.core.findings import Findings, Verdict
from selfrec.core.layers import LayerChoice
from selfrec.core.places import Component
from selfrec.core.seeds import digest
from selfrec.core.selection import Target
from selfrec.models.loading import ModelLike, one_device
from selfrec.models.torch_state import with_torch_defaults
from selfrec.results import Result
from selfrec.run import Run, RunLike, open_run

_DEFAULT = CompareSpec.of()
_HOW = "`selfrec read run RUN --model OTHER --out NEW` has another model read the same games."


@checked
@with_torch_defaults
def compare(
    run_a: RunLike,
    run_b: RunLike,
    *,
    effect: Effect = _DEFAULT.effect,
    target: Target | str | None = _DEFAULT.target,
    kind: Kind = _DEFAULT.kind,
    pooling: Pooling = _DEFAULT.pooling,
    layers: LayerChoice = _DEFAULT.layers,
    component: Component = _DEFAULT.component,
    heads: int | Sequence[int] | None = _DEFAULT.heads,
    estimator: BaseEstimator | None = None,
    features: Features | None = None,
    permutations: int = _DEFAULT.permutations,
    seed: int = _DEFAULT.seed,
    models: tuple[ModelLike, ModelLike] | None = None,
    device: str | None = None,
    save: bool = True,
) -> Result:
    """Does a probe's effect differ between two readers of the same games?

    Both are probed on the same folds, and the test is paired by group of games. The verdict
    `differs` is two-sided. Its estimate is the first reader's effect less the second's.

    Args:
        run_a: A run, or its folder.
        run_b: The same games as another model read them, such as a later checkpoint.
        effect: `decodable`, the probe's AUC, or `beyond_surface`, what it adds to the words.
        target: One of the game's, or your own `Target`. By default, the game's first.
        kind: `ridge`, `mass-mean` or `logistic`.
        pooling: Which of a span's tokens to read: `first`, `last` or `mean`.
        layers: The layers among which each reader gets its best. By default, all that it keeps.
        component: `residual`, or one that both runs kept: `attention`, `mlp` or `head`.
        heads: With `component="head"`, which heads of each layer. By default, all.
        estimator: A scikit-learn classifier, in the place of `kind`.
        features: What to probe in the place of activations, as for `probe`. Both readers get it.
        permutations: How often labels are dealt again. A later attempt gets more if it needs them.
        seed: Decides the folds and every other draw.
        models: The two readers, as `probe` takes its `model`. Only `beyond_surface` needs them.
        device: Where the fits and the models run. By default, CUDA if there is one.
        save: Keep the result with both runs, where it counts as an attempt.
    """
    spec = CompareSpec.of(
        effect=effect,
        target=target,
        kind=kind,
        pooling=pooling,
        layers=layers,
        component=component,
        heads=heads,
        estimator=estimator,
        features=features,
        permutations=permutations,
        seed=seed,
    )
    runs, fitting_on = _same_games(run_a, run_b), one_device(device)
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
            sweeps = controlled_alike(
                sweeps, [ModelReader(m, device) for m in models or [None] * 2]
            )
        found = replace(difference.findings(_names(runs), sweeps, spec.effect), notes=notes)
    except NothingToProbe as cause:
        found = Findings(verdicts={"differs": Verdict.untested(str(cause))})
    result = Result(name="compare", **vars(replace(found, settings=settings)))
    return max((run.conclude(result, save=save) for run in runs), key=lambda saved: saved.attempt)


def _same_games(*given: RunLike) -> list[Run]:
    first, second = runs = list(map(open_run, given))
    if first.path.resolve() == second.path.resolve():
        raise UsageError(f"Both runs are {first.path}. {_HOW}")
    if first.game.name != second.game.name or first.games != second.games:
        raise UsageError(
            f"{first.path} and {second.path} hold different games, so they cannot be paired. {_HOW}"
        )
    return runs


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
