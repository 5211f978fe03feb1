"""Intervals and tests. The group of games, never the token, is the independent unit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

_SIGN_FLIPS = 9999
_GROUPS_TO_CENTRE = 5
_TAIL = 0.025
_Z = float(stats.norm.isf(_TAIL))


@dataclass(frozen=True)
class Interval:
    """An estimate with its 95% interval, from `n` groups. NaN where there is too little data."""

    estimate: float
    low: float
    high: float
    n: int

    def columns(self, name: str = "estimate") -> dict[str, float]:
        return {name: self.estimate, "low": self.low, "high": self.high, "n": self.n}

    def agreeing(self, null: float, p_above: float, p_below: float | None = None) -> Self:
        """Where an exact test of `null` is at hand, it decides whether `null` lies inside.

        The interval then leaves it out just when a one-sided p is 0.025 or less.
        """
        low, high = self.low, self.high
        low = max(low, np.nextafter(null, np.inf)) if p_above <= _TAIL else min(low, null)
        if p_below is not None:
            high = min(high, np.nextafter(null, -np.inf)) if p_below <= _TAIL else max(high, null)
        return replace(self, low=float(low), high=float(high))


@dataclass(frozen=True)
class Linearised:
    """A statistic with each group's share of its error, so that differences stay paired."""

    value: float
    influence: np.ndarray

    def __sub__(self, other: "Linearised") -> "Linearised":
        return Linearised(self.value - other.value, self.influence - other.influence)

    @property
    def error(self) -> float:
        n = len(self.influence)
        return float(np.sqrt(n / (n - 1) * np.square(self.influence).sum())) if n > 1 else np.nan

    def interval(
        self, bounds: tuple[float, float] = (-np.inf, np.inf), least_error: float = 0.0
    ) -> Interval:
        n = len(self.influence)
        half = stats.t.isf(_TAIL, n - 1) * max(self.error, least_error) if n > 1 else np.nan
        low, high = np.clip([self.value - half, self.value + half], *bounds)
        return Interval(float(self.value), float(low), float(high), n)

    def p_above(self, null: float = 0.0) -> float:
        """One-sided, from the t distribution."""
        if np.isnan(self.value):
            return 1.0
        if not self.error > 0:
            # Every group agrees exactly, which a fair coin does this rarely.
            return 0.5 ** len(self.influence) if self.value > null + 1e-12 else 1.0
        return float(stats.t.sf((self.value - null) / self.error, len(self.influence) - 1))


@dataclass(frozen=True)
class Area(Linearised):
    """An AUC. Near 0 or 1 its error vanishes, though groups that were not drawn may do worse."""

    rarer: int
    """How many groups hold the rarer class."""

    def interval(
        self, bounds: tuple[float, float] = (0.0, 1.0), least_error: float = 0.0
    ) -> Interval:
        """The end that faces chance is a score limit, as Wilson's is for a proportion.

        An AUC of `a`, lying `d` nearer to chance, is given the further variance of a mixture with
        groups at chance, `d * |a - 0.5| / rarer`. That is zero at chance, so `p_above(0.5)` agrees.
        """
        found, lead = super().interval(bounds, least_error), abs(self.value - 0.5)
        t, error = stats.t.isf(_TAIL, found.n - 1), max(self.error, least_error)
        if not lead > t * error:
            return found
        k = t**2 / self.rarer
        d = (k * lead + np.sqrt((k * lead) ** 2 + 4 * (1 + k) * (t * error) ** 2)) / (2 + 2 * k)
        if not error and 0.5**found.n > _TAIL:  # So few coins all agree too often.
            d = lead
        if self.value > 0.5:
            return replace(found, low=float(self.value - d))
        return replace(found, high=float(self.value + d))


def _codes(groups: ArrayLike | None, count: int) -> np.ndarray:
    return np.arange(count) if groups is None else np.unique(groups, return_inverse=True)[1]


def mean(values: ArrayLike, groups: ArrayLike | None = None) -> Linearised:
    data = np.asarray(values, dtype=float)
    if not len(data):
        return Linearised(np.nan, data)
    shares = np.bincount(_codes(groups, len(data)), data - data.mean()) / len(data)
    return Linearised(float(data.mean()), shares)


def proportion(outcomes: ArrayLike, groups: ArrayLike | None = None) -> Interval:
    """Wilson's interval, on a sample size that shrinks as far as groups make outcomes alike."""
    return _wilson(np.asarray(outcomes, dtype=float), groups)


def accuracy(right: ArrayLike, groups: ArrayLike | None = None) -> tuple[Interval, float]:
    """The share that is right, where chance is a half, and the sign-flip p that it is above chance.

    Ties, and answers that cancel within a group, vary less than coins do. The test knows that, so
    the interval takes its sample size from the test's variance, padded with Wilson's z^2 coins.
    """
    data = np.asarray(right, dtype=float)
    if not len(data):
        return proportion(data), 1.0
    codes = _codes(groups, len(data))
    totals, sizes = np.bincount(codes, data - 0.5), np.bincount(codes)
    pad = _Z**2 * sizes.mean() ** 2
    spread = (4 * totals @ totals + pad) / (sizes @ sizes + pad)
    found = _wilson(data, groups, least_size=len(data) ** 2 / (sizes @ sizes) / spread)
    p = sign_flip_p(data - 0.5, groups)
    return found.agreeing(0.5, p, sign_flip_p(0.5 - data, groups)), p


