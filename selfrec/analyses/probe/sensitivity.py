"""The weakest planted effect that a test finds 80% of the time, and the games that one needs.

A planting takes permuted labels `y` and a direction `d`, and adds `strength * y * d` to one layer
of the run's own activations. That changes a ridge fit by two vectors only, so one round of fits
serves every strength.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from scipy.stats import t
from torch import Tensor

from selfrec.analyses.probe.gain import Aucs
from selfrec.analyses.probe.spec import MARGIN, PROBE
from selfrec.analyses.probe.sweep import Sweep
from selfrec.core.analysis import MIN_GROUPS
from selfrec.core.findings import POWER
from selfrec.core.seeds import derive_rng
from selfrec.stats.crossfit import FOLDS, INNER, Scores, Split, by_outer_fold, nested_fits
from selfrec.stats.linear import PENALTIES, Block, centred, moments, scatter_about, solver

PLANTINGS = 64
_STRENGTHS = 0.01, 6.0
_HALVINGS = 6
_EFFECTS = {"decodable": (0.55, 0.6, 0.7, 0.8), "beyond_surface": (0.03, 0.05, 0.1, 0.2)}
_MORE_GAMES = np.geomspace(1 / 64, 1024, 161)


@dataclass(frozen=True)
class Planted:
    """One strength's outcome, with a column for each planting."""

    probe: np.ndarray
    """`[span, column]`: the probe's held-out scores."""
    quality: Tensor
    """`[fold, column]`, as in `Scores`."""
    stacked: np.ndarray
    """`[span, column]`: the probe's scores combined with the baseline's."""


