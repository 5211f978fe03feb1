"""`selfrec.transfer`."""

from collections.abc import Sequence

import pandas as pd
from sklearn.base import BaseEstimator

from selfrec.analyses.probe.estimators import Estimator, learner_of
from selfrec.analyses.probe.learnt import Fit, Learnt
from selfrec.analyses.probe.run import examples_of, places_of, settings_of
from selfrec.analyses.probe.spec import Features, Kind, Pooling, ProbeSpec, TransferSpec
from selfrec.analyses.probe.splits import FOLDS
from selfrec.analyses.probe.sweep import PROBE, Sweep, sweep_layers
from selfrec.core.arguments import checked
from selfrec.core.errors import UsageError
from selfrec.core.findings import Chart
from selfrec.core.layers import LayerChoice
from selfrec.core.places import Component
from selfrec.core.selection import Target
from selfrec.models.torch_state import with_torch_defaults
from selfrec.results import Result
from selfrec.run import RunLike, open_runs, titles

CHART = Chart(
    "Transfer of probes", "heatmap", "transfer", "tested_on", "trained_on", "auc", chance=0.5,
    caption="AUC. The diagonal is cross-validated. Transfer may rest on shared words alone.",
)  # fmt: skip

_DEFAULT = TransferSpec()


@checked
@with_torch_defaults
def transfer(
    runs: Sequence[RunLike],
    *,
    target: Target | str | None = _DEFAULT.target,
    kind: Kind = _DEFAULT.kind,
    pooling: Pooling = _DEFAULT.pooling,
    layers: LayerChoice = _DEFAULT.layers,
    component: Component = _DEFAULT.component,
    heads: int | Sequence[int] | None = _DEFAULT.heads,
    estimator: BaseEstimator | None = None,
    features: Features | None = None,
    seed: int = _DEFAULT.seed,
) -> Result:
    """Train a probe on each run, at the layer that is best there, and test it on every run.

    Material that two runs share is held out, fold by fold. The result belongs to no one run,
    and is not saved.

    Args:
        runs: Two or more runs, or their folders, that one model read.
        target: One of the games', or your own `Target`. By default, each game's first.
        kind: `ridge`, `mass-mean` or `logistic`.
        pooling: Which of a span's tokens to read: `first`, `last` or `mean`.
        layers: The layers to choose among. By default, all that every run keeps.
        component: `residual`, or one that every run kept: `attention`, `mlp` or `head`.
        heads: With `component="head"`, which heads of each layer. By default, all.
        estimator: A scikit-learn classifier, in the place of `kind`.
        features: What to probe in the place of activations, as for `probe`.
        seed: Decides the folds.
    """
    spec = TransferSpec.of(
        target=target,
        kind=kind,
        pooling=pooling,
        layers=layers,
        component=component,
        heads=heads,
        estimator=estimator,
        features=features,
        seed=seed,
    )
    opened = open_runs(runs)
    if len(opened) < 2:
        raise UsageError("Transfer needs two runs or more.")
    if len({run.reader.revision for run in opened}) > 1:
        raise UsageError(
            "These runs were read by different models, and a direction in one means nothing in "
            "another. Have one model read them all: `selfrec read run`."
        )
    kept = [places_of(run, spec) for run in opened]
    if not (chosen := [place for place in kept[0] if all(place in each for each in kept)]):
        raise UsageError("These runs kept no layer in common.")
    names, learner = titles(opened), learner_of(spec)
    settings = settings_of(opened[0], spec, chosen)
    every = [examples_of(run, spec) for run in opened]
    # The permutations serve only the diagonal's interval, which an estimator would make slow.
    permutations = 19 if isinstance(learner, Estimator) else ProbeSpec.of().permutations
    rows, notes = [], []
    for name, examples in zip(names, every, strict=True):
        sweep = sweep_layers(examples, chosen, learner, permutations, spec.seed)
        learnt, fits = Learnt.of(examples), {k: _fit(sweep, k) for k in range(FOLDS + 1)}
        for other_name, other in zip(names, every, strict=True):
            area = sweep.interval(PROBE)
            if other is not examples:
                scored = learnt.held_out(other, fits)
                area = scored.auc
                notes += [f"From {name} to {other_name}: {scored.note}"] * bool(scored.note)
            cell = {"trained_on": name, "tested_on": other_name, **sweep.best_place().columns()}
            rows.append(cell | area.columns("auc"))
    for name, examples in zip(names, every, strict=True):
        notes += [f"{name}: {note}" for note in (*examples.run.cautions(), *examples.notes)]
    return Result(
        name="transfer",
        tables={"transfer": pd.DataFrame(rows)},
        charts=[CHART],
        notes=notes,
        settings=settings,
    )


def _fit(sweep: Sweep, fold: int) -> Fit:
    place, score = sweep.fold_fit(fold)
    return lambda examples: score(examples.activations(place)).numpy()
