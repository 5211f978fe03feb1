"""Ridge, mass-mean and logistic fits, for many label columns and penalties at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from einops import rearrange
from scipy import sparse
from torch import Tensor
from torch.nn.functional import one_hot

PENALTIES = (0.03, 0.3, 3.0, 30.0)
"""Added to the features' correlation matrix. For scikit-learn, `alpha` is `n * penalty` and the
logistic `C` is `4 / (n * penalty)`, on standardised features."""

_LOGISTIC_STEPS, _LOGISTIC_TOLERANCE = 200, 1e-9
_SPARSE_STEPS, _SPARSE_TOLERANCE = 1000, 1e-4
_STRIP = 104
_FLOAT32_CONDITION = 2e4
"""Beyond this condition number, float32 could move a score by a thousandth."""


def expand(values: Tensor, patterns: Tensor | None, columns: slice = slice(None)) -> Tensor:
    """From values for the label patterns of `by_pattern` to values for the original columns."""
    return values[..., columns] if patterns is None else values @ patterns[:, columns]


@dataclass(frozen=True)
class Block:
    """One fold's training rows. Its sums are computed once, for every fit that includes it."""

    x: Tensor
    y: Tensor

    @cached_property
    def mean(self) -> Tensor:
        return self.sums[0] / max(len(self.x), 1)

    @cached_property
    def scatter(self) -> Tensor:
        return _gram((self.x - self.mean).T)

    @cached_property
    def sums(self) -> tuple[Tensor, ...]:
        return self.x.sum(0), self.x.square().sum(0), self.y.sum(0), self.x.T @ self.y

    def correlation(self, weights: Tensor, patterns: Tensor | None) -> Tensor:
        """`[penalty, column]`: the correlation of these rows' scores with their labels."""
        count, positives = len(self.x), self.y.sum(0)
        if count > self.x.shape[1]:  # The sums are then less work than the scores.
            total, _, _, product = self.sums
            scattered, weights = expand(self.scatter @ weights, patterns), expand(weights, patterns)
            sums, products = total @ weights, (weights * product).sum(1)
            squares = (weights * scattered).sum(1) + sums.square() / count
        else:
            scores = expand(self.x @ weights, patterns)
            sums, products, squares = (v.sum(1) for v in (scores, scores * self.y, scores.square()))
        covariance = products - sums * positives / count
        spread = (squares - sums.square() / count) * positives * (1 - positives / count)
        return torch.where(spread > 1e-5 * squares, covariance * spread.rsqrt(), 0)


def by_pattern(blocks: Sequence[Block], kind: str) -> tuple[Sequence[Block], Tensor | None]:
    """Equivalent blocks with fewer label columns, and the patterns to `expand` their fits.

    Permutations move whole groups, so a row's labels follow one of a few patterns, or its opposite.
    A ridge fit is linear in the labels, so one fit for each pattern gives every permutation's.
    """
    signs = torch.cat([block.y for block in blocks]) * 2 - 1
    sides = signs[:, :1]
    packed = np.packbits((signs == sides).cpu().numpy(), axis=1)
    _, firsts, pattern_of = np.unique(packed, axis=0, return_index=True, return_inverse=True)
    if kind != "ridge" or len(firsts) >= signs.shape[1]:
        return blocks, None
    # A row is 0 or 1 in its own pattern's column, and a half in the others.
    labels = (1 + sides * one_hot(torch.tensor(pattern_of, device=signs.device))) / 2
    parts = zip(blocks, labels.split([len(block.y) for block in blocks]), strict=True)
    return [Block(block.x, y) for block, y in parts], signs[firsts] * sides[firsts]


def centred(features: Tensor) -> tuple[Tensor, Tensor]:
    """The features about their mean, which keeps float32 sums accurate, and that mean.

    Each fit centres again on its own rows, so nothing leaks. Features that vary by rounding
    alone become zero, or scaling would blow the noise up.
    """
    middle = features.mean(0)
    moved = features - middle
    spread = moved.square().mean(0)
    return moved.mul_(spread > 1e-10 * (spread + middle.square()).mean()), middle


