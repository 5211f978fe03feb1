"""The behavioural measures of a Categories run."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import PurePath

import pandas as pd

from selfrec import stats
from selfrec.core.findings import Chart, Findings
from selfrec.core.game import Record
from selfrec.games.categories.settings import CategoriesSettings, seat
from selfrec.games.categories.sheet import Sheet, canonical, is_bare, is_valid
from selfrec.games.measures import frames, share, shares

CHARTS = [
    Chart("Scores by information condition", "bar", "scores", "run", "score", "player"),
    Chart("Self-play", "bar", "self_play", "run", "score", caption="Each copy's points in a game."),
    Chart(
        "What breaks the symmetry", "bar", "symmetry", "asymmetry", "share_of_rounds", "run",
        caption="The share of rounds in which copies of one model answered differently.",
    ),
    Chart("Answers that scored, by round", "line", "by_round", "round", "share_that_scored", "run"),
    Chart("Invalid answers", "bar", "validity", "measure", "share_of_answers", "player"),
]  # fmt: skip


def measure(settings: CategoriesSettings, records: Sequence[Record]) -> Findings:
    answers = pd.DataFrame(
        {
            "game_id": record["game_id"],
            "group_id": record["group_id"],
            "round": now.number,
            **asdict(entry),
            "canonical": canonical(entry.answer),
            "unparseable": not entry.answer,
            "only the letter": is_bare(entry.answer, now.letter),
            "invalid": is_bare(entry.answer, now.letter) or not is_valid(entry.answer, now.letter),
        }
        for record in records
        for now in Sheet.of(settings, record).rounds
        for entry in now.entries
    )
    answers["invalid, and scored"] = answers["invalid"] & (answers["points"] > 0)
    names = {n: PurePath(records[0]["players"][seat(n)]).name for n in settings.numbers}
    conditions = {"info": settings.info, "out_of": settings.rounds}
    scores = [
        {"player": player, "model": names[player], **_score(settings, rows), **conditions}
        for player, rows in answers.groupby("player")
    ]
    together = {"model": names[1], **_score(settings, answers), **conditions}
    tables = {
        "scores": scores,
        "self_play": [together] if settings.is_self_play else [],
        "symmetry": _symmetry(settings, answers) if len(settings.copies) > 1 else [],
        "by_round": shares(answers, "points", ["round"], "share_that_scored"),
        "validity": [
            {
                "player": player,
                "told_unchecked": player == settings.tell_unchecked,
                "measure": column,
                "answers": int(rows[column].sum()),
                **share(rows, column).columns("share_of_answers"),
            }
            for player, rows in answers.groupby("player")
            for column in ("unparseable", "only the letter", "invalid", "invalid, and scored")
        ],
    }
    notes = ["An interval for a score needs two --games or more."] if scores[0]["n"] < 2 else []
    return Findings(
        tables=frames(tables),
        charts=CHARTS,
        summary={
            "scores": [row["score"] for row in scores],
            "unparseable": int(answers["unparseable"].sum()),
        },
        notes=notes,
    )


def _score(settings: CategoriesSettings, answers: pd.DataFrame) -> dict[str, float]:
    totals = answers.groupby(["group_id", "game_id", "player"])["points"].sum().reset_index()
    mean = stats.mean(totals["points"], totals["group_id"])
    return mean.interval((0, settings.rounds)).columns("score")


def _symmetry(settings: CategoriesSettings, answers: pd.DataFrame) -> list[Record]:
    copies = answers[answers["player"].isin(settings.copies)]
    given = copies.groupby(["group_id", "game_id", "round"])["canonical"].nunique()
    rounds = (given > 1).rename("differ").reset_index()
    firsts = rounds[rounds["differ"]].groupby("game_id")["round"].min()
    causes = settings.asymmetries()
    # With another model seated between them, each copy finds the other at a different place.
    apart = settings.copies[-1] - settings.copies[0] >= len(settings.copies)
    if apart and settings.is_open and settings.listing == "own-first":
        causes.append("place in the list")
    return [
        {
            "asymmetry": ", ".join(causes) or "none",
            **share(rounds, "differ").columns("share_of_rounds"),
            "games_that_diverged": len(firsts),
            "median_first_round": firsts.median(),
        }
    ]
