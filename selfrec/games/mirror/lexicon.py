"""Measures of what the tokens are: semantic groups, drift and coherence."""

import tomllib
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from scipy.spatial.distance import jensenshannon

from selfrec import stats
from selfrec.core.files import read_text

UNMAPPED = "unmapped"
Similarity = Callable[[str, str], float]
_DRIFT_PERMUTATIONS = 199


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
    """The divergence of two sets of games, beside what shuffling the games between them gives.

    Small samples differ by chance, so only the excess over that level is drift.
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