def fit(
    blocks: Sequence[Block], kind: str, penalties: Sequence[float] = PENALTIES
) -> tuple[Tensor, Tensor]:
    """Weights `[penalty, feature, column]` and biases `[penalty, 1, column]`, on raw features."""
    count, width = sum(len(block.x) for block in blocks), blocks[0].x.shape[1]
    mean, square, share, covariance = moments(blocks)
    if kind == "mass-mean":
        weights = (covariance / (share * (1 - share)).clamp(min=1e-9))[None]
        return weights, -(mean @ weights)[:, None]

    variance = square - mean.square()
    scale = torch.where(variance > 1e-5 * square, variance.clamp(min=1e-30).rsqrt(), 0)
    is_wide, biases = count < width, share - 0.5
    if is_wide or kind == "logistic":
        standard = torch.cat([block.x for block in blocks]).sub_(mean).mul_(scale)
        labels = torch.cat([block.y for block in blocks])
    if not is_wide:
        correlation = scatter_about(mean, blocks).mul_(scale / count).mul_(scale[:, None])
        solvers = [solver(correlation, penalty) for penalty in penalties]

    if kind == "logistic":
        solvers = _wide_solvers(standard, penalties) if is_wide else solvers
        fits = [_logistic(standard, labels, *pair) for pair in zip(penalties, solvers, strict=True)]
        weights, biases = (torch.stack(parts) for parts in zip(*fits, strict=True))
    elif is_wide:
        weights = _dual_ridge(standard, labels - share, penalties)
    else:
        weights = torch.stack([solve(covariance * scale[:, None]) for solve in solvers])
    weights = weights * scale[:, None]
    return weights, (biases - mean @ weights)[:, None]


