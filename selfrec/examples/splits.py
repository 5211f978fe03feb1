"""Folds and permutations. Both move whole groups, never single tokens."""

import numpy as np
import pandas as pd

from selfrec.core.analysis import MIN_GROUPS
from selfrec.core.errors import UsageError
from selfrec.core.seeds import derive_rng
from selfrec.core.selection import Target

FOLDS = 5


def assign_folds(
    spans: pd.DataFrame, labels: np.ndarray, usable: np.ndarray, target: Target, seed: int
) -> np.ndarray:
    """Each span's fold, stratified, since a fold with a lopsided share biases the others' fit."""
    groups = spans["group_id"].to_numpy()
    counts = [len(np.unique(groups[usable & side])) for side in (labels, ~labels)]
    if not all(counts):
        raise UsageError(
            f"Every usable site has the same {target.name!r} label, so there is nothing to tell "
            "apart. Choose a target with two classes."
        )
    found = len(np.unique(groups[usable]))
    if found < MIN_GROUPS or min(counts) < FOLDS:
        raise UsageError(
            f"Too few games to probe: there are {found} independent groups, and the rarer class is "
            f"in {min(counts)}. A probe needs {MIN_GROUPS} groups, with each class in {FOLDS}. Add "
            "games or prompts; those that share a window list, a pool or a prompt are one group."
        )
    if target.null == "flip":
        strata = _leanings(spans[usable], labels[usable])
    else:
        strata = pd.Series(labels[usable]).groupby(groups[usable]).mean()
    shuffled = strata.iloc[derive_rng("folds", seed).permutation(len(strata))]
    order = shuffled.sort_values(kind="stable").index
    fold_of_group = pd.Series(np.arange(len(order)) % FOLDS, index=order)
    return fold_of_group.reindex(groups, fill_value=0).to_numpy()


def permuted_labels(
    spans: pd.DataFrame,
    labels: np.ndarray,
    usable: np.ndarray,
    folds: np.ndarray,
    target: Target,
    count: int,
    seed: int,
) -> np.ndarray:
    """`[span, 1 + count]`: the true labels, then labels as they might be under the null."""
    permute = _flipped if target.null == "flip" else _shuffled
    columns = np.repeat(labels[:, None], 1 + count, axis=1)
    rng = derive_rng("permutations", seed)
    spans = spans[["game_id", "group_id", "span_id", "source", "author"]]
    for fold in range(FOLDS):
        rows = usable & (folds == fold)
        columns[rows, 1:] = permute(spans[rows], labels[rows], count, rng)
    return columns


def coins(spans: pd.DataFrame, labels: np.ndarray) -> pd.Series:
    """For each game, under its group: 1 if its first source is of the positive class, else -1."""
    by_source = spans["source"].array.argsort(kind="stable")
    firsts = by_source[np.unique(spans["game_id"].to_numpy()[by_source], return_index=True)[1]]
    return pd.Series(np.where(labels[firsts], 1, -1), spans["group_id"].to_numpy()[firsts])


def _leanings(spans: pd.DataFrame, labels: np.ndarray) -> pd.Series:
    """For each group, 1 if most of its games' coins fell one way, -1 if the other, else 0."""
    return np.sign(coins(spans, labels).groupby(level=0).sum())


def _flipped(
    spans: pd.DataFrame, labels: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Deal the fold's assignments again, so that it keeps its balance."""
    leanings = _leanings(spans, labels)
    leaning = leanings.to_numpy()[leanings != 0]
    flips = rng.random((len(leanings), count)) < 0.5
    flips[leanings != 0] = _dealt(leaning, count, rng) != leaning[:, None]
    return labels[:, None] ^ flips[leanings.index.get_indexer(spans["group_id"])]


def _shuffled(
    spans: pd.DataFrame, labels: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Deal labels again within each group. Groups of one label trade labels with each other.

    What one source says in a game moves together, and so do one author's texts in a group: they
    may be near copies, which would count as many independent texts if they were dealt apart.
    """
    speaker = spans["game_id"].astype(str) + "/" + spans["source"].astype(str)
    writer = spans["group_id"].astype(str) + " by " + spans["author"].astype(str).fillna("")
    keys = speaker.where(spans["source"].notna(), writer)
    if (pd.Series(labels).groupby(keys.to_numpy()).nunique() > 1).any():
        keys = spans["span_id"]  # The label is not a property of the source or author.
    stream = pd.factorize(keys)[0]
    first = np.unique(stream, return_index=True)[1]
    own = labels[first]
    dealt = np.empty((len(own), count), dtype=bool)
    pure = []
    for rows in pd.Series(own).groupby(spans["group_id"].to_numpy()[first]).indices.values():
        dealt[rows] = _dealt(own[rows], count, rng)
        if own[rows].all() or not own[rows].any():
            pure.append(rows)
    for rows, traded in zip(pure, _dealt(own[[rows[0] for rows in pure]], count, rng), strict=True):
        dealt[rows] = traded
    return dealt[stream]


def _dealt(values: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.permuted(np.repeat(values[:, None], count, axis=1), axis=0)
