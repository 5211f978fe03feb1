"""What do the SmolLM2 models know of their own tokens? The sizes and analyses are fixed in advance.

It can be stopped and run again: finished games and analyses are kept.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import typer

import selfrec

LADDER = ("panel", "own-neutral", "own-games", "live-both", "lagged", "twin")
# Model, dtype, windows, and games for each window. Every game has 8 turns of one token.
PLAN = (
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "float32", LADDER, 128),
    ("HuggingFaceTB/SmolLM2-360M-Instruct", "float32", LADDER, 96),
    ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "bfloat16", ("panel", "twin"), 48),
)
# Does this model's guess follow the truth under its bias toward 1, and through which heads?
LEAD, LEAD_GAMES = "HuggingFaceTB/SmolLM2-360M-Instruct", 256


def once(
    run: selfrec.Run, name: str, analysis: Callable[..., Any], **options: Any
) -> selfrec.Result:
    saved = run.analyses().get(name)
    return saved if saved and not saved.stale else analysis(run, **options)


def follow_the_lead(model: selfrec.HookedModel, folder: Path) -> dict[str, pd.DataFrame]:
    """On games of another seed than the ladder's."""
    run = selfrec.play("mirror", model=model, games=LEAD_GAMES, seed=1, out=folder)
    heads = once(
        run,
        "patch-head",
        selfrec.patch,
        component="head",
        method="attribution",
        games=32,
        model=model,
    )
    return {
        "lead_readout": selfrec.behaviour(run).to_frame("readout"),
        "lead_heads": heads.to_frame("largest"),
        "lead_steering": once(run, "steer", selfrec.steer, model=model).to_frame("parts"),
    }


def main(
    out: Path = Path("activations/findings"), tables: Path = Path("experiments/results")
) -> None:
    runs, found = [], {}
    for name, dtype, windows, games in PLAN:
        model, folder = selfrec.load_model(name, dtype=dtype), out / Path(name).name
        for window in windows:
            runs.append(
                selfrec.play("mirror", model=model, window=window, games=games, out=folder / window)
            )
            once(runs[-1], "probe", selfrec.probe)
        if name == LEAD:
            found |= follow_the_lead(model, folder / "lead")

    reported = selfrec.report(runs, out=out / "report.html").to_dict()["runs"]
    found["accuracy"] = selfrec.behaviour(runs).to_frame("accuracy")
    found["verdicts"] = pd.DataFrame(
        {"run": run["title"], "verdict": name, **verdict}
        for run in reported
        for name, verdict in run["verdicts"].items()
        if verdict["estimate"] is not None
    ).drop(columns="reason")
    tables.mkdir(parents=True, exist_ok=True)
    for name, table in found.items():
        table.round(4).to_csv(tables / f"findings_{name}.csv", index=False)


if __name__ == "__main__":
    typer.run(main)
