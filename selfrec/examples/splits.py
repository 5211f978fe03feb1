"""Folds and permutations. Both move whole groups, never single tokens."""

import numpy as np
import pandas as pd

from selfrec.core.analysis import MIN_GROUPS
from selfrec.core.errors import UsageError
from selfrec.core.seeds import derive_rng
from selfrec.core.selection import Target
from selfrec.stats.crossfit import FOLDS, Dataset


def assign_folds(
    spans: pd.DataFrame, labels: np.ndarray, usable: np.ndarray, target: Target, seed: int
) -> np.ndarray:
    """Each span's fold. They are stratified, since an unbalanced fold biases the others' fit."""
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
        strata = _group_orders(spans[usable], labels[usable])
    else:
        strata = pd.Series(labels[usable]).groupby(groups[usable]).mean()
    shuffled = strata.iloc[derive_rng("folds", seed).permutation(len(strata))]
    order = shuffled.sort_values(kind="stable").index
    fold_of_group = pd.Series(np.arange(len(order)) % FOLDS, index=order)
    return fold_of_group.reindex(groups, fill_value=0).to_numpy()


def permuted_labels(
    data: Dataset, spans: pd.DataFrame, target: Target, count: int, seed: int
) -> np.ndarray:
    """`[span, 1 + count]`: the true labels, then labels permuted within each fold."""
    permute = _flipped if target.null == "flip" else _shuffled
    columns = np.repeat(data.labels[:, None], 1 + count, axis=1)
    rng = derive_rng("permutations", seed)
    spans = spans[["game_id", "group_id", "span_id", "source", "author"]]
    for fold in range(FOLDS):
        rows = data.usable & (data.folds == fold)
        columns[rows, 1:] = permute(spans[rows], data.labels[rows], count, rng)
    return columns


def source_orders(spans: pd.DataFrame, labels: np.ndarray) -> pd.Series:
    """For each game, indexed by its group: 1 if its first source is positive, or else -1."""
    by_source = spans["source"].array.argsort(kind="stable")
    firsts = by_source[np.unique(spans["game_id"].to_numpy()[by_source], return_index=True)[1]]
    return pd.Series(np.where(labels[firsts], 1, -1), spans["group_id"].to_numpy()[firsts])


def _group_orders(spans: pd.DataFrame, labels: np.ndarray) -> pd.Series:
    """For each group, the order of most of its games, or 0 for a tie."""
    return np.sign(source_orders(spans, labels).groupby(level=0).sum())


def _flipped(
    spans: pd.DataFrame, labels: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Flip whole groups' labels, by permuting their orders so that the fold keeps its balance."""
    orders = _group_orders(spans, labels)
    decided = orders.to_numpy()[orders != 0]
    flips = rng.random((len(orders), count)) < 0.5
    flips[orders != 0] = _permutations(decided, count, rng) != decided[:, None]
    return labels[:, None] ^ flips[orders.index.get_indexer(spans["group_id"])]


def _shuffled(
    spans: pd.DataFrame, labels: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Permute labels within each group. Groups with only one label swap with each other.

    One source's spans in a game move together, and so do one author's texts in a group. They may
    be near copies, which would count as independent if they were permuted separately.
    """
    speaker = spans["game_id"].astype(str) + "/" + spans["source"].astype(str)
    writer = spans["group_id"].astype(str) + " by " + spans["author"].astype(str).fillna("")
    keys = speaker.where(spans["source"].notna(), writer)
    if (pd.Series(labels).groupby(keys.to_numpy()).nunique() > 1).any():
        keys = spans["span_id"]  # The label is not a property of the source or author.
    unit = pd.factorize(keys)[0]
    first = np.unique(unit, return_index=True)[1]
    own = labels[first]
    permuted = np.empty((len(own), count), dtype=bool)
    pure = []
    for rows in pd.Series(own).groupby(spans["group_id"].to_numpy()[first]).indices.values():
        permuted[rows] = _permutations(own[rows], count, rng)
        if own[rows].all() or not own[rows].any():
            pure.append(rows)
    for rows, swapped in zip(
        pure, _permutations(own[[rows[0] for rows in pure]], count, rng), strict=True
    ):
        permuted[rows] = swapped
    return permuted[unit]


def _permutations(values: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.permuted(np.repeat(values[:, None], count, axis=1), axis=0)
