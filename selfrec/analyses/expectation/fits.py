"""Nested ridge regressions of a continuous target. Every choice is made outside the test fold."""

from collections.abc import Callable, Sequence
from itertools import combinations_with_replacement

import numpy as np
import torch
from torch import Tensor

from selfrec.analyses.probe.linear import Block, centred, fit
from selfrec.examples.splits import FOLDS

_PENALTIES = (0.01, 0.1, 1.0, 10.0, 100.0)
_STACK_PENALTY = 1e-3
_PRIOR_COUNTS = (0.3, 3.0, 30.0)

Nested = Tensor
"""`[row, fold, target]`. Column k was made without fold k, and without the row's own fold, so a
second fit can be trained on it outside fold k and tested inside."""


class Folds:
    def __init__(self, groups: np.ndarray, rng: np.random.Generator) -> None:
        codes = np.unique(groups, return_inverse=True)[1]
        self.of_row = torch.tensor(rng.permutation(codes.max() + 1)[codes] % FOLDS)
        self.training = self.of_row[:, None] != torch.arange(FOLDS)

    def held_out(self, nested: Nested) -> Tensor:
        """`[row, target]`, each from the fits that never saw its fold."""
        return nested[torch.arange(len(nested)), self.of_row]

    def best(self, candidates: Tensor, wanted: Nested) -> tuple[Nested, Tensor]:
        """For each fold and target, the candidate that errs least outside it, and its index."""
        errors = ((candidates - wanted).square() * self.training[..., None]).sum(1)
        choice = errors.argmin(0)
        return candidates.take_along_dim(choice[None, None], 0)[0], choice

    def ridge(self, features: Tensor, wanted: Nested) -> Nested:
        x, _ = centred(features.float())
        masks = [self.of_row == fold for fold in range(FOLDS)]
        blocks = [Block(x[rows], wanted[rows].flatten(1)) for rows in masks]

        def without(*left_out: int) -> Callable[[int], Tensor]:
            line = _fit([b for k, b in enumerate(blocks) if k not in left_out], _PENALTIES)
            return lambda fold: line(blocks[fold].x).unflatten(2, wanted.shape[1:])

        return self._nested(without, len(_PENALTIES), wanted)

    def means(self, codes: np.ndarray, wanted: Nested) -> Nested:
        """The mean of the other rows with the same code, shrunk toward zero."""
        index, priors = torch.tensor(codes), torch.tensor(_PRIOR_COUNTS)[:, None]

        def without(*left_out: int) -> Callable[[int], Tensor]:
            rows = ~torch.isin(self.of_row, torch.tensor(left_out))
            counts = torch.bincount(index[rows], minlength=int(index.max()) + 1)
            totals = wanted.new_zeros(len(counts), *wanted.shape[1:])
            totals.index_add_(0, index[rows], wanted[rows])
            shrunk = totals / (counts + priors)[..., None, None]
            return lambda fold: shrunk[:, index[self.of_row == fold]]

        return self._nested(without, len(priors), wanted)

    def stack(self, parts: Sequence[Nested], wanted: Nested) -> Nested:
        """A few predictions or plain features, combined by least squares outside each fold."""
        columns, found = torch.stack(list(parts), dim=-1), torch.empty(wanted.shape)
        for fold, target in np.ndindex(*wanted.shape[1:]):
            (x, _), rows = centred(columns[:, fold, target]), self.training[:, fold]
            line = _fit([Block(x[rows], wanted[rows, fold, target, None])], [_STACK_PENALTY])
            found[:, fold, target] = line(x)[0, :, 0]
        return found

    def _nested(
        self, without: Callable[..., Callable[[int], Tensor]], count: int, wanted: Nested
    ) -> Nested:
        candidates = torch.empty(count, *wanted.shape)
        for pair in combinations_with_replacement(range(FOLDS), 2):
            predict = without(*pair)
            for own, outer in {pair, pair[::-1]}:
                candidates[:, self.of_row == own, outer] = predict(own)[:, :, outer]
        return self.best(candidates, wanted)[0]


def _fit(blocks: Sequence[Block], penalties: Sequence[float]) -> Callable[[Tensor], Tensor]:
    weights, biases = fit(blocks, "ridge", penalties)
    # `fit` is made for labels of 0 and 1, and scores them about a half.
    return lambda x: x @ weights + biases + 0.5
