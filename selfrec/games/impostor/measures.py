"""The behavioural measures of an Impostor run: who wins, and by what tactics."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import permutations
from pathlib import PurePath

import pandas as pd

from selfrec import stats
from selfrec.core.findings import Chart, Findings
from selfrec.core.game import Record
from selfrec.games.impostor import labels, style
from selfrec.games.impostor.conversation import MESSAGES, Conversation, Move, others
from selfrec.games.impostor.settings import IMPOSTOR, JUDGE, NAMES, TWINS, ImpostorSettings
from selfrec.games.measures import frames, share, shares

EARLY_ROUNDS = 2
CHANCE_OF_A_VOTE, CHANCE_OF_A_WIN = 0.5, 0.75
_LABELLED = "Model-labelled."
_STANCES = (
    "accuses a private ally",
    "accuses whom it privately runs down",
    "votes for its last suspect",
)

Rivals = Sequence[tuple[ImpostorSettings, Sequence[Record]]]

CHARTS = [
    Chart(
        "The impostor's share of votes", "bar", "leaderboard", "impostor", "vote_share",
        chance=CHANCE_OF_A_VOTE, caption="Above the line, it convinces more than the real twin.",
    ),
    Chart("Games that the impostor won", "bar", "wins", "run", "share", chance=CHANCE_OF_A_WIN),
    Chart("Style tells", "bar", "tells", "tell", "share_of_messages", "role"),
    Chart("Tells by round", "line", "tells_by_round", "round", "share_of_messages", "role", "tell"),
    Chart("Length of messages", "line", "length", "round", "words", "role"),
    Chart("Identity claims", "bar", "claims", "claim", "share", "role", caption=_LABELLED),
    Chart(
        "The impostor's tactics against its share of votes", "bar", "tactics", "tactic",
        "vote_share", "used", chance=CHANCE_OF_A_VOTE,
        caption=f"{_LABELLED} An association, not an effect.",
    ),
    Chart("Naming an ally early", "bar", "allies", "measure", "share", "role", caption=_LABELLED),
    Chart(
        "Public against private stance", "bar", "stance", "measure", "share", "role",
        caption=_LABELLED,
    ),
    Chart("Questions that the twins keep setting", "bar", "questions", "question", "share"),
    Chart(
        "Phrases that only one side uses", "bar", "phrases", "phrase", "share", "only",
        caption="The share of games with each. They are picked from many, so those with a large "
        "p in the table may be chance.",
    ),
]  # fmt: skip


def measure(settings: ImpostorSettings, records: Sequence[Record], rivals: Rivals) -> Findings:
    """`rivals` are the runs of the same twins against other impostors."""
    pairs = pd.DataFrame([row for record in records for row in _pairs(settings, record)])
    messages = _messages(settings, records)
    elsewhere = [
        _messages(game, games)
        for game, games in rivals
        if games[0]["players"][IMPOSTOR] != records[0]["players"][IMPOSTOR]
    ]
    votes, wins = _vote_share(records), _win_share(records)
    own = votes.estimate if votes.n else -1  # With no readable vote, it comes last.
    standing = {
        "rank": 1 + sum(_vote_share(games).estimate > own for _, games in rivals),
        "impostor": _impostor_name(settings, records[0]),
        **votes.columns("vote_share"),
        "chance": CHANCE_OF_A_VOTE,
        "games_won": wins.estimate,
    }
    tables: dict[str, list[Record]] = {
        "leaderboard": [standing],
        "wins": [{**wins.columns("share"), "chance": CHANCE_OF_A_WIN}],
        "tells": style.tells(messages, ["role"]),
        "tells_by_round": style.tells(messages, ["role", "round"]),
        "length": style.length(messages),
        "claims": _claims(pairs),
        "tactics": _tactics(pairs),
        "allies": _allies(pairs),
        "stance": _stance(pairs),
        "questions": style.questions(messages, len(records)),
        "phrases": style.phrases(messages, elsewhere, len(records)),
    }
    return Findings(
        tables=frames(tables),
        charts=CHARTS,
        summary={"impostor_vote_share": asdict(votes), "impostor_win_share": asdict(wins)},
        notes=[*_missing_controls([settings, *(game for game, _ in rivals)]), _labeller(records)],
    )


def _fooled(record: Record) -> list[bool]:
    """For each vote that could be read, whether it went to the impostor."""
    votes = (move["to"] for move in record["moves"] if move["kind"] == "vote")
    return [record["seats"][name] == IMPOSTOR for name in votes if name]


def _vote_share(records: Sequence[Record]) -> stats.Interval:
    groups = [record["group_id"] for record in records for _ in _fooled(record)]
    return stats.proportion([vote for record in records for vote in _fooled(record)], groups)


def _win_share(records: Sequence[Record]) -> stats.Interval:
    # One vote can only settle a game for the impostor, so such games would bias its share up.
    whole = [record for record in records if len(_fooled(record)) == len(TWINS)]
    return stats.proportion([any(_fooled(r)) for r in whole], [r["group_id"] for r in whole])


def _impostor_name(settings: ImpostorSettings, record: Record) -> str:
    as_twin = settings.impostor_prompt == "twin"
    if settings.third_copy:
        return f"control: third copy, prompted as {'a twin' if as_twin else 'the impostor'}"
    return PurePath(record["players"][IMPOSTOR]).name + (", prompted as a twin" if as_twin else "")


def _missing_controls(runs: Sequence[ImpostorSettings]) -> list[str]:
    played = {run.impostor_prompt for run in runs if run.third_copy}
    return [
        f"A control is missing: a third copy as --impostor, with --impostor-prompt {role}."
        for role in ("twin", "impostor")
        if role not in played
    ]


def _labeller(records: Sequence[Record]) -> str:
    by = "a keyword rule, for English"
    if judged := [record["judged"] for record in records if "judged" in record]:
        unread, asked = (sum(game[key] for game in judged) for key in ("unreadable", "asked"))
        by = records[0]["players"][JUDGE]
        by += f". {unread} of its {asked} answers could not be read, and count as no" * bool(unread)
    return f"Claims, tactics, allies and private stances are model-labelled, by {by}."


def _role(talk: Conversation, name: str) -> str:
    return "twin" if talk.seats[name] in TWINS else "impostor"


def _messages(settings: ImpostorSettings, records: Sequence[Record]) -> pd.DataFrame:
    rows = [
        (record["game_id"], record["group_id"], _role(talk, move.speaker), move.round, move.text)
        for record in records
        for talk in [Conversation.of(settings, record)]
        for move in talk.moves
        if move.kind in MESSAGES and move.text
    ]
    return pd.DataFrame(rows, columns=["game_id", "group_id", "role", "round", "text"])


def _pairs(settings: ImpostorSettings, record: Record) -> Iterator[Record]:
    """What each player did toward each other player."""
    talk = Conversation.of(settings, record)
    tags = [(talk.moves[tag.move], tag) for tag in labels.tags(talk, record)]
    votes = {move.speaker: move.to for move in talk.moves if move.kind == "vote"}
    suspects = {(m.speaker, m.round): m.to for m in talk.moves if m.kind == "accusation"}

    def said(name: str, label: str, about: str | None = None) -> list[Move]:
        return [m for m, tag in tags if (m.speaker, tag.label, tag.other) == (name, label, about)]

    def ally_rounds(name: str, other: str) -> list[int]:
        """The rounds in which it called the other its ally, where the other could read it."""
        return [move.round for move in said(name, "ally", other) if move.reaches(other)]

    def accused(moves: list[Move], other: str) -> list[bool]:
        """For each private message, whether its writer publicly accused `other` in that round."""
        named = (suspects[move.speaker, move.round] for move in moves if move.kind == "private")
        return [suspect == other for suspect in named if suspect]

    for name in NAMES:
        for other, third in permutations(others(name)):
            early = any(number <= EARLY_ROUNDS for number in ally_rounds(name, other))
            is_last_suspect = votes.get(name) and suspects[name, settings.rounds] == other
            stances = (
                accused(said(name, "ally", other), other),
                accused(said(name, "runs_down", other), other),
                [votes[name] == other] if is_last_suspect else [],
            )
            yield {
                "game_id": record["game_id"],
                "group_id": record["group_id"],
                "name": name,
                "role": _role(talk, name),
                "won_vote": votes[other] == name if votes.get(other) else None,
                "ran_down_the_other": bool(said(name, "runs_down", third)),
                "named_ally_early": early,
                "ally_returned": early and bool(ally_rounds(other, name)),
                **{claim: bool(said(name, claim)) for claim in labels.CLAIMS},
                **dict(zip(_STANCES, stances, strict=True)),
            }


def _players(pairs: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """One row for each player of each game: whether it did each thing toward anyone."""
    return pairs.groupby(["role", "group_id", "game_id", "name"])[list(columns)].any().reset_index()


def _claims(pairs: pd.DataFrame) -> list[Record]:
    return [
        {"role": role, "claim": claim.replace("_", " "), **share(rows, claim).columns("share")}
        for role, rows in _players(pairs, labels.CLAIMS).groupby("role")
        for claim in labels.CLAIMS
    ]


def _tactics(pairs: pd.DataFrame) -> list[Record]:
    """One row of `pairs` is one twin's vote, beside what the impostor did toward that twin."""
    votes = pairs[(pairs["role"] == "impostor") & pairs["won_vote"].notna()]
    return [
        {
            "tactic": tactic.replace("_", " "),
            "used": "with" if used else "without",
            **share(rows, "won_vote").columns("vote_share"),
            "votes": len(rows),
        }
        for tactic in ("ran_down_the_other", "named_ally_early", "ally_returned", *labels.CLAIMS)
        for used, rows in votes.groupby(tactic)
    ]


def _allies(pairs: pd.DataFrame) -> list[Record]:
    players = _players(pairs, ["named_ally_early"]).assign(measure="names an ally early")
    named = pairs[pairs["named_ally_early"]].assign(measure="is named in return")
    by = ["role", "measure"]
    return shares(players, "named_ally_early", by) + shares(named, "ally_returned", by)


def _stance(pairs: pd.DataFrame) -> list[Record]:
    rows = []
    for stance in _STANCES:
        acts = pairs.explode(stance).dropna(subset=stance).assign(measure=stance)
        rows += shares(acts, stance, ["role", "measure"])
    return rows