def moments(blocks: Sequence[Block]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The features' mean and mean square, the labels' mean, and the covariance of the two."""
    count = sum(len(block.x) for block in blocks)
    sums = zip(*(block.sums for block in blocks), strict=True)
    mean, square, share, product = (torch.stack(parts).sum(0) / count for parts in sums)
    return mean, square, share, product - mean[:, None] * share


def scatter_about(mean: Tensor, blocks: Sequence[Block]) -> Tensor:
    """The scatter matrix, as that within the blocks plus that between them.

    Subtracting the squared mean instead can round the matrix to one that has no Cholesky factor.
    """
    between = torch.stack([(block.mean - mean) * len(block.x) ** 0.5 for block in blocks])
    return sum((block.scatter for block in blocks), between.T @ between)


def _gram(rows: Tensor) -> Tensor:
    """`rows @ rows.T`, strip by strip up to the diagonal, since the other half is its mirror."""
    found = rows.new_empty(len(rows), len(rows))
    step = max(_STRIP, len(rows) // 8)
    for start in range(0, len(rows), step):
        stop = start + step
        strip = rows[start:stop] @ rows[:stop].T
        found[start:stop, :stop], found[:start, start:stop] = strip, strip[:, :start].T
    return found


Solver = Callable[[Tensor], Tensor]
"""Multiplies by the inverse of the correlation matrix plus a penalty."""


def solver(matrix: Tensor, penalty: float) -> Solver:
    lower = matrix.clone().T  # The same matrix, laid out so that LAPACK needs no other copy.
    lower.diagonal().add_(penalty)
    torch.linalg.cholesky(lower, out=lower)

    def solve(right: Tensor) -> Tensor:
        halfway = torch.linalg.solve_triangular(lower, right, upper=False)
        return torch.linalg.solve_triangular(lower.T, halfway, upper=True)

    return solve


def _dual_ridge(standard: Tensor, labels: Tensor, penalties: Sequence[float]) -> Tensor:
    """With fewer rows than features, the weights are a mixture of the rows: solve for that."""
    count, rows, kernel = len(standard), standard, _gram(standard)
    if kernel.norm() > _FLOAT32_CONDITION * count * min(penalties):
        kernel = _gram(rows := standard.double())
    mixtures = [solver(kernel, count * penalty)(labels.to(rows)) for penalty in penalties]
    weights = (rows.T @ torch.cat(mixtures, dim=1)).to(standard)
    return rearrange(weights, "feature (penalty y) -> penalty feature y", penalty=len(penalties))


def _wide_solvers(standard: Tensor, penalties: Sequence[float]) -> list[Solver]:
    """With fewer rows than features, Woodbury's identity leaves a smaller system to solve."""
    rows = standard.double() / len(standard) ** 0.5  # The subtraction below needs float64.
    kernel = _gram(rows)

    def wide_solver(penalty: float) -> Solver:
        inner = solver(kernel, penalty)
        return lambda right: ((right - rows.T @ inner(rows @ right.double())) / penalty).float()

    return [wide_solver(penalty) for penalty in penalties]


def _logistic(
    standard: Tensor, labels: Tensor, penalty: float, solve: Solver
) -> tuple[Tensor, Tensor]:
    """Conjugate gradients on every column at once, with the ridge system as preconditioner."""
    count, decay = len(standard), penalty / 4
    weights = labels.new_zeros(standard.shape[1] + 1, labels.shape[1])  # The last row is the bias.
    logits = torch.zeros_like(labels)
    direction, last_step, last_size = torch.zeros_like(weights), weights, weights[0] + 1
    for _ in range(_LOGISTIC_STEPS):
        chance = logits.sigmoid()
        error = (chance - labels) / count
        gradient = torch.cat(
            [standard.T @ error + decay * weights[:-1], error.sum(0, keepdim=True)]
        )
        step = torch.cat([solve(gradient[:-1]), gradient[-1:]])
        size = (gradient * step).sum(0)
        if size.max() < _LOGISTIC_TOLERANCE:
            break
        momentum = ((gradient * (step - last_step)).sum(0) / last_size).clamp(min=0)
        direction, last_step, last_size = momentum * direction - step, step, size + 1e-30
        change = standard @ direction[:-1] + direction[-1]
        # A Newton step along the line. The floor on curvature keeps it from overshooting.
        bend = ((chance * (1 - chance)).clamp(min=0.01) * change.square()).mean(0)
        length = -(gradient * direction).sum(0) / (
            bend + decay * direction[:-1].square().sum(0) + 1e-30
        )
        weights, logits = weights + length * direction, logits + length * change
    return weights[:-1], weights[-1]


def sparse_ridge(
    features: sparse.csr_array, labels: np.ndarray, training: np.ndarray, penalty: float
) -> np.ndarray:
    """Scores `[row, fit]`, each fit from the rows that its column of `training` marks.

    It equals scikit-learn's `Ridge(penalty)`. Conjugate gradients run on all the fits together,
    since one fit at a time spends nearly all its time outside the arithmetic.
    """
    x, mask = features.astype(np.float32), training.astype(np.float32)
    transposed, share = x.T.tocsr(), mask / np.maximum(mask.sum(0), 1)

    def mean(values: np.ndarray) -> np.ndarray:
        return np.einsum("rf,rf->f", values, share)

    y = np.broadcast_to(labels[:, None] - np.float32(0.5), mask.shape)
    residual = transposed @ (mask * (y - mean(y)))
    weights, direction, size = np.zeros_like(residual), residual, np.square(residual).sum(0)
    enough = size * _SPARSE_TOLERANCE**2
    for _ in range(_SPARSE_STEPS):
        if not (going := size > enough).any():
            break
        moved = x @ direction
        change = transposed @ (mask * (moved - mean(moved))) + penalty * direction
        step = going * size / (np.einsum("df,df->f", direction, change) + 1e-30)
        weights, residual, last = weights + step * direction, residual - step * change, size
        size = np.einsum("df,df->f", residual, residual)
        direction = residual + going * size / (last + 1e-30) * direction
    scores = x @ weights
    return scores + mean(y - scores)
