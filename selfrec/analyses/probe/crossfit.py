"""Nested cross-validation: every choice is made without the fold that it is judged on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import nnls
from sklearn.utils.parallel import Parallel, delayed
from torch import Tensor

from selfrec.analyses.probe.estimators import Estimator, Learner
from selfrec.analyses.probe.linear import PENALTIES, Block, Kind, by_pattern, centred, fit
from selfrec.analyses.probe.sparse_fit import sparse_ridge
from selfrec.core.progress import progress
from selfrec.examples import Examples
from selfrec.examples.splits import FOLDS

_SPARSE_PENALTIES = (1.0, 10.0)
_STACK_PENALTY = 0.01

_PAIRS = list(combinations(range(FOLDS), 2))

Trials = dict[tuple[int, int], tuple[Tensor, Tensor]]
"""For an outer fold and an inner one, from the fit that saw neither: the inner fold's scores for
the truth, `[penalty, row]`, and each column's correlation with its labels, `[penalty, column]`."""


@dataclass(frozen=True)
class Scores:
    """Held-out scores. Label column 0 is the truth, and any others are permutations."""

    held_out: Tensor
    """`[span, column]`, each from the fit that never saw its fold."""
    nested: Tensor
    """`[fold, span]` for the truth. Row k never saw fold k, nor any span's own fold, so a second
    model can be trained on it outside fold k and tested inside."""
    quality: Tensor
    """`[fold, column]`: the correlation with the labels outside that fold, to choose by."""
    choice: Tensor | None = None
    """`[fold]`: the penalty chosen for the truth."""
    weights: Tensor | None = None
    """`[fold, feature + 1]`: the weights of those fits, then the bias."""


def cross_fit(
    examples: Examples,
    features: Tensor,
    kind: Learner = "ridge",
    labels: np.ndarray | None = None,
    has_rivals: bool = True,
) -> Scores:
    """`has_rivals` is whether the permutations' `quality` is needed, to choose among places."""
    labels = examples.labels[:, None] if labels is None else labels
    if isinstance(kind, Estimator):
        return _cross_fit_estimator(examples, features.cpu().numpy(), kind, labels, has_rivals)
    y = torch.tensor(labels).to(features)
    x, middle = centred(features)
    usable = torch.tensor(examples.usable)
    rows = [torch.tensor(examples.folds == fold) for fold in range(FOLDS)]
    parts = [x[fold] for fold in rows]
    del x
    blocks = [
        Block(part if usable[fold].all() else part[usable[fold]], y[fold & usable])
        for part, fold in zip(parts, rows, strict=True)
    ]
    fitted, expand = by_pattern(blocks, kind)

    def without(*left_out: int, penalties: Sequence[float] = PENALTIES) -> tuple[Tensor, Tensor]:
        return fit([block for k, block in enumerate(fitted) if k not in left_out], kind, penalties)

    trials: Trials = {}
    # Leaving out two folds serves twice: each of them is an inner fold of the other.
    for pair in _PAIRS:
        weights, biases = without(*pair)
        true_weights, true_biases = (expand(found, slice(1)) for found in (weights, biases))
        for outer, inner in (pair, pair[::-1]):
            truth = true_weights[..., 0] @ parts[inner].T + true_biases[..., 0]
            trials[outer, inner] = truth.cpu(), blocks[inner].correlation(weights, expand).cpu()
    quality, choice = _choose(trials)

    held_out, chosen = torch.empty(y.shape), []
    for fold in range(FOLDS):
        wanted, picks = choice[fold].to(y.device).unique(return_inverse=True)
        fits = map(expand, without(fold, penalties=[PENALTIES[index] for index in wanted]))
        weights, biases = (found.take_along_dim(picks[None, None], 0)[0] for found in fits)
        held_out[rows[fold]] = (parts[fold] @ weights + biases).cpu()
        chosen.append(torch.cat([weights[:, 0], biases[:, 0] - middle @ weights[:, 0]]).cpu())
    nested = _nested(examples, trials, choice, held_out)
    return Scores(held_out, nested, quality, choice[:, 0], torch.stack(chosen))


