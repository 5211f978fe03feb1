"""The weakest planted effect that a test finds 80% of the time, and the games that one needs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri
from scipy.stats import t

from selfrec.analyses.probe.crossfit import Scores
from selfrec.analyses.probe.gain import MARGIN, Areas
from selfrec.analyses.probe.planting import Planted, Plantings
from selfrec.analyses.probe.sweep import Sweep, fold_wins
from selfrec.core.analysis import MIN_GROUPS
from selfrec.core.findings import POWER

_STRENGTHS = 0.01, 6.0
_HALVINGS = 6
_EFFECTS = {"decodable": (0.55, 0.6, 0.7, 0.8), "beyond_surface": (0.03, 0.05, 0.1, 0.2)}
_MORE_GAMES = np.geomspace(1 / 64, 1024, 161)


def auc_of(strength: float) -> float:
    """Of two Gaussians that lie this many standard deviations apart."""
    return float(ndtr(strength / np.sqrt(2)))


def strength_of(auc: float) -> float:
    return float(np.sqrt(2) * ndtri(auc))


def weakest(power: Callable[[float], float]) -> float | None:
    """The strength at which the power reaches `POWER`, if any does."""
    ends = [(np.log(_STRENGTHS[0]), 0.0), (np.log(_STRENGTHS[1]), power(_STRENGTHS[1]))]
    if ends[1][1] < POWER:
        return None
    for _ in range(_HALVINGS):
        middle = (ends[0][0] + ends[1][0]) / 2
        found = power(np.exp(middle))
        ends[int(found >= POWER)] = middle, found
    logs, powers = zip(*ends, strict=True)
    return float(np.exp(np.interp(POWER, powers, logs)))


@dataclass(frozen=True)
class Sensitivity:
    """A sweep's tests at one level, under effects planted on top of a baseline."""

    sweep: Sweep
    baseline: Scores
    level: float

    @cached_property
    def plantings(self) -> Plantings:
        return Plantings(self.sweep, self.baseline)

    def probe_power(self, planted: Planted) -> float:
        """The planted layer must win the choice of layer, and then beat the permutations."""
        sweep, plantings = self.sweep, self.plantings
        index = sweep.places.index(plantings.place)
        quality = np.stack([probe.quality[:, plantings.columns] for probe in sweep.probes])
        wins = sweep.wins[..., plantings.columns]
        quality[index] = planted.quality
        wins[index] = fold_wins(sweep.examples, planted.probe, plantings.labels)
        areas = np.take_along_axis(wins, quality.argmax(0)[None], axis=0)[0].sum(0)
        null = sweep.permuted_aucs()[1:, None]
        return float(np.mean((1 + (null >= areas).sum(0)) / (1 + len(null)) <= self.level + 1e-12))

    def areas(self, scores: Scores) -> Areas:
        """Of scores that are carried over to the plantings' labels."""
        return Areas.of(self.sweep.examples, self.plantings.carried(scores), self.plantings.labels)

    def lead_power(self, planted: Planted, rivals: Sequence[tuple[Areas, float]]) -> float:
        """Of clearing each rival by its margin, and of the probe's own test."""
        powers = [self.probe_power(planted)]
        for (mean, needed, spread), (_, margin) in zip(
            self._leads(planted, [rival for rival, _ in rivals]), rivals, strict=True
        ):
            powers.append(float(ndtr((mean - margin - needed) / spread)))
        return min(powers)

    @cached_property
    def decodable(self) -> float | None:
        """The AUC of the planted direction."""
        strength = weakest(lambda s: self.probe_power(self.plantings.at(s)))
        return strength and auc_of(strength)

    @cached_property
    def beyond_surface(self) -> float | None:
        """What the planted direction itself adds to the baseline's AUC."""
        rivals = [(self._baseline_areas, MARGIN)]
        strength = weakest(lambda s: self.lead_power(self.plantings.at(s), rivals))
        return strength and self._gain_of(strength)

    def games_needed(self, name: str) -> Iterator[dict[str, Any]]:
        """Extrapolated from the weakest effect that is found with this run's games."""
        examples = self.sweep.examples
        games = examples.spans["game_id"].nunique()
        groups = examples.spans["group_id"][examples.usable].nunique()
        for effect in _EFFECTS[name] if getattr(self, name) else ():
            times = self._for_auc(effect) if name == "decodable" else self._for_gain(effect)
            if times:
                needed = int(np.ceil(games * max(times, MIN_GROUPS / groups)))
                yield {"verdict": name, "effect": effect, "games": needed}

    def _for_auc(self, auc: float) -> float:
        """A probe's power depends on the games and the strength through games * strength ** 2."""
        return (strength_of(self.decodable or 1) / strength_of(auc)) ** 2

    def _for_gain(self, effect: float) -> float | None:
        """The probe learns more of the direction from more games, and its error shrinks."""
        if self._floor + effect >= 1:
            return None
        known, wanted = (self._strength_for(g) ** 2 for g in (self.beyond_surface or 1, effect))
        planted = self.plantings.at(np.sqrt(known))
        ((reached, needed, spread),) = self._leads(planted, [self._baseline_areas])
        learnt = self._strength_for(reached) ** 2 / known
        handicap = known * max(1 / learnt - 1, 0)
        for times in _MORE_GAMES:
            share = max(learnt, 1) * times * wanted / (times * wanted + handicap)
            gain = self._gain_of(np.sqrt(share * wanted))
            if gain - MARGIN >= (needed + ndtri(POWER) * spread) * np.sqrt(gain / reached / times):
                return float(times)
        return None

    def _leads(self, planted: Planted, rivals: Sequence[Areas]) -> Iterator[tuple[float, ...]]:
        """For each rival: the mean lead, how far a test needs it to clear, and its spread."""
        own = Areas.of(self.sweep.examples, planted.stacked, self.plantings.labels)
        for lead in map(own.over, rivals):
            error = lead.error.mean()
            needed = t.isf(self.level, len(lead.influence) - 1) * error
            # The plantings share one baseline, so their own spread leaves its error out.
            yield lead.value.mean(), needed, max(lead.value.std(), error, 1e-9)

    @cached_property
    def _baseline_areas(self) -> Areas:
        return self.areas(self.baseline)

    @cached_property
    def _floor(self) -> float:
        return float(np.clip(self._baseline_areas.value.mean(), 0.5, 1 - 1e-9))

    def _gain_of(self, strength: float) -> float:
        return auc_of(np.hypot(strength_of(self._floor), strength)) - self._floor

    def _strength_for(self, gain: float) -> float:
        reached = strength_of(min(self._floor + gain, 1 - 1e-9))
        return float(np.sqrt(reached**2 - strength_of(self._floor) ** 2))
