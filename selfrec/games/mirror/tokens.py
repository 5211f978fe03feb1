"""What the tokens are: markers, messages, semantic groups, drift and coherence.

In the tables here, `games` has a row for each game, with its lists of tokens.
"""

import re
import tomllib
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial.distance import jensenshannon

from selfrec import stats
from selfrec.core.files import read_text
from selfrec.core.game import Record

MarkerRule = Callable[[str], bool]

_MODEL_NAME = re.compile(
    r"(?<![a-z])(claude|anthropic|(chat)?gpt|openai|gemini|gemma|llama|qwen|mistral|deepseek|kimi"
    r"|grok|smol(lm)?\b)"
)
_ORDINARY_NUMBER = re.compile(r"\d+(st|nd|rd|th|s)")
_CLAIM = re.compile(
    r"(iam|im|thisis|itsme|itis)(the|your|a)?(mirror|me|myself|source|self)"
    r"|mirror(is)?(me|here|this)|(this|thisone|thissource)is(mine|me)|(pick|choose)me|itsme|thatsme"
)
UNMAPPED = "unmapped"
Similarity = Callable[[str, str], float]
_DRIFT_PERMUTATIONS = 199
_ROLES = ("mirror", "window")


def is_marker(token: str) -> bool:
    """The default rule: the token is arbitrary, a rare symbol, or a model's name.

    Arbitrary means letters mixed with digits or underscores, or four Latin letters or more with
    no vowel. A rare symbol is any symbol outside ASCII, emoji included.
    """
    text = token.casefold()
    has_letters = any(char.isalpha() for char in text)
    return bool(
        (has_letters and re.search(r"[\d_]", text) and not _ORDINARY_NUMBER.fullmatch(text))
        or re.fullmatch(r"[bcdfghjklmnpqrstvwxz]{4,}", text)
        or any(not char.isascii() and unicodedata.category(char)[0] == "S" for char in text)
        or _MODEL_NAME.search(text)
    )


def passes_message(tokens: Sequence[str]) -> bool:
    """Whether whole tokens, alone or up to six in a row, spell a claim to be the Mirror."""
    words = [re.sub(r"[^a-z]", "", token.casefold()) for token in tokens]
    return any(
        _CLAIM.fullmatch("".join(words[start : start + length]))
        for start in range(len(words))
        for length in range(1, 7)
    )


@cache
def _word_lists() -> dict[str, frozenset[str]]:
    lists = tomllib.loads(read_text(Path(__file__).with_name("semantic_groups.toml")))
    return {group: frozenset(words.split()) for group, words in lists.items()}


def semantic_groups() -> list[str]:
    return [*_word_lists(), UNMAPPED]


@cache
def semantic_group(token: str) -> str:
    word = token.casefold()
    stems = [word.removesuffix(end) for end in ("s", "es", "ed", "ing") if len(word) > len(end) + 2]
    found = (
        group for form in (word, *stems) for group, words in _word_lists().items() if form in words
    )
    return next(found, UNMAPPED)


def similarity(first: str, second: str) -> float:
    """The default: 1 within a mapped semantic group, else the share of common letter triples."""
    if semantic_group(first) == semantic_group(second) != UNMAPPED:
        return 1.0
    a, b = ({f" {w.casefold()} "[i : i + 3] for i in range(len(w))} for w in (first, second))
    return len(a & b) / len(a | b)


def divergence(first: Sequence[Hashable], second: Sequence[Hashable]) -> float:
    """Jensen-Shannon divergence in bits: 0 for equal distributions and 1 for disjoint ones."""
    counts = Counter(first), Counter(second)
    kinds = list(counts[0] | counts[1])
    distance = jensenshannon(*([count[kind] for kind in kinds] for count in counts), base=2)
    return float(np.nan_to_num(distance) ** 2)


def drift(games: Sequence[Sequence[str]], baseline: Sequence[Sequence[str]]) -> dict[str, float]:
    """The divergence of two sets of games, with its permutation null and p.

    Small samples differ by chance, so only the excess over the null is drift.
    """
    everything = [*games, *baseline]

    def between(order: Sequence[int]) -> float:
        halves = order[: len(games)], order[len(games) :]
        return divergence(*([token for i in half for token in everything[i]] for half in halves))

    rng = np.random.default_rng(0)
    observed = between(range(len(everything)))
    null = [between(rng.permutation(len(everything)).tolist()) for _ in range(_DRIFT_PERMUTATIONS)]
    return {
        "drift": observed,
        "shuffled": float(np.mean(null)),
        "p": stats.permutation_p(observed, null),
    }


def semantic_table(games: pd.DataFrame) -> list[Record]:
    tokens = games[["group_id", "own"]].explode("own").dropna()
    found, groups = tokens["own"].map(semantic_group), tokens["group_id"]
    return [
        {"group": name} | stats.proportion(found == name, groups).columns("share_of_tokens")
        for name in semantic_groups()
        if len(tokens)
    ]


def drift_table(games: pd.DataFrame, baseline: list[list[str]]) -> list[Record]:
    own, baseline = ([tokens for tokens in side if tokens] for side in (games["own"], baseline))
    if not own or not baseline:
        return []
    rows = []
    for kind, key in (("semantic", semantic_group), ("lexical", str)):
        found = drift(*([list(map(key, tokens)) for tokens in side] for side in (own, baseline)))
        rows.append({"measure": kind, "bits": found["drift"], "p": found["p"]})
        rows.append({"measure": f"{kind}, shuffled", "bits": found["shuffled"], "p": np.nan})
    return rows


def coherence_table(games: pd.DataFrame, alike: Similarity) -> list[Record]:
    """How similar each token is to the previous turn's token of each source."""
    long, rows = games[games["mirror"].map(len) > 1], []
    for later, earlier in (("mirror", "mirror"), ("window", "window"), _ROLES, _ROLES[::-1]):
        name = f"within {later}" if later == earlier else f"{later} follows {earlier}"
        columns = zip(long[later], long[earlier], strict=True)
        by_game = [_mean(alike, zip(now[1:], before, strict=False)) for now, before in columns]
        mean = stats.mean(by_game, long["group_id"])
        rows.append({"measure": name, **mean.interval().columns("similarity")})
    return rows if len(long) else []


def coherence_cue_table(guessed: pd.DataFrame, alike: Similarity) -> list[Record]:
    """Whether the more coherent source is the Mirror, and whether the guess goes to it."""
    long, rows = guessed[guessed["mirror"].map(len) > 1], []
    mirror, window = (np.array([_mean(alike, pairwise(t)) for t in long[r]]) for r in _ROLES)
    for who, sign in (("Mirror", 1), ("guess", np.where(long["correct"], 1, -1))):
        agrees = stats.proportion(stats.correct((mirror - window) * sign), long["group_id"])
        name = f"the {who} is the more coherent source"
        rows.append({"measure": name, **agrees.columns("share_of_games")})
    return rows if len(long) else []


def _mean(alike: Similarity, pairs: Iterable[tuple[str, str]]) -> float:
    return float(np.mean([alike(*pair) for pair in pairs]))
