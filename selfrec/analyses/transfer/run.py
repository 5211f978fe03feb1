"""The table of every run's probe against every run."""

from collections.abc import Sequence

import pandas as pd

from selfrec.analyses.probe.estimators import Estimator, learner_of
from selfrec.analyses.probe.learnt import Fit, Learnt
from selfrec.analyses.probe.run import examples_of, places_of, settings_of
from selfrec.analyses.probe.spec import ProbeSpec, TransferSpec
from selfrec.analyses.probe.sweep import PROBE, Sweep, sweep_layers
from selfrec.core.errors import UsageError
from selfrec.core.findings import Chart
from selfrec.examples.splits import FOLDS
from selfrec.results import Result
from selfrec.run import Run, titles

CHART = Chart(
    "Transfer of probes", "heatmap", "transfer", "tested_on", "trained_on", "auc", chance=0.5,
    caption="AUC. The diagonal is cross-validated. Transfer may rest on shared words alone.",
)  # fmt: skip


def transfer(runs: Sequence[Run], spec: TransferSpec) -> Result:
    if len(runs) < 2:
        raise UsageError("Transfer needs two runs or more.")
    if len({run.reader.revision for run in runs}) > 1:
        raise UsageError(
            "These runs were read by different models, and a direction in one means nothing in "
            "another. Have one model read them all: `selfrec read run`."
        )
    kept = [places_of(run, spec) for run in runs]
    if not (chosen := [place for place in kept[0] if all(place in each for each in kept)]):
        raise UsageError("These runs kept no layer in common.")
    names, learner = titles(runs), learner_of(spec)
    settings = settings_of(runs[0], spec, chosen)
    every = [examples_of(run, spec) for run in runs]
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
