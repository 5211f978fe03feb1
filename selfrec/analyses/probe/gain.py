"""What activations add to a baseline: the gain in held-out AUC, its error and its test."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import norm

from selfrec import stats
from selfrec.analyses.probe.spec import BOTH, MARGIN, PROBE, SURFACE
from selfrec.analyses.probe.sweep import Sweep
from selfrec.core.findings import ALPHA
from selfrec.stats.crossfit import REFIT, Dataset, Scores
from selfrec.stats.roc import pair_counts

SATURATED = 1 - MARGIN
"""A baseline this high leaves no room to clear the margin."""


@dataclass(frozen=True)
class Aucs:
    """Held-out AUCs `[column]`, with each group's influence on them `[group, column]`."""

    value: np.ndarray
    influence: np.ndarray

    @classmethod
    def of(cls, data: Dataset, scores: np.ndarray, labels: np.ndarray) -> "Aucs":
        """Both are `[span, column]`. Unlike in `stats.auc`, differences between folds are error."""
        usable = data.usable
        wins, pairs = pair_counts(scores[usable].T, labels[usable].T, data.strata[usable])
        total = np.maximum(pairs.sum(1) / 2, 1)
        value = wins.sum(1) / 2 / total
        groups = np.unique(data.groups[usable], return_inverse=True)[1]
        influence = [np.bincount(groups, each) for each in wins - pairs * value[:, None]]
        return cls(value, REFIT * np.column_stack(influence) / total)

    def over(self, rival: "Aucs") -> "Aucs":
        """The difference. An AUC below chance is only noise, so it counts as chance."""
        lead = np.maximum(self.value, 0.5) - np.maximum(rival.value, 0.5)
        return Aucs(lead, self.influence - rival.influence * (rival.value > 0.5))

    @property
    def error(self) -> np.ndarray:
        n = len(self.influence)
        return np.sqrt(n / max(n - 1, 1) * np.square(self.influence).sum(0))


@dataclass(frozen=True)
class Lead(stats.Linearised):
    """A difference in AUC, whose interval allows for a rival that was lucky or unlucky here."""

    rival: stats.Linearised

    def interval(
        self, bounds: tuple[float, float] = (-np.inf, np.inf), least_error: float = 0.0
    ) -> stats.Interval:
        # A rival below chance counts as chance, with no error. On other games it may be above.
        unlucky = replace(self, influence=self.influence - self.rival.influence).error
        below = max(least_error, unlucky if self.rival.value <= 0.5 else 0)
        above = max(least_error, self.error * _growth_of_error(self.rival))
        return replace(super().interval(bounds, below), high=super().interval(bounds, above).high)


def _growth_of_error(area: stats.Linearised) -> float:
    """How much larger an AUC's error would be at the low end of its interval.

    The error shrinks toward an AUC of 1, so a lucky AUC also seems too certain. It is constant on
    the probit scale.
    """
    if not 0.5 < area.value < 1:
        return 1.0
    distance = norm.ppf(area.value)
    lowest = distance - (area.value - area.interval().low) / norm.pdf(distance)
    return float(norm.pdf(max(lowest, 0)) / norm.pdf(distance))


def lead(data: Dataset, scores: Scores, rival: Scores, probe: Scores) -> Lead:
    """How far `scores`, which may draw on `probe`, lie above `rival` in held-out AUC.

    A fit that gave the probe no weight would equal its rival and seem to have no error. So the
    error is also taken with that weight raised by its own uncertainty, and the larger one counts.
    """
    own, other, probed = (found.held_out[:, 0].numpy() for found in (scores, rival, probe))
    usable = data.usable
    nudge = REFIT / np.sqrt(usable.sum()) / max(probed[usable].std(), 1e-12)
    columns = np.stack([own, own + nudge * probed, other], axis=1)
    areas = Aucs.of(data, columns, data.labels[:, None].repeat(3, axis=1))
    leads = areas.over(Aucs(areas.value[2:], areas.influence[:, 2:]))
    alone = stats.Linearised(float(areas.value[2]), areas.influence[:, 2])
    return Lead(float(leads.value[0]), leads.influence[:, leads.error[:2].argmax()], alone)


def gain(
    sweep: Sweep, full: str = BOTH, base: str = SURFACE, data: Dataset | None = None
) -> stats.Tested:
    """Over the better of the baseline at the same place and the baseline at its own best place.

    With a retest, the smaller gain and the larger p count. A gain needs a probe that beats
    chance, so p is never below the probe's own. `data` can narrow the spans that are judged.
    """
    leads = leads_of(sweep, full, base, data)
    p = max(sweep.probe_test.p, *(found.p_above(MARGIN) for found in leads))
    smallest = min(leads, key=lambda found: found.value)
    return stats.Tested(smallest, smallest.interval((-1, 1)).agreeing(MARGIN, p), p)


def leads_of(
    sweep: Sweep, full: str, base: str, data: Dataset | None = None, index: int | None = None
) -> list[Lead]:
    """Over each baseline that a gain must beat. `index` fixes the place of the `full` model."""

    def scores(each: Sweep, model: str, by: str) -> Scores:
        is_chosen = index is None or by == base
        return each.selected(model, by) if is_chosen else each.scores(model)[index or 0]

    return [
        lead(
            data or each.examples,
            scores(each, full, full),
            scores(each, base, by),
            scores(each, PROBE, full),
        )
        for each in filter(None, (sweep, sweep.retest))
        for by in (full, base)
    ]


def retested_if_needed(sweeps: Sequence[Sweep], level: float = ALPHA) -> list[Sweep]:
    """The shuffled reading costs model passes, so it is made only if a gain would be a `yes`.

    Sweeps whose gains are compared with each other all get it, or none does.
    """
    is_needed = any(
        gain(sweep).p <= level and sweep.interval(SURFACE).estimate < SATURATED for sweep in sweeps
    )
    return [sweep.with_retest() if is_needed else sweep for sweep in sweeps]
