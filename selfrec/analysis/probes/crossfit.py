"""Nested cross-validation: every choice is made without the fold that it is judged on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import torch
from scipy import sparse
from sklearn.linear_model import Ridge
from torch import Tensor

from selfrec.analysis.probes.examples import Examples
from selfrec.analysis.probes.linear import PENALTIES, Block, Kind, centred, fit
from selfrec.analysis.probes.splits import FOLDS

_SPARSE_PENALTIES = (1.0, 10.0)
_STACK_PENALTY = 0.01

Scorer = Callable[[Sequence[int]], list[Tensor]]
"""Trains without these folds, and scores each of them: `[penalty, row, label column]`."""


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
    examples: Examples, features: Tensor, kind: Kind = "ridge", labels: np.ndarray | None = None
) -> Scores:
    y = torch.tensor(examples.labels[:, None] if labels is None else labels).to(features)
    x, middle = centred(features)
    usable = torch.tensor(examples.usable)
    rows = [torch.tensor(examples.folds == fold) for fold in range(FOLDS)]
    parts = [x[fold] for fold in rows]
    del x
    blocks = [
        Block(part if usable[fold].all() else part[usable[fold]], y[fold & usable])
        for part, fold in zip(parts, rows, strict=True)
    ]
    outer = []

    def score(left_out: Sequence[int]) -> list[Tensor]:
        weights, biases = fit([b for k, b in enumerate(blocks) if k not in left_out], kind)
        if len(left_out) == 1:
            truth = weights[..., 0]
            outer.append(torch.cat([truth, biases[..., 0] - (truth @ middle)[:, None]], dim=1))
        return [parts[fold] @ weights + biases for fold in left_out]

    scores = _nest(examples, y, score)
    chosen = torch.stack(outer).cpu()[range(FOLDS), scores.choice]
    return replace(scores, weights=chosen)


def cross_fit_sparse(examples: Examples, features: sparse.csr_array) -> Scores:
    """Ridge regression on counts, such as n-grams."""

    def score(left_out: Sequence[int]) -> list[Tensor]:
        training = examples.usable & ~np.isin(examples.folds, left_out)
        # One copy of the labels for each penalty, so that a single call fits them all.
        labels = np.repeat(examples.labels[training, None] - 0.5, len(_SPARSE_PENALTIES), axis=1)
        model = Ridge(np.array(_SPARSE_PENALTIES), solver="sparse_cg").fit(
            features[training], labels
        )
        scores = torch.tensor(model.predict(features).T, dtype=torch.float32)[..., None]
        return [scores[:, examples.folds == fold] for fold in left_out]

    return _nest(examples, torch.tensor(examples.labels[:, None], dtype=torch.float32), score)


def stack(examples: Examples, columns: Sequence[Tensor]) -> Scores:
    """Combine nested scores `[fold, span]` and plain features `[span]` by a small ridge fit.

    Each part is tuned alone first, so a wide block of features cannot drown a narrow one.
    """
    labels = torch.tensor(examples.labels[:, None], dtype=torch.float32)
    table = torch.stack([column.expand(FOLDS, -1) for column in columns], dim=-1)
    nested, quality = [], []
    for fold in range(FOLDS):
        training = torch.tensor(examples.usable & (examples.folds != fold))
        x, _ = centred(table[fold])
        weights, biases = fit([Block(x[training], labels[training])], "ridge", [_STACK_PENALTY])
        scores = x @ weights[0] + biases[0]
        nested.append(scores[:, 0])
        quality.append(_correlation(scores[training], labels[training]))
    return _from_nested(examples, nested, quality)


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


def _nest(examples: Examples, labels: Tensor, score: Scorer) -> Scores:
    rows = [torch.tensor(examples.folds == fold) for fold in range(FOLDS)]
    usable = torch.tensor(examples.usable)
    inner: dict[tuple[int, int], Tensor] = {}
    qualities: list[list[Tensor]] = [[] for _ in range(FOLDS)]
    # Leaving out two folds serves twice: each of them is an inner fold of the other.
    for pair in combinations(range(FOLDS), 2):
        for fold, outer, scores in zip(pair, pair[::-1], score(pair), strict=True):
            judged = usable[rows[fold]]
            qualities[outer].append(_correlation(scores[:, judged], labels[rows[fold]][judged]))
            inner[outer, fold] = scores[..., 0].to("cpu", copy=True)
    quality, choice = torch.stack([torch.stack(q).mean(0) for q in qualities]).max(dim=1)

    held_out, nested = torch.empty(labels.shape), torch.empty(FOLDS, len(labels))
    for outer in range(FOLDS):
        (scores,) = score([outer])
        picks = choice[outer].expand(1, scores.shape[1], -1)
        held_out[rows[outer]] = scores.gather(0, picks)[0].cpu()
        inner[outer, outer] = scores[..., 0].cpu()
        for fold in range(FOLDS):
            nested[outer, rows[fold]] = inner[outer, fold][int(choice[outer, 0])]
    return Scores(held_out, nested, quality.cpu(), choice[:, 0].cpu())


def _correlation(scores: Tensor, labels: Tensor) -> Tensor:
    """Down the rows. Zero where either is constant."""
    scores, labels = scores - scores.mean(-2, keepdim=True), labels - labels.mean(0)
    spread = (scores.square().sum(-2) * labels.square().sum(0)).sqrt()
    return ((scores * labels).sum(-2) / spread.clamp(min=1e-12)).nan_to_num()