class Plantings:
    """A strength is the distance between the classes along `d`, in units of the spread along it."""

    def __init__(self, sweep: Sweep, baseline: Scores) -> None:
        examples = self.examples = sweep.examples
        blocks = [place for place in sweep.places if place.layer != "embed"] or sweep.places
        self.place = blocks[len(blocks) // 2]
        self.columns = 1 + np.arange(PLANTINGS) % sweep.permutations
        self.labels = sweep.labels[:, self.columns]
        self.baseline = self.for_permuted_labels(baseline)
        self.is_ridge = sweep.learner != "mass-mean"

        usable = examples.usable
        x, _ = centred(examples.activations(self.place)[torch.tensor(usable)].to(sweep.device))
        self.mixtures = _mixtures(x, derive_rng("plantings", sweep.seed))
        if self.is_ridge:
            x = x / x.std(0, correction=0).clamp(min=1e-30)
        if len(x) < x.shape[1]:  # The fits and planted directions all lie in the span of the rows.
            x = torch.linalg.qr(x.T, mode="r").R.T
        y, given = (torch.tensor(part[usable]).to(x) for part in (self.labels, self.baseline))
        folds = [torch.tensor(examples.folds[usable] == fold) for fold in range(FOLDS)]
        self._fit(
            [Block(x[k], y[k]) for k in folds], [given[k] for k in folds], x.T @ self.mixtures
        )

    def for_permuted_labels(self, scores: Scores) -> np.ndarray:
        """`[span, column]`: scores as good for the permuted labels as these are for the true.

        Where a label has changed, the score is mirrored about the middle of the two classes.
        """
        examples, values = self.examples, scores.held_out[:, 0].numpy().copy()
        for stratum in np.unique(examples.strata[examples.usable]):
            rows = examples.usable & (examples.strata == stratum)
            sides = rows & examples.labels, rows & ~examples.labels
            values[rows] -= np.mean([values[side].mean() for side in sides if side.any()])
        return np.where(self.labels == examples.labels[:, None], values[:, None], -values[:, None])

    def at(self, strength: float) -> Planted:
        # Covariances within the inner folds, as `[outer, inner, penalty, column, ...]`.
        weights = self._weights(self._inner_fits, strength)
        with_score = torch.einsum("...ab,...b->...a", self._moments[..., :3], weights)
        variance = (with_score[..., :3] * weights).sum(-1)
        correlation = with_score[..., 2] / (variance * self._moments[..., 2, 2] + 1e-20).sqrt()
        quality, choice = correlation.nan_to_num().mean(1).max(1)
        pooled = torch.stack([variance, with_score[..., 3], with_score[..., 2]], -1).mean(1)
        chosen = pooled.take_along_dim(choice[:, None, :, None], 1)[:, 0]
        shares = _two_shares(*chosen.unbind(-1), *self._moments.mean(1)[:, 0, :, 3, 2:].unbind(-1))

        outer = self._weights(self._outer_fits, strength)
        probe, stacked = np.zeros((2, *self.labels.shape), dtype=np.float32)
        for fold, parts in enumerate(self._outer_parts):
            rows = self.examples.usable & (self.examples.folds == fold)
            picked = choice[fold], torch.arange(PLANTINGS)
            factors = outer[fold][picked]
            scores = torch.einsum("cra,ca->rc", parts[picked], factors[:, :2])
            probe[rows] = scores.numpy() + self.labels[rows] * factors[:, 2].numpy()
            of_probe, of_baseline = (share[fold].numpy() for share in shares)
            stacked[rows] = of_probe * probe[rows] + of_baseline * self.baseline[rows]
        return Planted(probe, quality, stacked)

    def _fit(self, blocks: list[Block], given: list[Tensor], directions: Tensor) -> None:
        def without(split: Split) -> tuple[Tensor, Tensor]:
            kept = [block for k, block in enumerate(blocks) if k not in split]
            return _solve(kept, directions, self.is_ridge)

        def parts(solved: Tensor, fold: int) -> Tensor:
            return torch.einsum("rf,pfac->pcra", blocks[fold].x, solved)

        fits, covariances = {}, {}
        for outer, inner, (solved, products) in nested_fits(without, INNER):
            known = torch.stack([blocks[inner].y.T, given[inner].T], -1)
            rows = torch.cat([parts(solved, inner), known.expand(len(solved), -1, -1, -1)], -1)
            rows = rows - rows.mean(2, keepdim=True)
            covariances[outer, inner] = rows.mT @ rows / max(rows.shape[2], 1)
            fits[outer, inner] = products
        self._inner_fits, self._moments = (by_outer_fold(x).cpu() for x in (fits, covariances))
        last = [without((fold, fold)) for fold in range(FOLDS)]
        self._outer_fits = torch.stack([products for _, products in last]).cpu()
        self._outer_parts = [parts(solved, k).cpu() for k, (solved, _) in enumerate(last)]

    def _weights(self, products: Tensor, strength: float) -> Tensor:
        """The planted fit's score, as multiples of the two solutions' scores and of the label."""
        cc, cd, dd, variance = products.unbind(-1)
        first, second = torch.ones_like(cc), strength * variance
        if self.is_ridge:  # Woodbury's identity, for the change in the features' covariance.
            first, second = 1 + strength * cd, strength * (variance - cc)
            scale = first.square() + strength * dd * second
            first, second = first / scale, second / scale
        return torch.stack([first, second, strength * (first * cd + second * dd)], -1)


def _mixtures(x: Tensor, rng: np.random.Generator) -> Tensor:
    """`[row, column]`: random mixtures of the rows, so directions drawn from their covariance.

    Each direction is as long as the spread along it. A row's own share of the direction is left
    out of that spread, which it would inflate when there are more features than rows.
    """
    mixtures = torch.tensor(rng.standard_normal((len(x), PLANTINGS), dtype=np.float32)).to(x)
    directions = x.T @ mixtures
    along = x @ directions - mixtures * x.square().sum(1, keepdim=True)
    return mixtures * along.std(0) / directions.square().sum(0).clamp(min=1e-30)


def _solve(blocks: list[Block], directions: Tensor, is_ridge: bool) -> tuple[Tensor, Tensor]:
    """The fit's solutions `[penalty, feature, 2, column]` for `c`, the features' covariance with
    the labels, and for `d`. Then `[penalty, column, 4]`: their products, and the labels' variance.
    """
    mean, _, share, covariance = moments(blocks)
    sides = torch.stack([covariance, directions], 1)
    solved = sides[None]
    if is_ridge:
        scatter = scatter_about(mean, blocks) / sum(len(block.x) for block in blocks)
        solvers = (solver(scatter, penalty) for penalty in PENALTIES)
        solved = torch.stack([solve(sides.flatten(1)).view(sides.shape) for solve in solvers])
    products = [(solved[:, :, i] * sides[:, j]).sum(1) for i, j in ((0, 0), (0, 1), (1, 1))]
    return solved, torch.stack([*products, (share * (1 - share)).expand_as(products[0])], -1)


def _two_shares(pp: Tensor, pb: Tensor, py: Tensor, by: Tensor, bb: Tensor) -> list[Tensor]:
    """Non-negative weights, up to scale, of probe `p` and baseline `b`, from their covariances."""
    of_probe, of_baseline = py * (bb + 1e-12) - by * pb, by * (pp + 1e-12) - py * pb
    both = (of_probe > 0) & (of_baseline > 0)
    probe_alone = (py > 0) & (of_baseline <= 0)
    return [torch.where(both, of_probe, probe_alone), torch.where(both, of_baseline, ~probe_alone)]


def auc_of(strength: float) -> float:
    """The AUC of two Gaussians that lie this many standard deviations apart."""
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
    """The power of a sweep's tests at one level, for effects planted on top of a baseline."""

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
        quality = np.stack([probe.quality[:, plantings.columns] for probe in sweep.scores(PROBE)])
        wins = sweep.aucs[..., plantings.columns]
        quality[index] = planted.quality
        wins[index] = sweep.examples.auc_by_fold(planted.probe, plantings.labels)
        areas = np.take_along_axis(wins, quality.argmax(0)[None], axis=0)[0].sum(0)
        null = sweep.permuted_aucs[1:, None]
        return float(np.mean((1 + (null >= areas).sum(0)) / (1 + len(null)) <= self.level + 1e-12))

    def aucs(self, scores: Scores) -> Aucs:
        """The AUCs that these scores would have for the plantings' labels."""
        moved = self.plantings.for_permuted_labels(scores)
        return Aucs.of(self.sweep.examples, moved, self.plantings.labels)

    def lead_power(self, planted: Planted, rivals: Sequence[tuple[Aucs, float]]) -> float:
        """The lowest power among the probe's own test and beating each rival by its margin."""
        own, powers = self._stacked_aucs(planted), [self.probe_power(planted)]
        for rival, margin in rivals:
            mean, needed, spread = self._lead(own, rival)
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
        rivals = [(self._baseline_aucs, MARGIN)]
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
        own = self._stacked_aucs(self.plantings.at(np.sqrt(known)))
        reached, needed, spread = self._lead(own, self._baseline_aucs)
        learnt = self._strength_for(reached) ** 2 / known
        handicap = known * max(1 / learnt - 1, 0)
        for times in _MORE_GAMES:
            share = max(learnt, 1) * times * wanted / (times * wanted + handicap)
            gain = self._gain_of(np.sqrt(share * wanted))
            if gain - MARGIN >= (needed + ndtri(POWER) * spread) * np.sqrt(gain / reached / times):
                return float(times)
        return None

    def _stacked_aucs(self, planted: Planted) -> Aucs:
        return Aucs.of(self.sweep.examples, planted.stacked, self.plantings.labels)

    def _lead(self, own: Aucs, rival: Aucs) -> tuple[float, float, float]:
        """The mean lead, the critical value of its test, and its spread."""
        lead = own.over(rival)
        error = lead.error.mean()
        needed = t.isf(self.level, len(lead.influence) - 1) * error
        # The plantings share one baseline, so their own spread leaves its error out.
        return lead.value.mean(), needed, max(lead.value.std(), error, 1e-9)

    @cached_property
    def _baseline_aucs(self) -> Aucs:
        return self.aucs(self.baseline)

    @cached_property
    def _floor(self) -> float:
        return float(np.clip(self._baseline_aucs.value.mean(), 0.5, 1 - 1e-9))

    def _gain_of(self, strength: float) -> float:
        return auc_of(np.hypot(strength_of(self._floor), strength)) - self._floor

    def _strength_for(self, gain: float) -> float:
        reached = strength_of(min(self._floor + gain, 1 - 1e-9))
        return float(np.sqrt(reached**2 - strength_of(self._floor) ** 2))
