"""Ridge regression on sparse features, for many training sets at once."""

import numpy as np
from scipy import sparse

_STEPS = 1000
_TOLERANCE = 1e-4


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
    enough = size * _TOLERANCE**2
    for _ in range(_STEPS):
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
