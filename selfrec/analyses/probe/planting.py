"""What the probe would have scored, had an effect been planted in the run's own activations.

A planting takes permuted labels `y` and a direction `d`, and adds `strength * y * d` to one layer.
That changes a ridge fit by two vectors only, so one round of fits serves every strength.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from selfrec.analyses.probe.crossfit import Scores
from selfrec.analyses.probe.linear import PENALTIES, Block, centred, scatter_about, tall_solvers
from selfrec.analyses.probe.sweep import Sweep
from selfrec.core.seeds import derive_rng
from selfrec.examples.splits import FOLDS

PLANTINGS = 64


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
        self.columns = 1 + np.arange(PLANTINGS) % (sweep.labels.shape[1] - 1)
        self.labels = sweep.labels[:, self.columns]
        self.baseline = self.carried(baseline)
        self.is_ridge = sweep.kind != "mass-mean"

        usable = examples.usable
        x, _ = centred(examples.activations(self.place)[torch.tensor(usable)].to(sweep.device))
        self.mixtures = _mixtures(x, derive_rng("plantings", sweep.seed))
        if self.is_ridge:
            x = x / x.std(0, correction=0).clamp(min=1e-30)
        if len(x) < x.shape[1]:  # Every direction in play lies in the span of the rows.
            x = torch.linalg.qr(x.T, mode="r").R.T
        y, given = (torch.tensor(part[usable]).to(x) for part in (self.labels, self.baseline))
        folds = [torch.tensor(examples.folds[usable] == fold) for fold in range(FOLDS)]
        self._fit(
            [Block(x[k], y[k]) for k in folds], [given[k] for k in folds], x.T @ self.mixtures
        )

    def carried(self, scores: Scores) -> np.ndarray:
        """`[span, column]`: scores that tell the permuted labels as well as these tell the truth.

        Where a label has changed, the score is mirrored about the middle of the two classes.
        """
        examples, values = self.examples, scores.held_out[:, 0].numpy().copy()
        for cell in np.unique(examples.cells[examples.usable]):
            rows = examples.usable & (examples.cells == cell)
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
        def without(*left_out: int) -> tuple[Tensor, Tensor]:
            kept = [block for k, block in enumerate(blocks) if k not in left_out]
            return _solve(kept, directions, self.is_ridge)

        def parts(solved: Tensor, fold: int) -> Tensor:
            return torch.einsum("rf,pfac->pcra", blocks[fold].x, solved)

        fits, moments = {}, {}
        for pair in combinations(range(FOLDS), 2):
            solved, products = without(*pair)
            for outer, inner in (pair, pair[::-1]):
                known = torch.stack([blocks[inner].y.T, given[inner].T], -1)
                rows = torch.cat([parts(solved, inner), known.expand(len(solved), -1, -1, -1)], -1)
                rows = rows - rows.mean(2, keepdim=True)
                moments[outer, inner] = rows.mT @ rows / max(rows.shape[2], 1)
                fits[outer, inner] = products
        self._inner_fits, self._moments = (
            torch.stack([found[key] for key in sorted(found)]).unflatten(0, (FOLDS, -1)).cpu()
            for found in (fits, moments)
        )
        last = [without(fold) for fold in range(FOLDS)]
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
    count = sum(len(block.x) for block in blocks)
    sums = zip(*(block.sums for block in blocks), strict=True)
    mean, _, share, product = (torch.stack(parts).sum(0) / count for parts in sums)
    sides = torch.stack([product - mean[:, None] * share, directions], 1)
    solved = sides[None]
    if is_ridge:
        solvers = tall_solvers(scatter_about(mean, blocks) / count, PENALTIES)
        solved = torch.stack([solve(sides.flatten(1)).view(sides.shape) for solve in solvers])
    products = [(solved[:, :, i] * sides[:, j]).sum(1) for i, j in ((0, 0), (0, 1), (1, 1))]
    return solved, torch.stack([*products, (share * (1 - share)).expand_as(products[0])], -1)


def _two_shares(pp: Tensor, pb: Tensor, py: Tensor, by: Tensor, bb: Tensor) -> list[Tensor]:
    """Non-negative weights, up to scale, of probe `p` and baseline `b`, from their covariances."""
    of_probe, of_baseline = py * (bb + 1e-12) - by * pb, by * (pp + 1e-12) - py * pb
    both = (of_probe > 0) & (of_baseline > 0)
    probe_alone = (py > 0) & (of_baseline <= 0)
    return [torch.where(both, of_probe, probe_alone), torch.where(both, of_baseline, ~probe_alone)]
