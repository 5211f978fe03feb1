"""A probe and its baselines at every place, with one place's activations in memory at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from selfrec import stats
from selfrec.analyses.probe.baselines import Baselines, Surface
from selfrec.analyses.probe.spec import BOTH, PROBE, SURFACE
from selfrec.core.errors import UsageError
from selfrec.core.layers import Layer
from selfrec.core.places import Place
from selfrec.core.progress import progress
from selfrec.examples import Examples
from selfrec.examples.splits import permuted_labels
from selfrec.stats.crossfit import FOLDS, REFIT, Learner, Scores, cross_fit, fit_all
from selfrec.stats.estimators import Estimator, Scorer

Reader = Callable[[Examples, Sequence[Place]], dict[Place, Tensor]]
"""Gives the shuffled reading at these places, as `[span, width]`."""
_BASELINE_PERMUTATIONS = 49


class Linear(NamedTuple):
    direction: Tensor
    bias: float


@dataclass(frozen=True)
class Fit:
    """A fitted probe: one of the built-in kinds, or the user's estimator."""

    place: Place
    model: Linear | Scorer

    def score(self, rows: Tensor) -> Tensor:
        if isinstance(self.model, Linear):
            return rows @ self.model.direction + self.model.bias
        return torch.tensor(self.model(rows.numpy())).float()

    def __call__(self, examples: Examples) -> np.ndarray:
        return self.score(examples.activations(self.place)).numpy()


@dataclass(frozen=True)
class Sweep:
    """The cross-validated scores of a probe and its baselines, from which every test is made."""

    examples: Examples
    places: Sequence[Place]
    """One for each layer or, in a sweep of heads, for each head."""
    learner: Learner
    seed: int
    device: torch.device
    labels: np.ndarray
    """`[span, label column]`: the true labels, then their permutations."""
    aucs: np.ndarray
    """`[place, fold, label column]`: each fold's term of the probe's AUC."""
    baselines: Baselines
    reader: Reader | None
    retest: "Sweep | None" = None
    """The same probes against a baseline that has the shuffled reading. A gain must pass both."""
    why_no_retest: str = ""

    @property
    def permutations(self) -> int:
        return self.labels.shape[1] - 1

    def scores(self, model: str) -> Sequence[Scores]:
        """A model's scores at each place."""
        return self.baselines.probes if model == PROBE else self.baselines.scores[model]

    def choice(self, model: str) -> Tensor:
        """`[fold, label column]`: the index of the place that is best outside that fold."""
        return torch.stack([scores.quality for scores in self.scores(model)]).argmax(0)

    @cached_property
    def best_place(self) -> Place:
        """For the probe, by the inner folds alone."""
        quality = [scores.quality[:, 0].mean() for scores in self.scores(PROBE)]
        return self.places[int(np.argmax(quality))]

    def selected(self, model: str, by: str | None = None) -> Scores:
        """A model's scores, each fold's at the place that it, or the model `by`, chose."""
        chosen = list(enumerate(self.scores(model)[i] for i in self.choice(by or model)[:, 0]))
        nested = torch.stack([scores.nested[fold] for fold, scores in chosen])
        quality = torch.stack([scores.quality[fold, :1] for fold, scores in chosen])
        return Scores.of(self.examples, nested, quality)

    @cached_property
    def fits(self) -> list[Fit]:
        """For each fold the probe that never saw it, and last the probe from all the folds."""
        examples, found = self.examples, []
        indices = [*self.choice(PROBE)[:, 0], self.places.index(self.best_place)]
        for fold, index in enumerate(indices):
            place, scores = self.places[index], self.scores(PROBE)[index]
            model: Linear | Scorer
            if isinstance(self.learner, Estimator):
                x, rows = examples.activations(place).numpy(), examples.training([fold])
                model = self.learner.fit(x[rows], examples.labels[rows])
            elif fold < FOLDS:
                weights = torch.as_tensor(scores.weights)[fold]
                model = Linear(weights[:-1], float(weights[-1]))
            else:
                model = Linear(
                    *fit_all(examples, examples.activations(place), self.learner, scores)
                )
            found.append(Fit(place, model))
        return found

    def auc(self, scores: Scores) -> stats.Linearised:
        return self.examples.auc(scores.held_out[:, 0])

    @cached_property
    def permuted_aucs(self) -> np.ndarray:
        """The whole procedure's AUC for each label column, choice of place included."""
        return np.take_along_axis(self.aucs, self.choice(PROBE).numpy()[None], axis=0)[0].sum(0)

    @cached_property
    def probe_test(self) -> stats.Tested:
        """The probe's AUC at the places that its training folds chose, against the permutations."""
        area, (observed, *null) = self.auc(self.selected(PROBE)), self.permuted_aucs
        p = stats.permutation_p(observed, null)
        return stats.Tested(area, _interval(area, np.std(null)).agreeing(0.5, p), p)

    def interval(self, model: str, place: Place | None = None) -> stats.Interval:
        """A model's AUC at one place, or at those that its training folds chose."""
        if place is None or len(self.places) == 1:
            is_probe = model == PROBE
            return (
                self.probe_test.interval
                if is_probe
                else self.baseline_interval(self.selected(model))
            )
        scores = self.scores(model)[index := self.places.index(place)]
        if model != PROBE:
            return self.baseline_interval(scores)
        # Not made to agree with this place's p, which is corrected for the other places.
        return _interval(self.auc(scores), np.std(self.aucs[index].sum(0)[1:]))

    def baseline_interval(self, scores: Scores) -> stats.Interval:
        """Below chance counts as chance. A baseline is not refitted on the permuted labels."""
        labels = self.labels[:, 1 : 1 + _BASELINE_PERMUTATIONS]
        repeated = np.broadcast_to(scores.held_out.numpy()[:, :1], labels.shape)
        spread = REFIT * self.examples.auc_by_fold(repeated, labels).sum(0).std()
        area = self.auc(scores)
        return _interval(replace(area, value=max(area.value, 0.5)), spread)

    def with_retest(self) -> "Sweep":
        """With the shuffled reading at every place that any fold chose, unless that was tried."""
        if self.retest or self.why_no_retest or not self.reader:
            return self
        chosen = {int(i) for model in (PROBE, SURFACE, BOTH) for i in self.choice(model)[:, 0]}
        try:
            shuffled = self.reader(self.examples, [self.places[i] for i in sorted(chosen)])
        except UsageError as cause:
            return replace(self, why_no_retest=str(cause))
        return self._retested_on(shuffled)

    def restricted_to(self, usable: np.ndarray) -> "Sweep":
        """Fitted again on fewer spans, with any shuffled reading that it has."""
        examples = replace(self.examples, usable=usable)
        options = self.learner, self.permutations, self.seed, self.device, self.reader
        sweep = replace(
            sweep_layers(examples, self.places, *options), why_no_retest=self.why_no_retest
        )
        return sweep._retested_on(self.retest.baselines.shuffled) if self.retest else sweep

    def _retested_on(self, shuffled: Mapping[Place, Tensor]) -> "Sweep":
        retest = replace(self, baselines=replace(self.baselines, shuffled=shuffled))
        return replace(self, retest=retest)


