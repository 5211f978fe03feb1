"""Controlling the confounds of authorship: prompt, length and position."""

from collections.abc import Mapping
from math import gcd

import numpy as np
import pandas as pd

from selfrec.core.analysis import MIN_GROUPS
from selfrec.core.errors import UsageError
from selfrec.core.lengths import count_words, cuts, end_of_words
from selfrec.examples.splits import source_orders
from selfrec.stats.crossfit import FOLDS


class NothingToProbe(UsageError):
    """These games cannot answer this question, and more of the same kind would not."""


def balanced(
    labels: np.ndarray, usable: np.ndarray, strata: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The most informative subset of `usable` in which every stratum has the same class ratio.

    In that subset a stratum, such as a prompt, does not predict the label.
    """
    sides = usable & labels, usable & ~labels
    counts = np.stack([np.bincount(strata[side], minlength=strata.max() + 1) for side in sides], 1)
    ratios = {(1, 1)}
    for up, down in np.unique(counts[counts.all(1)], axis=0).tolist():
        common = gcd(up, down)
        ratios |= {(up // common, down // common), (max(up // down, 1), max(down // up, 1))}
    quotas = [(counts // ratio).min(1, keepdims=True) * ratio for ratio in sorted(ratios)]
    quota = max(quotas, key=lambda kept: kept.sum(0).prod() / max(kept.sum(), 1))
    shuffled = pd.DataFrame({"stratum": strata, "side": (~labels).astype(int)})[usable]
    shuffled = shuffled.sample(frac=1, random_state=rng)
    within = shuffled.groupby(["stratum", "side"]).cumcount()
    kept = shuffled.index[within < quota[shuffled["stratum"], shuffled["side"]]]
    return np.isin(np.arange(len(labels)), kept)


def require_shared_prompts(groups: np.ndarray, usable: np.ndarray, kept: np.ndarray) -> None:
    before, left = (len(np.unique(groups[rows])) for rows in (usable, kept))
    if left < min(before, MIN_GROUPS):
        raise NothingToProbe(
            f"The authors answered different prompts, so a probe could tell them apart by the "
            f"prompt alone. Only {left} of {before} groups have a prompt that both sides answered, "
            f"and {MIN_GROUPS} are needed. Have the authors answer the same prompts, letter for "
            "letter and in the same template."
        )


def positions(spans: pd.DataFrame, labels: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """Each span's source as a number. An AUC within sources is not biased by their order."""
    sources = pd.factorize(spans["source"])[0]
    orders = source_orders(spans[usable], labels[usable])
    rarer = int(min((orders > 0).sum(), (orders < 0).sum()))
    if (sources[usable] >= 0).all() and rarer < min(FOLDS, len(orders) // 8 + 1):
        raise NothingToProbe(
            f"The same side comes first in {len(orders) - rarer} of {len(orders)} games, so a "
            "probe could tell the sides apart by position alone. Decide the order of each game by "
            "a coin."
        )
    return np.maximum(sources, 0)


def length_cut(
    pieces: pd.Series, span_of_site: np.ndarray, texts: pd.DataFrame, rng: np.random.Generator
) -> np.ndarray:
    """The sites to leave unread, so that texts which are compared have the same length.

    `texts` has the `stratum`, `label` and `author` of each usable span. A stratum is split by
    length into blocks that each have its class ratio, and a block's texts are cut to one length.
    No activation depends on a later token, so this equals reading shortened texts.
    """
    whole = pieces.groupby(span_of_site).agg("".join)
    texts = texts.assign(length=whole[texts.index].map(count_words))
    texts = texts.sample(frac=1, random_state=rng)
    by_author = texts.groupby(["stratum", "label", "author"], dropna=False)["length"]
    rank = (by_author.rank(method="first") - 0.5) / by_author.transform("size")
    by_side = rank.groupby([texts["stratum"], texts["label"]])
    blocks = texts["stratum"].map(by_side.size().groupby(level=0).agg(np.gcd.reduce))
    block = (by_side.rank(method="first") - 1) * blocks // by_side.transform("size")

    ends: dict[int, int] = {}
    for rows in texts.groupby([texts["stratum"], block]).groups.values():
        ends |= dict(zip(rows, cuts(whole[rows].tolist()), strict=True))
    return _past(pieces, span_of_site, ends)


def closing_punctuation(pieces: pd.Series, span_of_site: np.ndarray) -> np.ndarray:
    """The sites after their span's last word."""
    whole = pieces.groupby(span_of_site).agg("".join).drop(-1, errors="ignore")
    return _past(pieces, span_of_site, whole.map(end_of_words).to_dict())


def _past(pieces: pd.Series, span_of_site: np.ndarray, characters: Mapping[int, int]) -> np.ndarray:
    limit = np.full(span_of_site.max() + 2, np.inf)
    limit[list(characters)] = list(characters.values())
    sizes = pieces.str.len()
    ends = sizes.groupby(span_of_site).cumsum()
    # A character that spans several tokens goes to the first, and the rest are empty.
    return ((ends - sizes >= limit[span_of_site]) & (ends > limit[span_of_site])).to_numpy()


def require_cut_texts_unseen(unread: pd.DataFrame, spans: pd.DataFrame) -> None:
    """Leaving a text's end unread hides its length only if no later text has attended to it."""
    first_unread = spans["transcript_id"].map(unread.groupby("transcript_id")["position"].min())
    if (spans["position"] > first_unread).any():
        raise NothingToProbe(
            "These games show two whole texts together, so the second has seen how long the first "
            "is. Play them again into a new folder, where both are cut to one length."
        )
