"""Nested cross-validation: every choice is made without the fold that it is judged on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, permutations
from typing import TypeVar

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import nnls
from sklearn.utils.parallel import Parallel, delayed
from torch import Tensor

from selfrec.core.progress import progress
from selfrec.stats.estimators import Estimator
from selfrec.stats.linear import PENALTIES, Block, by_pattern, centred, expand, fit, sparse_ridge
from selfrec.stats.roc import Auc, auc, wins_of

FOLDS = 5
REFIT = np.sqrt(2)
"""A factor on cross-validated errors. Each group is both tested on and trained on. DeLong's error
counts only the first, and when the signal is weak the second adds as much variance again."""
_SPARSE_PENALTIES = (1.0, 10.0)
_STACK_PENALTY = 0.01

T = TypeVar("T")
Learner = str | Estimator
"""`ridge`, `mass-mean`, `logistic` or the user's classifier."""
Split = tuple[int, int]
"""The folds that a fit leaves out: one fold twice for an outer fit, or two for an inner fit."""
OUTER = [(fold, fold) for fold in range(FOLDS)]
INNER = list(combinations(range(FOLDS), 2))


def nested_fits(
    fit_without: Callable[[Split], T], splits: Sequence[Split] = (*OUTER, *INNER)
) -> Iterator[tuple[int, int, T]]:
    """Each outer fold and fold to score, with the fit that saw neither.

    An inner fit is made once and yielded twice, as each of its folds is an inner fold of the other.
    """
    for split in splits:
        fitted = fit_without(split)
        for outer, scored in dict.fromkeys([split, (split[1], split[0])]):
            yield outer, scored, fitted


def by_outer_fold(values: Mapping[Split, Tensor]) -> Tensor:
    """`[outer fold, inner fold, ...]`, from a value for each two different folds."""
    return torch.stack([values[split] for split in sorted(values)]).unflatten(0, (FOLDS, -1))