def _interval(area: stats.Linearised, null_spread: float | np.floating) -> stats.Interval:
    """A few groups can agree by luck, so the error is at least what permuted labels show."""
    return area.interval((0, 1), refitting_error(null_spread, area.value))


def refitting_error(null_spread: float | np.floating, auc: float) -> float:
    """The spread under permuted labels, scaled from chance to this AUC as a proportion's is."""
    return float(null_spread * np.sqrt(4 * auc * (1 - auc)))


def sweep_layers(
    examples: Examples,
    layers: Sequence[Place | Layer],
    learner: Learner = "ridge",
    permutations: int = 199,
    seed: int = 0,
    device: torch.device | None = None,
    reader: Reader | None = None,
) -> Sweep:
    if device is None or device.type == "mps":  # It has no float64, which the fits need.
        device = torch.device("cpu")
    labels = permuted_labels(examples, examples.spans, examples.target, permutations, seed)
    places, probes, aucs = list(map(Place.of, layers)), [], []
    for place in progress("Probing", places):
        x = examples.activations(place).to(device)
        probe = cross_fit(examples, x, learner, labels, needs_quality=len(places) > 1)
        del x  # So that two layers are never in memory.
        aucs.append(examples.auc_by_fold(probe.held_out.numpy(), labels))
        probes.append(replace(probe, held_out=probe.held_out[:, :1].clone()))
    baselines = Baselines(Surface(examples, places, learner, device), probes)
    return Sweep(examples, places, learner, seed, device, labels, np.stack(aucs), baselines, reader)
