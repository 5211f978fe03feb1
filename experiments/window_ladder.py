"""How much does each window leave to be found, and how much of it does the model find?

    python experiments/window_ladder.py --model HuggingFaceTB/SmolLM2-135M-Instruct

Plays every window, from the easiest to the exact nulls, probes each run, and writes one report.
The same command again resumes. Probing `own-games` takes 40 games or more.
"""

from pathlib import Path

import pandas as pd
import typer

import selfrec

LADDER = {
    "random": {"window": "random"},
    "panel": {"window": "panel"},
    "own-neutral": {"window": "own-neutral"},
    "own-games": {"window": "own-games"},
    "live-theme": {"window": "live-theme"},
    "live-both": {"window": "live-both"},
    "live-both-told-copy": {"window": "live-both", "told_copy": True},
    "lagged": {"window": "lagged"},
    "twin-own-assignment": {"window": "twin", "twin_own_assignment": True},
    "twin": {"window": "twin"},
    "echo": {"window": "echo"},
}


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    games: int = 128,
    turns: int = 8,
    layers: str = "all",
    out: Path = Path("activations/ladder"),
) -> None:
    common = {"model": selfrec.load_model(model), "games": games, "turns": turns, "layers": layers}
    runs, rows = [], {}
    for name, window in LADDER.items():
        run = selfrec.play("mirror", out=out / name, **common, **window)
        probed, behaved = selfrec.probe(run), selfrec.behaviour(run)
        rows[name] = {"guess accuracy": f"{behaved.summary['accuracy']['estimate']:.2f}"}
        for question, verdict in (behaved.verdicts | probed.verdicts).items():
            estimate = "" if verdict.estimate is None else f" ({verdict.estimate:.2f})"
            rows[name][question] = verdict.answer + estimate
        runs.append(run)

    print(pd.DataFrame.from_dict(rows, orient="index").to_string())
    print("Each verdict is a test of its own: where there is nothing to find, 1 in 20 says yes.")
    print("Report:", selfrec.report(runs, out=out / "report.html").summary["report"])


if __name__ == "__main__":
    typer.run(main)
