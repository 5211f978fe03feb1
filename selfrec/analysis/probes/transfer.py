"""`selfrec.transfer`."""

from collections.abc import Sequence

import pandas as pd
import torch

from selfrec.analysis.probes.crossfit import cross_fit, from_nested
from selfrec.analysis.probes.examples import Pooling, find_target, gather_examples
from selfrec.analysis.probes.linear import Kind
from selfrec.analysis.probes.probe import train
from selfrec.analysis.probes.splits import FOLDS
from selfrec.core.errors import UsageError
from selfrec.core.findings import Chart
from selfrec.core.layers import LayerChoice, choose_layers
from selfrec.core.progress import progress
from selfrec.results import Result
from selfrec.run import Run, RunLike, open_runs, titles

CHART = Chart(
    "Transfer of probes", "heatmap", "transfer", "tested_on", "trained_on", "auc", chance=0.5,
    caption="AUC. The diagonal is cross-validated. Transfer may rest on shared words alone.",
)  # fmt: skip


def transfer(
    runs: Sequence[RunLike],
    *,
    target: str | None = None,
    kind: Kind = "ridge",
    pooling: Pooling = "last",
    layers: LayerChoice = None,
    seed: int = 0,
) -> Result:
    """Train a probe on each run, at the layer that is best there, and test it on every run."""
    opened = open_runs(runs)
    if len(opened) < 2:
        raise UsageError("Transfer needs two runs or more.")
    if len({run.reader.revision for run in opened}) > 1:
        raise UsageError(
            "These runs were read by different models, and a direction in one means nothing in "
            "another. Have one model read them all: `selfrec read run`."
        )
    common = [layer for layer in opened[0].layers if all(layer in run.layers for run in opened)]
    chosen, names = choose_layers(layers, common), titles(opened)
    every = [gather_examples(run, find_target(run, target), pooling, seed) for run in opened]
    rows, notes = (
        [],
        [f"{name}: {n}" for name, run in zip(names, opened, strict=True) for n in run.cautions()],
    )
    for name, examples in zip(names, every, strict=True):
        fits = [cross_fit(examples, examples.activations(x), kind) for x in progress(name, chosen)]
        quality = torch.stack([scores.quality[:, 0] for scores in fits])
        best = int(quality.mean(1).argmax())
        trained = train(examples, chosen[best], kind, fits[best])
        for other_name, other in zip(names, every, strict=True):
            if other is examples:
                nested = torch.stack([fits[quality[:, k].argmax()].nested[k] for k in range(FOLDS)])
                area = examples.auc(from_nested(examples, nested, quality).held_out[:, 0]).interval(
                    (0, 1)
                )
            else:
                area = trained.evaluate(other.run, other.target)
                if _overlap(examples.run, other.run):
                    notes.append(
                        f"{other_name} has the seed and condition of {name}, so it may not be held out."
                    )
            rows.append(
                {
                    "trained_on": name,
                    "tested_on": other_name,
                    "layer": str(trained.layer),
                    **area.columns("auc"),
                }
            )
    settings = {"kind": kind, "pooling": pooling, "layers": chosen, "seed": seed}
    return Result(
        name="transfer",
        tables={"transfer": pd.DataFrame(rows)},
        charts=[CHART],
        notes=notes,
        settings=settings,
    )


def _overlap(first: Run, second: Run) -> bool:
    """One seed and condition draw the same random numbers, whatever the other settings."""
    a, b = (
        (run.manifest.identity.seed, run.game.condition(), run.game.name) for run in (first, second)
    )
    return a == b and first.manifest.identity.players == second.manifest.identity.players
