"""What activations add to a baseline: the gain in held-out AUC, its error and its test."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.stats import norm, rankdata

from selfrec import stats
from selfrec.analyses.probe.crossfit import Scores
from selfrec.analyses.probe.sweep import PROBE, Sweep
from selfrec.examples import REFIT, Examples

MARGIN = 0.02
"""The gain in AUC that a test must show is exceeded. A word's activation in a game can encode
the word a little better than any view that the baseline has, and that is still only the word."""
SATURATED = 1 - MARGIN
"""A baseline this high leaves no room to clear the margin."""


@dataclass(frozen=True)
class Areas:
    """Held-out AUCs `[column]`, with each group's share of their errors `[group, column]`."""

    value: np.ndarray
    influence: np.ndarray

    @classmethod
    def of(cls, examples: Examples, scores: np.ndarray, labels: np.ndarray) -> "Areas":
        """Both are `[span, column]`. Differences between the folds' fits count as error."""
        cells, usable = examples.cells, examples.usable
        wins, rivals = np.zeros((2, *scores.shape))
        for cell in np.unique(cells[usable]):
            rows = usable & (cells == cell)
            count, up = rows.sum(), labels[rows]
            ranks, positives = rankdata(scores[rows], axis=0), up.sum(0)
            among_own = rankdata(ranks + count * up, axis=0) - up * (count - positives)
            rivals[rows] = np.where(up, count - positives, positives)
            wins[rows] = np.where(up, ranks - among_own, positives - (ranks - among_own))
        pairs = np.maximum(rivals.sum(0) / 2, 1)
        value = wins.sum(0) / 2 / pairs
        group = np.unique(examples.spans["group_id"].to_numpy()[usable], return_inverse=True)[1]
        totals = sparse.csr_array((np.ones(len(group)), (group, np.arange(len(group)))))
        return cls(value, REFIT * (totals @ (wins - rivals * value)[usable]) / pairs)

    def over(self, rival: "Areas") -> "Areas":
        """The lead. Doing worse than chance is only noise, so it counts as chance on both sides."""
        lead = np.maximum(self.value, 0.5) - np.maximum(rival.value, 0.5)
        return Areas(lead, self.influence - rival.influence * (rival.value > 0.5))

    @property
    def error(self) -> np.ndarray:
        n = len(self.influence)
        return np.sqrt(n / max(n - 1, 1) * np.square(self.influence).sum(0))


@dataclass(frozen=True)
class Lead(stats.Linearised):
    """A lead in AUC, whose interval allows for a rival that was lucky or unlucky in these games."""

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

    The error shrinks toward an AUC of 1, so a lucky AUC also seems too certain. It is steady on
    the scale of two Gaussians' distance.
    """
    if not 0.5 < area.value < 1:
        return 1.0
    distance = norm.ppf(area.value)
    lowest = distance - (area.value - area.interval().low) / norm.pdf(distance)
    return float(norm.pdf(max(lowest, 0)) / norm.pdf(distance))


def lead(examples: Examples, scores: Scores, rival: Scores, probe: Scores) -> Lead:
    """How far `scores`, which may draw on `probe`, lie above `rival` in held-out AUC.

    A fit that gave the probe no weight would equal its rival and seem to have no error. So the
    error is also taken with that weight raised by its own uncertainty, and the larger one counts.
    """
    own, other, probed = (found.held_out[:, 0].numpy() for found in (scores, rival, probe))
    usable = examples.usable
    nudge = REFIT / np.sqrt(usable.sum()) / max(probed[usable].std(), 1e-12)
    columns = np.stack([own, own + nudge * probed, other], axis=1)
    areas = Areas.of(examples, columns, examples.labels[:, None].repeat(3, axis=1))
    leads = areas.over(Areas(areas.value[2:], areas.influence[:, 2:]))
    alone = stats.Linearised(float(areas.value[2]), areas.influence[:, 2])
    return Lead(float(leads.value[0]), leads.influence[:, leads.error[:2].argmax()], alone)


def gain(
    sweep: Sweep, full: str, base: str, examples: Examples | None = None
) -> tuple[stats.Linearised, float]:
    """Over the better of the baseline at the same layer and the baseline at its own best.

    With a retest, the smaller gain and the larger p count.
    A gain needs a probe that works at all, so p is never below the probe's own. `examples` can
    narrow the spans that are judged.
    """
    gains = [
        lead(
            examples or each.examples,
            each.selected(full),
            each.selected(base, by),
            each.selected(PROBE, full),
        )
        for each in filter(None, (sweep, sweep.retest))
        for by in (full, base)
    ]
    p = max(sweep.decodable_p(), *(found.p_above(MARGIN) for found in gains))
    return min(gains, key=lambda found: found.value), p


def tested_gain(
    sweep: Sweep, full: str, base: str, examples: Examples | None = None
) -> tuple[stats.Interval, float]:
    """`gain`, with an interval that holds the margin just when its p does not rule it out."""
    found, p = gain(sweep, full, base, examples)
    return found.interval((-1, 1)).agreeing(MARGIN, p), p
