"""How each side writes. `messages` has a row for each public or private message."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import pandas as pd
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from selfrec import stats
from selfrec.core.game import Record
from selfrec.games.impostor.settings import NAMES
from selfrec.games.measures import shares

TELLS = {
    "em dash": "\u2014",
    "semicolon": ";",
    "exclamation": "!",
    "question": r"\?",
    "ellipsis": "\\.\\.\\.|\u2026",
    "curly quote": "[\u2018\u2019\u201c\u201d]",
    "markdown": r"\*\S[^*]*\*|`",
    "emoji": "[\u2600-\u27bf\U0001f300-\U0001faff]",
    "lower-case start": "^[a-z]",
}
MIN_GAMES = 3
"""A question or a phrase must recur in this many games."""
_TOP = 10
_PHRASE_WORDS = (3, 2)
_NAME = re.compile(rf"\b(?:{'|'.join(NAMES)})\b", re.IGNORECASE)


def tells(messages: pd.DataFrame, by: list[str]) -> list[Record]:
    """The share of messages with each style tell, for the tells that occur at all."""
    rows = []
    for tell, pattern in TELLS.items():
        if any(has := [bool(re.search(pattern, text)) for text in messages["text"]]):
            marked = messages.assign(tell=tell, has=has)
            rows += shares(marked, "has", ["tell", *by], "share_of_messages")
    return rows


def length(messages: pd.DataFrame) -> list[Record]:
    found = []
    for (role, number), rows in messages.groupby(["role", "round"]):
        words = stats.mean([len(text.split()) for text in rows["text"]], rows["group_id"])
        found.append({"role": role, "round": number, **words.interval((0, 1e9)).columns("words")})
    return found


def questions(messages: pd.DataFrame, games: int) -> list[Record]:
    """The twins' questions. Two are the same if they have the same words, stop words aside."""
    wordings: dict[frozenset[str], Counter[str]] = defaultdict(Counter)
    asked_in = defaultdict(set)
    for row in messages[messages["role"] == "twin"].itertuples():
        for sentence in re.split(r"(?<=[.!?])", row.text):
            words = {word.partition("'")[0] for word in _words(sentence)} - {"[name]"}
            if sentence.endswith("?") and words:
                key = frozenset(words - ENGLISH_STOP_WORDS or words)
                wordings[key][_NAME.sub("[name]", sentence.strip())] += 1
                asked_in[key].add(row.game_id)
    counts = Counter(
        {wordings[key].most_common(1)[0][0]: len(ids) for key, ids in asked_in.items()}
    )
    return [
        {"question": question, **_share_of_games(count, games)}
        for question, count in counts.most_common(_TOP)
        if count >= MIN_GAMES
    ]


def phrases(messages: pd.DataFrame, rivals: Sequence[pd.DataFrame], games: int) -> list[Record]:
    """Phrases that only the twins use, or only this impostor, counting the rivals' runs too.

    If all three wrote alike, a game's users of a phrase would be twins alone at most two times in
    three. `p` follows from that, multiplied by the number of phrases that recur.
    """
    own, everywhere = _phrase_counts(messages), list(map(_phrase_counts, rivals))
    barred = {
        "twin": [own["impostor"], *(counts["impostor"] for counts in everywhere)],
        "impostor": [own["twin"], *(side for counts in everywhere for side in counts.values())],
    }
    recurring = sum(count >= MIN_GAMES for count in (own["twin"] + own["impostor"]).values())
    found = []
    for role, side, chance in (("twin", "twins", 2 / 3), ("impostor", "this impostor", 1 / 3)):
        kept: dict[str, int] = {}
        for phrase, count in sorted(own[role].items(), key=lambda p: (-p[1], -len(p[0]), p[0])):
            if count < MIN_GAMES or len(kept) == _TOP:
                break
            is_part = any(f" {phrase} " in f" {longer} " for longer in kept)
            if not is_part and not any(phrase in counts for counts in barred[role]):
                kept[phrase] = count
        for phrase, count in kept.items():
            p = min(1.0, recurring * chance**count)
            found.append({"only": side, "phrase": phrase, **_share_of_games(count, games), "p": p})
    return found


def _words(text: str) -> list[str]:
    masked = _NAME.sub("[name]", text).casefold().replace("\u2019", "'")
    return re.findall(r"\[name\]|\w+(?:'\w+)?", masked)


def _phrase_counts(messages: pd.DataFrame) -> dict[str, Counter[str]]:
    """For each role, the number of games in which it used each phrase."""
    counts: dict[str, Counter[str]] = {"twin": Counter(), "impostor": Counter()}
    for (role, _), texts in messages.groupby(["role", "game_id"])["text"]:
        counts[role].update(
            {
                " ".join(words[start : start + size])
                for words in map(_words, texts)
                for size in _PHRASE_WORDS
                for start in range(len(words) - size + 1)
            }
        )
    return counts


def _share_of_games(count: int, games: int) -> dict[str, float]:
    return stats.proportion([game < count for game in range(games)]).columns("share")
