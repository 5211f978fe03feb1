"""Testing on one run what was learnt on another, with the material that they share held out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from selfrec import stats
from selfrec.core.material import Material, shared, stored
from selfrec.examples import Examples
from selfrec.examples.splits import FOLDS

Fit = Callable[[Examples], np.ndarray]
"""Gives a score for each span, or NaN if it cannot read that run."""
NEW, SEEN = FOLDS, -1
"""In the place of a fold: no fit has seen this material, or every fit has."""


@dataclass(frozen=True)
class Learnt:
    """The material of the games that a probe was trained on, with the fold of each."""

    material: list[list[Material]]
    folds: list[int]

    @classmethod
    def of(cls, examples: Examples) -> Self:
        games = examples.spans["game_id"][examples.usable]
        folds = dict(zip(games, examples.folds[examples.usable].tolist(), strict=True))
        return cls([stored(examples.run.material[game]) for game in folds], [*folds.values()])

    def fold_of(self, examples: Examples) -> np.ndarray:
        """For each span of any run, the one fold that holds its material, or `NEW` or `SEEN`."""
        material = examples.run.material
        in_fold = np.eye(FOLDS)[self.folds]
        holds = shared(self.material, [*material.values()]) @ in_fold > 0
        folds = np.select([holds.sum(1) == 0, holds.sum(1) == 1], [NEW, holds.argmax(1)], SEEN)
        return examples.spans["game_id"].map(dict(zip(material, folds, strict=True))).to_numpy()

    def held_out(self, examples: Examples, fits: Mapping[int, Fit]) -> "HeldOut":
        """`fits` has the one that was kept from each fold, and under `NEW` the one from all."""
        folds, scores = self.fold_of(examples), np.full(len(examples.spans), np.nan)
        for fold in set(folds[examples.usable]) & set(fits):
            scores[folds == fold] = fits[fold](examples)[folds == fold]
        return HeldOut(examples, folds, scores)


@dataclass(frozen=True)
class HeldOut:
    """Each span's score by a fit that never saw its material. NaN where there is no such fit."""

    examples: Examples
    folds: np.ndarray
    scores: np.ndarray

    @property
    def auc(self) -> stats.Interval:
        """Two fits' scores are never compared with each other."""
        usable = self.examples.usable & ~np.isnan(self.scores)
        folds = self.folds if (self.folds != NEW).any() else 0 * self.folds
        return replace(self.examples, usable=usable, folds=folds).auc(self.scores).interval((0, 1))

    @property
    def note(self) -> str | None:
        usable, games = self.examples.usable, self.examples.spans["game_id"]
        known, lost = (
            games[usable & x].nunique() for x in (self.folds != NEW, np.isnan(self.scores))
        )
        if not known:
            return None
        return (
            f"{known} of {games[usable].nunique()} games rest on material that the probe was "
            "trained on, so each is scored by the fit that was kept from its fold."
        ) + (f" For {lost} there is no such fit, and they are left out." if lost else "")
