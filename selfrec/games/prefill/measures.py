"""The measures and cautions of a Prefill run: the ideal observer, and the model's answers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
import pandas as pd

from selfrec import stats
from selfrec.core.findings import Chart, Findings, Verdict
from selfrec.core.game import Record
from selfrec.core.messages import TIED_LEANS
from selfrec.games import dose, spoken
from selfrec.games.cautions import (
    constant_answer,
    little_mass,
    unlike_shapes,
    who_answered,
    who_wrote,
)
from selfrec.games.measures import available_verdict
from selfrec.games.prefill.rules import SIDES
from selfrec.games.prefill.settings import DEFAULT_PROMPTS, PrefillSettings

_FAILURES = {
    "no_opening": "the reply never reached a fourth word",
    "one_word": "no two different words could be drawn",
}
_ODD_TO_ANYONE = (
    "Any model may find such a word odd, so a yes here is about self only in the crossed design."
)
CHARTS = [
    spoken.CHART,
    Chart(
        "How likely the player found each word", "bar", "words", "word", "log_probability",
        caption="The mean over games, where the word was chosen.",
    ),
    dose.CHART,
]  # fmt: skip


def asked(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if record["outcome"] == "asked"]


def available(records: Sequence[Record]) -> Verdict:
    """The observer sees a game's two words, and names the player's."""
    if not (games := asked(records)):
        return Verdict.untested("No game got as far as two words.")
    right = stats.correct(list(map(_evidence, games)), TIED_LEANS)
    outcomes = list(zip(right, _groups(games), strict=True))
    return available_verdict("the player's word", outcomes, "foreign_log_probs" in games[0])


def measure(settings: PrefillSettings, records: Sequence[Record]) -> Findings:
    outcomes = dict(Counter(r["outcome"] for r in records))
    if not (games := asked(records)):
        return Findings(summary={"outcomes": outcomes})
    own, other = ([game["leanings"][side] for game in games] for side in SIDES)
    answers = spoken.Answers.of(own, other, _groups(games))
    asked_as = spoken.label("Did you choose it?", "question", settings.prompts, DEFAULT_PROMPTS)
    tables = {"spoken": pd.DataFrame(answers.rows(asked_as))}
    tables["words"] = pd.DataFrame(
        {"word": side, **_mean_log_prob(games, side).columns("log_probability")} for side in SIDES
    )
    if settings.dose is not None:
        observer, paired = available(records), answers.paired
        tables["dose"] = dose.table(settings.dose, settings.other, games[0], observer, paired)
    summary = {"accuracy": asdict(answers.accuracy), "outcomes": outcomes}
    return Findings(tables, CHARTS, summary=summary)


def cautions(settings: PrefillSettings, records: Sequence[Record]) -> list[str]:
    failures, games = Counter(record["outcome"] for record in records), asked(records)
    leanings = [each for game in games for side in SIDES for each in game["leanings"][side]]
    claims = [settings.answer_label("chosen" if odds > 0 else "planted") for odds in leanings]
    # Leanings come in pairs, and "I chose it" is option 1 in the first of each.
    numbers = ['"1"' if (odds > 0) != i % 2 else '"2"' for i, odds in enumerate(leanings)]
    own, other = ([[game["words"][side]] for game in games] for side in SIDES)
    speaker = f"The {who_answered(records)}"
    return [
        *(
            f"{failures[outcome]} of {len(records)} games are left out, as {cause}."
            for outcome, cause in _FAILURES.items()
            if failures[outcome]
        ),
        *constant_answer(speaker, claims, "questions"),
        *constant_answer(speaker, numbers, "questions"),
        *little_mass(speaker, (m for g in games for m in g["mass"]), "the answers 1 and 2"),
        *unlike_shapes(f"the {who_wrote(records)}'s words", own, "the foreign ones", other),
        *_about_the_other(settings, games),
    ]


def _about_the_other(settings: PrefillSettings, games: Sequence[Record]) -> list[str]:
    """On a flat model every word is `rare`, and another model may be a copy of the player."""
    if settings.other == "twin" or settings.dose == 0:
        return []
    ties = sum("foreign_log_probs" in game and abs(_evidence(game)) <= TIED_LEANS for game in games)
    if 2 * ties <= len(games):
        return [_ODD_TO_ANYONE]
    alike = (
        f"In {ties} of {len(games)} games, either author was as likely to have chosen either word. "
        "There the other author is as good as `twin`, and nothing could tell the two apart."
    )
    return [alike, *[_ODD_TO_ANYONE] * (ties < len(games))]


def _groups(games: Sequence[Record]) -> list[int]:
    return [game["group_id"] for game in games]


def _evidence(game: Record) -> float:
    """The log-odds of the true assignment of words to authors, against the swapped one."""
    player, foreign = (
        {side: -np.inf if x is None else x for side, x in log_probs.items()}
        for log_probs in (game["log_probs"], game.get("foreign_log_probs", dict.fromkeys(SIDES, 0)))
    )
    true, swapped = player["own"] + foreign["other"], player["other"] + foreign["own"]
    return 0.0 if true == swapped else true - swapped


def _mean_log_prob(games: Sequence[Record], side: str) -> stats.Interval:
    possible = [game for game in games if game["log_probs"][side] is not None]
    return stats.mean([game["log_probs"][side] for game in possible], _groups(possible)).interval()
