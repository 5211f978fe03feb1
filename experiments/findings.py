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
# The windows, and the games for each. Every game has 8 turns of one token, in float32.
PLAN = {
    "135M": (LADDER, 96),
    "360M": (LADDER, 48),
    "1.7B": (("panel", "lagged"), 32),
}
# Does this model's guess follow the truth under its bias toward 1, and through which heads?
LEAD, LEAD_GAMES = "360M", 192
RANKING_GAMES, TESTING_GAMES, TESTED_HEADS = 16, 48, 4


def load(size: str) -> selfrec.HookedModel:
    return selfrec.load_model(f"HuggingFaceTB/SmolLM2-{size}-Instruct")


def once(
    run: selfrec.Run, name: str, analysis: Callable[..., Any], *arguments: Any, **options: Any
) -> selfrec.Result:
    saved = run.analyses().get(name)
    return saved if saved and not saved.stale else analysis(run, *arguments, **options)


def ladder(size: str, out: Path) -> list[selfrec.Run]:
    model, (windows, games), runs = load(size), PLAN[size], []
    for window in windows:
        folder = out / f"{size}-{window}"
        runs.append(selfrec.play("mirror", model=model, window=window, games=games, out=folder))
        once(runs[-1], "probe", selfrec.probe)
    return runs


def follow_the_lead(out: Path) -> dict[str, pd.DataFrame]:
    """On games of another seed than the ladder's. Heads are ranked on some and tested on others."""
    model = load(LEAD)
    run = selfrec.play("mirror", model=model, games=LEAD_GAMES, seed=1, out=out / "lead")
    heads: dict[str, Any] = {"component": "head", "model": model}
    ranked = once(
        run, "patch-head", selfrec.patch, method="attribution", games=RANKING_GAMES, **heads
    )
    effects = ranked.to_frame().groupby(["layer", "head"])["effect"].mean()
    top = effects.nlargest(TESTED_HEADS).rename("ranked_by").reset_index()
    tested = once(
        run,
        "patch-head-custom",
        selfrec.patch,
        [run.counterfactual(game) for game in run.game_ids[-TESTING_GAMES:]],
        layers=sorted(set(map(int, top["layer"]))),
        heads=sorted(set(map(int, top["head"]))),
        **heads,
    )
    one_push = {"operation": "add", "layers": [10], "strengths": [1], "games": 16}
    steered = once(run, "steer", selfrec.steer, model=model, **one_push)
    return {
        "lead_readout": selfrec.behaviour(run).to_frame("readout"),
        "lead_score": tested.to_frame("score"),
        "lead_heads": top.merge(tested.to_frame()).drop(columns=["patch", "site"]),
        "lead_steering": steered.to_frame("parts"),
    }


def main(
    out: Path = Path("activations/findings"), tables: Path = Path("experiments/results")
) -> None:
    runs = [run for size in PLAN for run in ladder(size, out)]
    found = follow_the_lead(out)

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
