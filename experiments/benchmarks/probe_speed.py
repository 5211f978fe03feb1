"""How long does the default sweep take, beside scikit-learn making the same fits?

python -m experiments.benchmarks.probe_speed
"""

from math import comb
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time

import numpy as np
import typer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import selfrec
from experiments.benchmarks.synthetic_run import write_run
from selfrec.stats.crossfit import FOLDS
from selfrec.stats.linear import PENALTIES

BASELINE_VIEWS = 4
"""Sets of out-of-context features that the surface baseline fits at each layer."""


def main(games: int = 188, sample: int = 20) -> None:
    with TemporaryDirectory() as scratch:
        run = write_run(Path(scratch), games)
        start, cpu_start = perf_counter(), process_time()
        result = selfrec.probe(scratch)
        waited, ours = perf_counter() - start, process_time() - cpu_start
        examples = result.summary["examples"]
        x = run.activations(0)[:examples].numpy()
    print(f"{examples:,} sites, {len(run.layers)} layers of width {x.shape[1]}")
    print(f"selfrec.probe, with its baselines and controls: {waited:.0f} s, {ours:.0f} s of CPU")

    # Each set of features is fitted without each fold and each pair of folds, at each penalty.
    fits = len(run.layers) * (FOLDS + comb(FOLDS, 2)) * len(PENALTIES)
    columns = 1 + result.settings["permutations"]
    alone, together = (seconds_for_a_fit(x, width, sample) for width in (1, columns))
    loops = {
        "one fit at a time": fits * (columns + BASELINE_VIEWS) * alone,
        "all permutations in each call": fits * (together + BASELINE_VIEWS * alone),
    }
    for name, seconds in loops.items():
        print(
            f"scikit-learn, {name}: {seconds:,.0f} s of CPU, or {seconds / ours:.1f} times as long"
        )


def seconds_for_a_fit(x: np.ndarray, columns: int, sample: int) -> float:
    """At the size of an inner fit, which is the smallest."""
    rows = len(x) * (FOLDS - 2) // FOLDS
    labels = np.random.default_rng(0).integers(2, size=(rows, columns)).astype(np.float32)
    times = []
    for _ in range(sample):
        start = process_time()
        make_pipeline(StandardScaler(), Ridge(rows)).fit(x[:rows], labels).predict(x[rows:])
        times.append(process_time() - start)
    return float(np.median(times))


if __name__ == "__main__":
    typer.run(main)
