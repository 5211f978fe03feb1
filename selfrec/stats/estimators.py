"""A scikit-learn classifier in place of the built-in linear fits."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from sklearn.base import clone, is_classifier

from selfrec.core.errors import UsageError, first_line, warn
from selfrec.core.fingerprints import estimator_fingerprint
from selfrec.core.seeds import derive_seed

Scorer = Callable[[np.ndarray], np.ndarray]
"""From `[row, feature]` to scores, which are above zero for the positive class."""

_AXES_AT_ONCE = 256


@dataclass(frozen=True)
class Estimator:
    """Every fit is of a fresh copy, so the user's own object is never changed."""

    template: Any
    _warned: set[type[Warning]] = field(default_factory=set)

    @classmethod
    def of(cls, given: Any, seed: int) -> Self:
        try:
            template = clone(given)
            classifies = is_classifier(template)
        except (AttributeError, RuntimeError, TypeError):
            classifies = False
        if not classifies:
            raise UsageError(
                "`estimator` takes a scikit-learn classifier, such as LogisticRegression() or a "
                f"pipeline that ends in one, not {given!r:.60}."
            )
        options = template.get_params()
        if any(map(_is_frozen_classifier, (template, *options.values()))):
            raise UsageError("A frozen classifier cannot be refitted on each fold. Unwrap it.")
        # Unseeded, a repeated call would give a new p each time and still count as one attempt.
        unseeded = (n for n, v in options.items() if n.endswith("random_state") and v is None)
        return cls(template.set_params(**dict.fromkeys(unseeded, derive_seed(seed) % 2**32)))

    def __str__(self) -> str:
        return re.sub(r" at 0x\w+", "", " ".join(repr(self.template).split()))

    def identify(self) -> str:
        """For a result's settings: text that differs if any option does."""
        return f"{self!s:.200}, {estimator_fingerprint(self.template)}"

    def fit(self, x: np.ndarray, y: np.ndarray) -> Scorer:
        if y.all() or not y.any():  # A permutation can leave a few folds with one class.
            return lambda rows: np.zeros(len(rows))
        fitted = self._guarded(clone(self.template).fit, x, y.astype(int))

        def score(rows: np.ndarray) -> np.ndarray:
            scores = np.ravel(self._guarded(_scores, fitted, rows))
            if len(scores) != len(rows) or not np.isfinite(scores).all():
                raise UsageError(f"{self} did not give one finite score for each row.")
            return scores

        return score

    def _guarded(self, call: Callable[..., Any], first: Any, second: Any) -> Any:
        """There are thousands of fits, so each kind of warning is passed on once."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                found = call(first, second)
            except ValueError as error:
                raise UsageError(f"{self} failed on a fold: {first_line(error)}") from error
        for each in caught:
            if each.category not in self._warned:
                self._warned.add(each.category)
                warn(f"{self} warns: {first_line(Warning(each.message))}")
        return found


def as_linear(score: Scorer, x: np.ndarray) -> tuple[np.ndarray, float] | None:
    """A scorer's direction and bias, including any scaler, if it is linear on these rows."""
    x = x.astype(float)
    middle, found = x.mean(0), score(x.copy())

    def agrees(first: np.ndarray, second: np.ndarray) -> bool:
        return bool(np.abs(first - second).max() <= 1e-3 * found.std())

    (level,) = score(middle[None].copy())
    if not agrees(score((x + middle) / 2), (found + level) / 2):
        return None
    steps, direction = np.where(x.std(0) > 0, x.std(0), 1), np.empty(len(middle))
    for start in range(0, len(middle), _AXES_AT_ONCE):
        axes = np.arange(start, min(start + _AXES_AT_ONCE, len(middle)))
        moved = middle + np.eye(len(axes), len(middle), start) * steps
        direction[axes] = (score(moved) - level) / steps[axes]
    bias = float(level - middle @ direction)
    return (direction, bias) if agrees(x @ direction + bias, found) else None


def _scores(fitted: Any, rows: np.ndarray) -> np.ndarray:
    if hasattr(fitted, "decision_function"):
        return fitted.decision_function(rows)
    if hasattr(fitted, "predict_log_proba"):
        # Confident probabilities round to ties, and log odds may be infinite. This keeps the order.
        with np.errstate(divide="ignore"):
            return np.arctan(np.diff(fitted.predict_log_proba(rows)))
    if hasattr(fitted, "predict_proba"):
        return fitted.predict_proba(rows)[:, 1] - 0.5
    return fitted.predict(rows) - 0.5


def _is_frozen_classifier(part: Any) -> bool:
    return type(part).__name__ == "FrozenEstimator" and is_classifier(part)
