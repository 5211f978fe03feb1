"""How often does each verdict say `yes` when it should not, and when it should?

python -m experiments.calibration              # Every trial, then the table.
python -m experiments.calibration lengths twin # These again, then the table.
python -m experiments.calibration --table      # Only the table, from the saved outcomes.
"""

import pkgutil
import warnings
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from typing import Annotated

import pandas as pd
import torch
import typer

from experiments.calibration import trials
from experiments.calibration.outcome import Outcome

RESULTS = Path(__file__).parents[1] / "results" / "calibration"
PAGE = Path(__file__).parents[2] / "docs" / "calibration.md"
START = "<!-- From here on, `python -m experiments.calibration` writes this page. -->\n"
Trial = Callable[[int, Path], Iterator[Outcome]]


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Trials. [default: all]")] = None,
    data_sets: int = 200,
    first_seed: int = 0,
    out: Path = RESULTS,
    table: Annotated[bool, typer.Option("--table", help="Run nothing.")] = False,
) -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Possible leak")  # A planted signal is a leak by design.
    known = every_trial()
    if unknown := set(names or ()) - set(known):
        raise typer.BadParameter(f"There is no {min(unknown)}. Choose from: {', '.join(known)}.")
    out.mkdir(parents=True, exist_ok=True)
    for name in () if table else names or known:
        run_trial(known[name], range(first_seed, first_seed + data_sets), out / f"{name}.csv")
    print(found := markdown(pd.concat(map(rates, sorted(out.glob("*.csv"))))))
    if out == RESULTS:
        written = PAGE.read_text(encoding="utf-8").partition(START)[0]
        data = markdown(described(known))
        page = f"{written}{START}\n## The rates\n\n{found}\n\n## The trials\n\n{data}\n"
        PAGE.write_text(page, encoding="utf-8")


def every_trial() -> dict[str, Trial]:
    modules = (f"{trials.__name__}.{found.name}" for found in pkgutil.iter_modules(trials.__path__))
    return {name: trial for m in modules for name, trial in import_module(m).TRIALS.items()}


def described(known: dict[str, Trial]) -> pd.DataFrame:
    rows = [(f"`{name}`", " ".join(str(known[name].__doc__).split())) for name in sorted(known)]
    return pd.DataFrame(rows, columns=["Trial", "Its data"])


def run_trial(trial: Trial, seeds: range, file: Path) -> None:
    """The file is written as it grows, so that it can be watched."""
    rows, start = [], process_time()
    with TemporaryDirectory() as scratch:
        for seed in seeds:
            rows += [{"seed": seed, **vars(outcome)} for outcome in trial(seed, Path(scratch))]
            pd.DataFrame(rows).to_csv(file, index=False, float_format="%.4f")
    print(f"{file.stem}: {process_time() - start:.0f} s of CPU")


def rates(file: Path) -> pd.DataFrame:
    rows, outcomes = [], pd.read_csv(file, dtype={"right": str})
    for (data, question, right), found in outcomes.groupby(
        ["data", "question", "right"], sort=False
    ):
        mean = found["estimate"].mean()
        covers = (found["low"] <= mean) & (mean <= found["high"])
        said = found["said"].where(found["said"].notna(), covers).astype(bool)
        untested = (~found["tested"]).sum() if "tested" in found else 0
        rows.append(
            {
                "Trial": f"`{file.stem}`",
                "Data": data,
                "Question": question if " " in question else f"`{question}`",
                "Right answer": {"True": "yes", "False": "no"}.get(right, right),
                "Said yes": f"{said.sum()} of {len(said)}",
                "Not tested": str(untested or ""),
                "Mean estimate": "" if pd.isna(mean) else f"{round(mean, 3) + 0:.3f}",
            }
        )
    return pd.DataFrame(rows)


def markdown(table: pd.DataFrame) -> str:
    rows = [table.columns, ["---"] * table.shape[1], *table.to_numpy()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    typer.run(main)