def _cross_fit_estimator(
    examples: Examples, x: np.ndarray, estimator: Estimator, labels: np.ndarray, has_rivals: bool
) -> Scores:
    one = partial(delayed(_one_column), estimator, x, examples.folds, examples.usable)
    jobs = (one(y, has_rivals or not column) for column, y in enumerate(labels.T))
    done = Parallel(return_as="generator")(jobs)
    nested, quality = zip(*progress("Fitting", done, total=labels.shape[1]), strict=True)
    own_fold = torch.tensor(examples.folds)[None]
    held_out = torch.cat([scores.gather(0, own_fold) for scores in nested]).T
    return Scores(held_out, nested[0], torch.stack(quality, dim=1))


def _one_column(
    estimator: Estimator,
    x: np.ndarray,
    folds: np.ndarray,
    usable: np.ndarray,
    y: np.ndarray,
    with_inner_folds: bool,
) -> tuple[Tensor, Tensor]:
    """One label column's `nested` scores and `quality`."""
    nested, quality = torch.zeros(FOLDS, len(y)), torch.zeros(FOLDS)
    alone = [(fold, fold) for fold in range(FOLDS)]
    for pair in (*alone, *_PAIRS) if with_inner_folds else alone:
        training = usable & ~np.isin(folds, pair)
        score = estimator.fit(x[training], y[training])
        for outer, inner in {pair, pair[::-1]}:
            rows = folds == inner
            nested[outer, rows] = torch.tensor(score(x[rows]), dtype=torch.float32)
            if outer != inner:
                truth = torch.tensor(y[rows & usable, None], dtype=torch.float32)
                agreement = _correlation(nested[outer, rows & usable, None], truth)
                quality[outer] += agreement[0] / (FOLDS - 1)
    return nested, quality


def cross_fit_sparse(examples: Examples, features: sparse.csr_array) -> Scores:
    """Ridge regression on counts, such as n-grams."""
    labels = torch.tensor(examples.labels[:, None], dtype=torch.float32)

    left_out = [*_PAIRS, *((fold,) for fold in range(FOLDS))]
    training = np.stack([examples.usable & ~np.isin(examples.folds, k) for k in left_out], axis=1)
    fits = [sparse_ridge(features, examples.labels, training, p) for p in _SPARSE_PENALTIES]
    without = dict(zip(left_out, torch.tensor(np.stack(fits)).permute(2, 1, 0), strict=True))

    trials: Trials = {}
    for pair in _PAIRS:
        scores = without[pair]
        for outer, inner in (pair, pair[::-1]):
            rows = examples.folds == inner
            judged = rows & examples.usable
            agreement = _correlation(scores[judged], labels[judged])
            trials[outer, inner] = scores[rows].T, agreement[:, None]
    quality, choice = _choose(trials)

    held_out = torch.empty(labels.shape)
    for fold in range(FOLDS):
        rows = examples.folds == fold
        held_out[rows] = without[fold,][rows, choice[fold, 0], None]
    return Scores(held_out, _nested(examples, trials, choice, held_out), quality)


def stack(examples: Examples, columns: Sequence[Tensor]) -> Scores:
    """Combine nested scores `[fold, span]`, each of which leans toward the positive class.

    Each was tuned alone, so a wide block of features cannot drown a narrow one. No weight may be
    negative: a part that fails is dropped, where a free fit would turn its noise upside down.
    """
    table = torch.stack(list(columns), dim=-1).numpy()
    # Only differences within a cell count, as for the AUC.
    cells = examples.cells
    members = (np.unique(cells[examples.usable])[:, None] == cells) & examples.usable
    nested, quality = [], []
    for fold in range(FOLDS):
        training = examples.usable & (examples.folds != fold)
        rows = np.column_stack([table[fold], examples.labels.astype(float)])
        moved = (rows - members.T @ (members @ rows / members.sum(1, keepdims=True)))[training]
        weights, correlation = _non_negative_fit(moved.T @ moved / len(moved))
        nested.append(torch.from_numpy(table[fold] @ weights.astype(np.float32)))
        quality.append(torch.tensor([correlation]))
    return _from_nested(examples, nested, quality)


