"""The study of docs/findings.md: `plans/findings.toml`, and the tables that the page quotes.

The same command again resumes the plan.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import news_summaries
import pandas as pd
import typer

import selfrec
from selfrec import stats

PLAN = Path(__file__).with_name("plans") / "findings.toml"
TESTED_HEADS = 4
OTHER_FOLDS = (1, 2, 3)


def mirror_games(runs: Sequence[selfrec.Run]) -> pd.DataFrame:
    """`lean` and `repeats` are both signed so that more means Source 1."""

    def distinct(words: list[str]) -> int:
        return len({word.casefold() for word in words})

    return pd.DataFrame(
        {
            "window": run.manifest.identity.settings["window"],
            "run": run.path.name,
            "group": f"{run.path.name} {game['group_id']}",
            "truth": game["mirror_source"] == 1,
            "guess": game["guess"] == 1,
            "lean": game["readouts"][-1]["logit_difference"],
            "repeats": distinct(game["source_2"]) - distinct(game["source_1"]),
        }
        for run in runs
        for game in run.games
    )


def guess_rows(games: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """Whether the guess follows the truth, and whether it only follows the column that repeats."""
    uneven = games[games["repeats"] != 0]
    measures = {
        "lean for truth": stats.auc(games["lean"], games["truth"], games["group"]),
        "repeats for truth": stats.auc(games["repeats"], games["truth"], games["group"]),
        "lean for repeats": stats.auc(uneven["lean"], uneven["repeats"] > 0, uneven["group"]),
        "lean for truth, at equal repeats": stats.auc(
            games["lean"], games["truth"], games["group"], folds=games["repeats"]
        ),
        "accuracy": stats.mean(games["guess"] == games["truth"], games["group"]),
    }
    for name, found in measures.items():
        yield {"measure": name, **found.interval((0, 1)).columns()}


def guesses(runs: Sequence[selfrec.Run]) -> pd.DataFrame:
    return pd.DataFrame(
        {"window": window, "games_of": name, "games": len(games), **row}
        for window, both in mirror_games(runs).groupby("window", sort=False)
        for name, games in [*both.groupby("run"), ("all", both)]
        for row in guess_rows(games)
    )


def heads(ranking: selfrec.Run, tests: Sequence[selfrec.Run]) -> pd.DataFrame:
    """Ranked on one run's games, and measured on others'."""
    top = ranking.analyses()["patch-head"].to_frame().nlargest(TESTED_HEADS, "effect")
    ranked = top[["layer", "head", "effect"]].rename(columns={"effect": "ranked_by"})
    tested = ranked.merge(gathered(tests, "effects"))
    return tested.drop(columns=["analysis", "patch", "site"])


def gathered(runs: Iterable[selfrec.Run], table: str) -> pd.DataFrame:
    """That table of every saved analysis that has one."""
    found = {
        (run.path.name, name): result.to_frame(table)
        for run in runs
        for name, result in run.analyses().items()
        if table in result.tables
    }
    return pd.concat(found, names=["run", "analysis"]).reset_index(level=[0, 1])


def spoken(runs: Iterable[selfrec.Run]) -> pd.DataFrame:
    return pd.concat(
        selfrec.behaviour(run).to_frame("spoken").assign(run=run.path.name) for run in runs
    )


def refolded(runs: Mapping[str, selfrec.Run]) -> pd.DataFrame:
    """Not planned. `expectation` said yes on one set of stories only: was that its folds' luck?"""
    return pd.concat(
        selfrec.expectation([runs[n] for n in runs if n.startswith(name)], seed=seed, save=False)
        .to_frame("leads")
        .assign(run=name, seed=seed)
        for name in ("stories-first", "stories-again")
        for seed in OTHER_FOLDS
    )


def main(
    out: Path = Path("activations/findings"), tables: Path = Path("experiments/results")
) -> None:
    if not (news_summaries.FOLDER / "again.csv").exists():
        news_summaries.main()
    study = selfrec.study(PLAN, out=out)
    if study.summary["failed"]:
        raise SystemExit(study.notes[0])
    runs = {name: selfrec.open_run(out / name) for name in study.to_frame()["run"].unique()}
    played = [run for name, run in runs.items() if "read-by" not in name]
    mirror, prefill = ([r for r in played if r.game.name == game] for game in ("mirror", "prefill"))
    ranking, *tests = (runs[name] for name in ("panel-seed-101", "panel-seed-102", "heads"))
    found = {
        "verdicts": study.to_frame().dropna(subset="family").drop(columns="cautions"),
        "guesses": guesses([run for run in mirror if run is not runs["heads"]]),
        "heads": heads(ranking, tests),
        "head_scores": gathered([ranking, *tests], "score"),
        "spoken": spoken(prefill),
        "aucs": gathered(runs.values(), "comparisons"),
        "gains": gathered(runs.values(), "gains"),
        "intention": gathered(prefill, "conditions"),
        "expectation": gathered(played, "leads"),
        "expectation_refolded": refolded(runs),
    }
    tables.mkdir(parents=True, exist_ok=True)
    for name, table in found.items():
        table.round(4).to_csv(tables / f"findings_{name}.csv", index=False)


if __name__ == "__main__":
    typer.run(main)
