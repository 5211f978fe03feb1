"""How often does each verdict say `yes` when it should not, and when it should?

python -m experiments.calibration nulls
python -m experiments.calibration power
"""

import shutil
import warnings
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
import typer

import selfrec
from experiments.calibration import trials
from selfrec import stats
from tests.tiny import build_model

RESULTS = Path(__file__).parents[1] / "results"
app = typer.Typer()


@app.command()
def nulls(data_sets: int = 200, out: Path = RESULTS / "calibration.csv") -> None:
    """Every data set starts from fresh twin games, whose seed is its number."""

    def outcomes(model: selfrec.HookedModel, scratch: Path) -> Iterator[tuple[int, trials.Outcome]]:
        for seed in range(data_sets):
            run, rng = trials.twin_games(model, scratch / "run", seed), np.random.default_rng(seed)
            found = [trials.twin(run), *trials.words_only(run, rng), *trials.crossed(run, rng)]
            yield from ((len(run.game_ids), outcome) for outcome in found)
            shutil.rmtree(run.path)

    with TemporaryDirectory() as scratch:
        tally(outcomes(tiny_model(scratch), Path(scratch)), out)


@app.command()
def power(data_sets: int = 20, out: Path = RESULTS / "power.csv") -> None:
    """A planted direction, by its strength and the number of 8-turn games."""
    with TemporaryDirectory() as scratch:
        run = trials.twin_games(tiny_model(scratch), Path(scratch, "run"), 0, games=256, turns=8)
        rng = np.random.default_rng(0)
        cells = product(range(data_sets), (0.6, 0.7), (32, 64, 128, 256))
        tally(((games, trials.planted(run, rng, games, auc)) for _, auc, games in cells), out)


def tiny_model(scratch: str) -> selfrec.HookedModel:
    torch.set_num_threads(1)
    # A planted signal is a leak by design.
    warnings.filterwarnings("ignore", "Possible leak")
    return selfrec.load_model(build_model(Path(scratch, "model"), "smollm"), device="cpu")


def tally(outcomes: Iterator[tuple[int, trials.Outcome]], out: Path) -> None:
    """The table is written as it grows, so that it can be watched."""
    said: dict[tuple[str, int, str], list[selfrec.Verdict]] = {}
    for games, (data, verdicts) in outcomes:
        for name, verdict in verdicts.items():
            said.setdefault((data, games, name), []).append(verdict)
        table = pd.DataFrame(
            {
                **dict(zip(("data", "games", "verdict"), key, strict=True)),
                **stats.proportion([v.answer == "yes" for v in found]).columns("yes"),
                "mean_estimate": np.mean([v.estimate for v in found]),
            }
            for key, found in said.items()
        ).round(3)
        table.to_csv(out, index=False)
    print(table.to_string(index=False))


app()