def _non_negative_fit(covariance: np.ndarray) -> tuple[np.ndarray, float]:
    """Weights that predict the last variable from the others, and the correlation they reach."""
    variance = covariance.diagonal()
    scale = np.where(variance > 1e-12, np.maximum(variance, 1e-12) ** -0.5, 0)
    correlation = covariance * scale * scale[:, None]
    among, toward = correlation[:-1, :-1], correlation[:-1, -1]
    lower = np.linalg.cholesky(among + _STACK_PENALTY * np.eye(len(among)))
    weights, _ = nnls(lower.T, np.linalg.solve(lower, toward))
    return weights * scale[:-1], float(np.sqrt(max(weights @ toward, 0)))


def best_for_each_fold(candidates: Sequence[Scores]) -> Tensor:
    """`[fold, label column]`: the index of the candidate that is best outside that fold."""
    return torch.stack([scores.quality for scores in candidates]).argmax(0)


def best_overall(candidates: Sequence[Scores]) -> int:
    return int(np.argmax([scores.quality[:, 0].mean() for scores in candidates]))


def pick(examples: Examples, candidates: Sequence[Scores], choice: Tensor) -> Scores:
    """The truth's scores, each fold's from the candidate chosen for it."""
    chosen = list(enumerate(candidates[i] for i in choice[:, 0]))
    nested = [scores.nested[fold] for fold, scores in chosen]
    return _from_nested(examples, nested, [scores.quality[fold, :1] for fold, scores in chosen])


def fit_all(
    examples: Examples, features: Tensor, kind: Kind, scores: Scores
) -> tuple[Tensor, float]:
    """One probe from every usable span, with the penalty that most folds chose."""
    x, middle = centred(features[torch.tensor(examples.usable)])
    y = torch.tensor(examples.labels[examples.usable, None]).to(x)
    penalty = PENALTIES[int(torch.as_tensor(scores.choice).mode().values)]
    weights, biases = fit([Block(x, y)], kind, [penalty])
    return weights[0, :, 0].cpu(), float(biases.squeeze() - middle @ weights[0, :, 0])


def _from_nested(examples: Examples, rows: list[Tensor], quality: list[Tensor]) -> Scores:
    nested = torch.stack(rows)
    held_out = nested.gather(0, torch.tensor(examples.folds)[None]).T
    return Scores(held_out, nested, torch.stack(quality))


def _choose(trials: Trials) -> tuple[Tensor, Tensor]:
    """`[fold, column]` twice: the best mean correlation on the inner folds, and its penalty."""
    by_outer = torch.stack([trials[key][1] for key in sorted(trials)]).unflatten(0, (FOLDS, -1))
    quality, choice = by_outer.mean(1).max(dim=1)
    return quality, choice


def _nested(examples: Examples, trials: Trials, choice: Tensor, held_out: Tensor) -> Tensor:
    nested = held_out[:, 0].repeat(FOLDS, 1)
    for (outer, inner), (scores, _) in trials.items():
        nested[outer, torch.tensor(examples.folds == inner)] = scores[choice[outer, 0]]
    return nested


def _correlation(scores: Tensor, labels: Tensor) -> Tensor:
    """Down the rows. Zero where either is constant."""
    scores, labels = scores - scores.mean(-2, keepdim=True), labels - labels.mean(0)
    spread = (scores.square().sum(-2) * labels.square().sum(0)).sqrt()
    return ((scores * labels).sum(-2) / spread.clamp(min=1e-12)).nan_to_num()