@dataclass(frozen=True)
class Dataset:
    """Labelled rows in folds. Rows that are not `usable` are scored, but not fitted or tested."""

    labels: np.ndarray
    usable: np.ndarray
    folds: np.ndarray
    groups: np.ndarray
    positions: np.ndarray | int = 0
    """Only rows at the same position are compared."""

    @cached_property
    def strata(self) -> np.ndarray:
        """An AUC compares rows within a stratum: the same fold's fit, and the same position."""
        return self.folds * (np.max(self.positions) + 1) + self.positions

    def training(self, left_out: Sequence[int]) -> np.ndarray:
        return self.usable & ~np.isin(self.folds, left_out)

    def auc(self, scores: np.ndarray | Tensor) -> Auc:
        """The AUC of a held-out score for each row."""
        columns = np.asarray(scores), self.labels, self.groups, self.strata
        area = auc(*(column[self.usable] for column in columns))
        return area.with_error_times(REFIT) if self.folds.any() else area

    def auc_by_fold(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """From `[row, column]` twice, each fold's term of each column's AUC: `[fold, column]`."""
        wins, pairs = np.zeros((FOLDS, labels.shape[1])), np.zeros(labels.shape[1])
        for stratum in np.unique(self.strata[self.usable]):
            rows = self.usable & (self.strata == stratum)
            positives = labels[rows].sum(0)
            wins[self.folds[rows][0]] += wins_of(scores[rows].T, labels[rows].T).sum(1) / 2
            pairs += positives * (rows.sum() - positives)
        return wins / np.maximum(pairs, 1)


@dataclass(frozen=True)
class Scores:
    """Held-out scores. Label column 0 is the true labels, and any others are permutations."""

    held_out: Tensor
    """`[row, column]`, each from the fit that never saw its fold."""
    nested: Tensor
    """`[fold, row]` for the true labels. Entry k saw neither fold k nor the row's own fold, so a
    second model can be trained on it outside fold k and tested inside."""
    quality: Tensor
    """`[fold, column]`: the correlation with the labels outside that fold, for model selection."""
    choice: Tensor | None = None
    """`[fold]`: the index of the penalty that was chosen for the true labels."""
    weights: Tensor | None = None
    """`[fold, feature + 1]`: the weights of those fits, then the bias."""

    @classmethod
    def of(cls, data: Dataset, nested: Tensor, quality: Tensor) -> "Scores":
        return cls(nested.gather(0, torch.tensor(data.folds)[None]).T, nested, quality)


def cross_fit(
    data: Dataset,
    features: Tensor,
    learner: Learner = "ridge",
    labels: np.ndarray | None = None,
    needs_quality: bool = True,
) -> Scores:
    """Fit every column of `labels`, each with the penalty that its inner folds choose.

    Without `needs_quality`, an estimator skips the inner fits of the permuted columns.
    """
    labels = data.labels[:, None] if labels is None else labels
    if isinstance(learner, Estimator):
        return _cross_fit_estimator(data, features.cpu().numpy(), learner, labels, needs_quality)
    y = torch.tensor(labels).to(features)
    x, middle = centred(features)
    usable = torch.tensor(data.usable)
    rows = [torch.tensor(np.flatnonzero(data.folds == fold)) for fold in range(FOLDS)]
    parts = [x[fold] for fold in rows]
    del x
    blocks = [
        Block(part if usable[fold].all() else part[usable[fold]], y[fold[usable[fold]]])
        for part, fold in zip(parts, rows, strict=True)
    ]
    fitted, patterns = by_pattern(blocks, learner)

    def without(split: Split, penalties: Sequence[float] = PENALTIES) -> tuple[Tensor, Tensor]:
        return fit([block for k, block in enumerate(fitted) if k not in split], learner, penalties)

    candidates, correlations = torch.empty(len(PENALTIES), FOLDS, len(y)), {}
    for outer, inner, (weights, biases) in nested_fits(without, INNER):
        true_weights, true_biases = (
            expand(v, patterns, slice(1))[..., 0] for v in (weights, biases)
        )
        candidates[:, outer, rows[inner]] = (true_weights @ parts[inner].T + true_biases).cpu()
        correlations[outer, inner] = blocks[inner].correlation(weights, patterns).cpu()
    nested, quality, choice = _choose(candidates, correlations)

    # The outer fits come last, so that they need only the penalties that were chosen.
    held_out, chosen = torch.empty(y.shape), []
    for fold in range(FOLDS):
        wanted, picks = choice[fold].to(y.device).unique(return_inverse=True)
        fits, index = without((fold, fold), [PENALTIES[i] for i in wanted]), picks[None, None]
        weights, biases = (expand(v, patterns).take_along_dim(index, 0)[0] for v in fits)
        held_out[rows[fold]] = (parts[fold] @ weights + biases).cpu()
        nested[fold, rows[fold]] = held_out[rows[fold], 0]
        chosen.append(torch.cat([weights[:, 0], biases[:, 0] - middle @ weights[:, 0]]).cpu())
    return Scores(held_out, nested, quality, choice[:, 0], torch.stack(chosen))


def _cross_fit_estimator(
    data: Dataset, x: np.ndarray, estimator: Estimator, labels: np.ndarray, needs_quality: bool
) -> Scores:
    # Each job gets a bare `Dataset`, since it may be pickled for another process.
    columns = (Dataset(y, data.usable, data.folds, data.groups) for y in labels.T)
    jobs = (
        delayed(_fit_column)(
            column, x, estimator, [*OUTER, *INNER] if needs_quality or not i else OUTER
        )
        for i, column in enumerate(columns)
    )
    done = list(progress("Fitting", Parallel(return_as="generator")(jobs), total=labels.shape[1]))
    held_out = torch.cat([scores.held_out for scores in done], dim=1)
    return Scores(held_out, done[0].nested, torch.cat([scores.quality for scores in done], dim=1))


def _fit_column(
    data: Dataset, x: np.ndarray, estimator: Estimator, splits: Sequence[Split]
) -> Scores:
    def without(split: Split) -> Callable[[np.ndarray], np.ndarray]:
        training = data.training(split)
        return estimator.fit(x[training], data.labels[training])

    candidates = torch.zeros(1, FOLDS, len(x))
    for outer, scored, score in nested_fits(without, splits):
        rows = data.folds == scored
        candidates[0, outer, rows] = torch.tensor(score(x[rows]), dtype=torch.float32)
    return _best_candidate(data, candidates)


def cross_fit_sparse(data: Dataset, features: sparse.csr_array) -> Scores:
    """Ridge regression on counts, such as n-grams."""
    splits = [*INNER, *OUTER]
    training = np.stack([data.training(split) for split in splits], axis=1)
    fits = np.stack([sparse_ridge(features, data.labels, training, p) for p in _SPARSE_PENALTIES])
    candidates = np.empty((len(fits), FOLDS, len(training)), dtype=np.float32)
    for outer, scored, column in nested_fits(splits.index):
        rows = data.folds == scored
        candidates[:, outer, rows] = fits[:, rows, column]
    return _best_candidate(data, torch.from_numpy(candidates))


def _best_candidate(data: Dataset, candidates: Tensor) -> Scores:
    """From nested scores `[candidate, fold, row]`, those that each fold's inner folds choose."""
    labels, correlations = torch.tensor(data.labels[:, None], dtype=torch.float32), {}
    for outer, inner in permutations(range(FOLDS), 2):
        rows = torch.from_numpy(data.usable & (data.folds == inner))
        correlations[outer, inner] = _correlation(candidates[:, outer].T[rows], labels[rows])[
            :, None
        ]
    nested, quality, _ = _choose(candidates, correlations)
    return Scores.of(data, nested, quality)


def _choose(candidates: Tensor, correlations: Mapping[Split, Tensor]) -> tuple[Tensor, ...]:
    """The nested scores with the best mean inner correlation, that mean, and their index."""
    quality, choice = by_outer_fold(correlations).mean(1).max(dim=1)
    return candidates[choice[:, 0], torch.arange(FOLDS)], quality, choice


def stack(data: Dataset, columns: Sequence[Tensor]) -> Scores:
    """Combine nested scores `[fold, row]`, each of which is higher for the positive class.

    Each was tuned alone, so a wide block of features cannot swamp a narrow one. Weights are
    non-negative: a useless part is dropped, where a free fit could profit from inverting its noise.
    """
    table = torch.stack(list(columns), dim=-1).numpy()
    # Only differences within a stratum count, as for the AUC.
    members = (np.unique(data.strata[data.usable])[:, None] == data.strata) & data.usable
    nested, quality = [], []
    for fold in range(FOLDS):
        rows = np.column_stack([table[fold], data.labels.astype(float)])
        means = members.T @ (members @ rows / members.sum(1, keepdims=True))
        moved = (rows - means)[data.usable & (data.folds != fold)]
        weights, correlation = _non_negative_fit(moved.T @ moved / len(moved))
        nested.append(table[fold] @ weights.astype(np.float32))
        quality.append([correlation])
    return Scores.of(data, torch.from_numpy(np.stack(nested)), torch.tensor(quality))


def _non_negative_fit(covariance: np.ndarray) -> tuple[np.ndarray, float]:
    """Weights that predict the last variable from the others, and the correlation they reach."""
    variance = covariance.diagonal()
    scale = np.where(variance > 1e-12, np.maximum(variance, 1e-12) ** -0.5, 0)
    correlation = covariance * scale * scale[:, None]
    among, toward = correlation[:-1, :-1], correlation[:-1, -1]
    lower = np.linalg.cholesky(among + _STACK_PENALTY * np.eye(len(among)))
    weights, _ = nnls(lower.T, np.linalg.solve(lower, toward))
    return weights * scale[:-1], float(np.sqrt(max(weights @ toward, 0)))


def fit_all(data: Dataset, features: Tensor, kind: str, scores: Scores) -> tuple[Tensor, float]:
    """The direction and bias from every usable row, with the penalty that most folds chose."""
    x, middle = centred(features[torch.tensor(data.usable)])
    y = torch.tensor(data.labels[data.usable, None]).to(x)
    penalty = PENALTIES[int(torch.as_tensor(scores.choice).mode().values)]
    weights, biases = fit([Block(x, y)], kind, [penalty])
    return weights[0, :, 0].cpu(), float(biases.squeeze() - middle @ weights[0, :, 0])


def _correlation(scores: Tensor, labels: Tensor) -> Tensor:
    """Of each column of scores with the labels. Zero where either is constant."""
    scores, labels = scores - scores.mean(-2, keepdim=True), labels - labels.mean(0)
    spread = (scores.square().sum(-2) * labels.square().sum(0)).sqrt()
    return ((scores * labels).sum(-2) / spread.clamp(min=1e-12)).nan_to_num()