def _wilson(data: np.ndarray, groups: ArrayLike | None, least_size: float = 0.0) -> Interval:
    average = mean(data, groups)
    share, n = average.value, len(average.influence)
    if not n:
        return Interval(np.nan, np.nan, np.nan, 0)
    size = float(n)
    if n < len(data) and average.error > 0:
        size = float(np.clip(share * (1 - share) / average.error**2, n, len(data)))
    size = max(size, least_size)
    half = _Z * np.sqrt(share * (1 - share) / size + _Z**2 / (4 * size**2))
    low, high = (share + _Z**2 / (2 * size) + np.array([-half, half])) / (1 + _Z**2 / size)
    return Interval(share, float(np.clip(low, 0, share)), float(np.clip(high, share, 1)), n)


def sign_flip_test(
    values: ArrayLike,
    groups: ArrayLike | None = None,
    null: float = 0.0,
    bounds: tuple[float, float] = (-np.inf, np.inf),
) -> tuple[Interval, float]:
    """The mean, with the interval that inverts the sign-flip test, and its p of exceeding `null`.

    The ends are quantiles of the means of random subsets of groups (Hartigan, 1969). Five groups
    or fewer can reject nothing, and get the t interval, stretched to hold `null`.
    """
    data = np.asarray(values, dtype=float)
    found = mean(data, groups).interval(bounds)
    if 0.5**found.n <= _TAIL:
        codes = _codes(groups, len(data))
        columns = np.stack([np.bincount(codes, data), np.bincount(codes)], axis=1)
        totals, sizes = np.concatenate([chosen @ columns for chosen in _coins(found.n)]).T
        means = totals[sizes > 0] / sizes[sizes > 0]
        tail = max(_TAIL - np.mean(sizes == 0), 0)  # The empty subset speaks for every mean.
        low, high = np.quantile(means, [tail, 1 - tail])
        found = replace(found, low=float(low), high=float(high))
    p = sign_flip_p(data - null, groups)
    return found.agreeing(null, p, sign_flip_p(null - data, groups)), p


def sign_flip_p(values: ArrayLike, groups: ArrayLike | None = None) -> float:
    """One-sided p that the values are above zero, if under the null each group's sign is a coin."""
    data = np.asarray(values, dtype=float)
    totals = np.bincount(_codes(groups, len(data)), data) if len(data) else data
    totals = totals[np.abs(totals) > 1e-12]
    if not len(totals) or np.isnan(data).any():
        return 1.0
    if np.allclose(np.abs(totals), abs(totals[0])):
        return float(stats.binom.sf((totals > 0).sum() - 1, len(totals), 0.5))
    flipped = [(2 * block - 1) @ totals for block in _coins(len(totals))]
    return permutation_p(totals.sum(), np.concatenate(flipped))


def _coins(count: int) -> Iterator[np.ndarray]:
    """The same tosses `[draw, count]` on every call, a block at a time."""
    rng = np.random.default_rng(0)
    return (rng.integers(2, size=(99, count)) for _ in range(_SIGN_FLIPS // 99))


def permutation_p(observed: float, null: ArrayLike) -> float:
    draws = np.asarray(null)
    # Counted this way round, a missing value is never evidence.
    return float((1 + (~(draws < observed - 1e-9)).sum()) / (1 + len(draws)))


def holm(ps: ArrayLike, family: int) -> np.ndarray:
    """Holm's correction within a family of that size. Its tests that are not given count as 1."""
    given = np.asarray(ps, dtype=float)
    order, corrected = np.argsort(given), np.empty(len(given))
    corrected[order] = np.maximum.accumulate(given[order] * (family - np.arange(len(given))))
    return np.minimum(corrected, 1.0)


def auc(
    scores: ArrayLike,
    labels: ArrayLike,
    groups: ArrayLike | None = None,
    folds: ArrayLike | None = None,
) -> Area:
    """The chance that a positive outscores a negative of the same fold. Ties count half.

    Folds are never compared with each other, because each is scored by a different fit. The
    error is DeLong's, summed within groups.
    """
    values, positive = np.asarray(scores, dtype=float), np.asarray(labels, dtype=bool)
    fold_of = np.zeros(len(values), dtype=int) if folds is None else np.asarray(folds)
    group_of = _codes(groups, len(values))
    # For each row: the rivals that it is ranked rightly against, of how many, and its fold's AUC.
    wins, rivals, centres = np.zeros((3, len(values)))
    for fold in np.unique(fold_of):
        ups, downs = (np.flatnonzero((fold_of == fold) & side) for side in (positive, ~positive))
        wins[ups], rivals[ups] = _count_below(values[ups], values[downs]), len(downs)
        wins[downs], rivals[downs] = len(ups) - _count_below(values[downs], values[ups]), len(ups)
        # A few groups centred on their own AUC would lose most of their error, or all of it.
        is_small = len(np.unique(group_of[fold_of == fold])) < _GROUPS_TO_CENTRE
        pairs = len(ups) * len(downs)
        centres[fold_of == fold] = np.nan if is_small or not pairs else wins[ups].sum() / pairs
    if not (pairs := rivals[positive].sum()):
        return Area(np.nan, np.zeros(len(np.unique(group_of))), 0)
    area = wins[positive].sum() / pairs
    influence = wins - rivals * np.nan_to_num(centres, nan=area)
    rarer = min(len(np.unique(group_of[side & (rivals > 0)])) for side in (positive, ~positive))
    return Area(area, np.bincount(group_of, influence) / pairs, rarer)


def _count_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    ordered = np.sort(others)
    return (
        np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")
    ) / 2


def correct(margins: ArrayLike, tolerance: float = 0.0) -> np.ndarray:
    """1 for a margin toward the truth, 0 for one away from it, and a half for a tie."""
    data = np.asarray(margins, dtype=float)
    return np.where(np.abs(data) <= tolerance, 0.5, data > 0)
