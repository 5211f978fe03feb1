"""Probes and baselines at every place, holding one at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import rankdata

from selfrec import stats
from selfrec.analyses.probe.baselines import Surface, evidence_so_far, likelihood_parts
from selfrec.analyses.probe.crossfit import (
    Scores,
    best_for_each_fold,
    best_overall,
    cross_fit,
    fit_all,
    pick,
    stack,
)
from selfrec.analyses.probe.estimators import Estimator, Learner
from selfrec.core.layers import Layer
from selfrec.core.places import Place
from selfrec.core.progress import progress
from selfrec.examples import REFIT, Examples
from selfrec.examples.splits import FOLDS, permuted_labels

PROBE, SURFACE, BOTH = "probe", "surface", "surface + activations"
LIKELY, ALL = "surface + likelihood", "surface + likelihood + activations"
_LABELS_FOR_A_SPREAD = 49


class Linear(NamedTuple):
    direction: torch.Tensor
    bias: float

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        return rows @ self.direction + self.bias


class Classifier(NamedTuple):
    """The user's estimator, fitted."""

    of_arrays: Callable[[np.ndarray], np.ndarray]

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.tensor(self.of_arrays(rows.numpy())).float()


@dataclass(frozen=True)
class Sweep:
    examples: Examples
    places: Sequence[Place]
    """One for each layer or, in a sweep of heads, for each head."""
    kind: Learner
    seed: int
    device: torch.device
    labels: np.ndarray
    """`[span, label column]`: the truth, then its permutations."""
    probes: list[Scores]
    """The probe's scores at each place."""
    wins: np.ndarray
    """`[place, fold, label column]`: each fold's share of the probe's AUC."""
    shuffled: Mapping[Place, torch.Tensor] = field(default_factory=dict)
    """Of a retest: the shuffled reading at some places. Every place's baseline has them all."""
    retest: "Sweep | None" = None
    """The same probes against a baseline that has the shuffled reading. A gain must pass both."""
    not_shuffled: str = ""
    """Why that reading could not be made."""

    @property
    def permutations(self) -> int:
        return self.labels.shape[1] - 1

    def scores(self, model: str) -> list[Scores]:
        """A model's scores at each place."""
        return self.probes if model == PROBE else self._baselines[model]

    @cached_property
    def likelihood(self) -> list[torch.Tensor]:
        return likelihood_parts(self.examples)

    def beside(self, shuffled: Mapping[Place, torch.Tensor], cause: str = "") -> "Sweep":
        """With a `retest` on this shuffled reading, or with the cause that there is none."""
        retest = replace(self, shuffled=shuffled) if shuffled else None
        sweep = replace(self, retest=retest, not_shuffled=cause)
        vars(sweep).update(_surface=self._surface, _baselines=self._baselines)
        if retest:
            vars(retest).update(_surface=self._surface)
        return sweep

    def added_by(self, probe: Scores) -> list[torch.Tensor]:
        """A baseline sums the shuffled reading's evidence over a game, so the probe's is too."""
        so_far = evidence_so_far(self.examples, probe.nested) if self.shuffled else []
        return [probe.nested, *so_far]

    @cached_property
    def _surface(self) -> Surface:
        surface = Surface(self.examples, self.kind, self.device)
        for place in progress("Fitting baselines", self.places):
            surface.learn_words(place)
        return surface

    @cached_property
    def _baselines(self) -> dict[str, list[Scores]]:
        surface = self._surface
        shuffled = [part for x in self.shuffled.values() for part in surface.from_shuffled(x)]
        scores: dict[str, list[Scores]] = {model: [] for model in (SURFACE, BOTH, LIKELY, ALL)}
        for place, probe in zip(progress("Combining them", self.places), self.probes, strict=True):
            parts = surface.parts(place, shuffled)
            extras = {
                SURFACE: [],
                BOTH: (added := self.added_by(probe)),
                LIKELY: self.likelihood,
                ALL: [*self.likelihood, *added],
            }
            for model, extra in extras.items():
                scores[model].append(stack(self.examples, [*parts, *extra]))
        return scores

    def choice(self, model: str) -> torch.Tensor:
        """`[fold, label column]`: the index of the place that is best outside that fold."""
        return best_for_each_fold(self.scores(model))

    def best_place(self) -> Place:
        """For the probe, by the inner folds alone."""
        return self.places[best_overall(self.probes)]

    def selected(self, model: str, by: str | None = None) -> Scores:
        """A model's scores, each fold at the place that it, or the model `by`, chose."""
        return pick(self.examples, self.scores(model), self.choice(by or model))

    def fold_fit(self, fold: int) -> tuple[Place, Linear | Classifier]:
        """The probe that was kept from one fold, at its own place. `FOLDS` keeps none from it."""
        index = best_overall(self.probes) if fold == FOLDS else int(self.choice(PROBE)[fold, 0])
        examples, place, scores = self.examples, self.places[index], self.probes[index]
        if isinstance(self.kind, Estimator):
            training = examples.usable & (examples.folds != fold)
            x, y = examples.activations(place).numpy()[training], examples.labels[training]
            return place, Classifier(self.kind.fit(x, y))
        if fold == FOLDS:
            return place, Linear(*fit_all(examples, examples.activations(place), self.kind, scores))
        weights = torch.as_tensor(scores.weights)[fold]
        return place, Linear(weights[:-1], float(weights[-1]))

    def auc(self, scores: Scores) -> stats.Linearised:
        return self.examples.auc(scores.held_out[:, 0])

    def interval(self, model: str, place: Place | None = None) -> stats.Interval:
        """A model's AUC at one place, or at those that its training folds chose."""
        i = None if place is None or len(self.places) == 1 else self.places.index(place)
        scores = self.selected(model) if i is None else self.scores(model)[i]
        if model != PROBE:
            return self.baseline_interval(scores)
        observed, *null = self.permuted_aucs() if i is None else self.wins[i].sum(0)
        found = _interval(self.auc(scores), float(np.std(null)))
        # One place's p is corrected for the others, so only the whole procedure's can decide.
        return found.agreeing(0.5, stats.permutation_p(observed, null)) if i is None else found

    def baseline_interval(self, scores: Scores) -> stats.Interval:
        """Worse than chance counts as chance. Its fits are not permuted, but its scores can be."""
        labels = self.labels[:, 1 : 1 + _LABELS_FOR_A_SPREAD]
        repeated = np.broadcast_to(scores.held_out.numpy()[:, :1], labels.shape)
        spread = REFIT * fold_wins(self.examples, repeated, labels).sum(0).std()
        area = self.auc(scores)
        return _interval(replace(area, value=max(area.value, 0.5)), spread)

    def permuted_aucs(self) -> np.ndarray:
        """The whole procedure's AUC for each label column, choice of place included."""
        return np.take_along_axis(self.wins, self.choice(PROBE).numpy()[None], axis=0)[0].sum(0)

    def decodable_p(self) -> float:
        observed, *null = self.permuted_aucs()
        return stats.permutation_p(observed, null)


def _interval(area: stats.Linearised, null_spread: float) -> stats.Interval:
    """A few groups can agree by luck, so the error is at least what permuted labels show."""
    return area.interval((0, 1), null_spread * np.sqrt(4 * area.value * (1 - area.value)))


def sweep_layers(
    examples: Examples,
    layers: Sequence[Place | Layer],
    kind: Learner = "ridge",
    permutations: int = 199,
    seed: int = 0,
    device: torch.device | None = None,
) -> Sweep:
    if device is None or device.type == "mps":  # It has no float64, which the fits need.
        device = torch.device("cpu")
    labels = permuted_labels(
        examples.spans,
        examples.labels,
        examples.usable,
        examples.folds,
        examples.target,
        permutations,
        seed,
    )
    places, probes, wins = list(map(Place.of, layers)), [], []
    for place in progress("Probing", places):
        x = examples.activations(place).to(device)
        probe = cross_fit(examples, x, kind, labels, has_rivals=len(places) > 1)
        del x  # So that two layers are never held.
        wins.append(fold_wins(examples, probe.held_out.numpy(), labels))
        probes.append(replace(probe, held_out=probe.held_out[:, :1].clone()))
    return Sweep(examples, places, kind, seed, device, labels, probes, np.stack(wins))


def fold_wins(examples: Examples, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Mann and Whitney's count for each fold and column, as a share of all folds' pairs."""
    wins, pairs = np.zeros((FOLDS, labels.shape[1])), np.zeros(labels.shape[1])
    for cell in np.unique((cells := examples.cells)[examples.usable]):
        rows = examples.usable & (cells == cell)
        positives = labels[rows].sum(0)
        ranks = (rankdata(scores[rows].T.copy(), axis=1) * labels[rows].T).sum(1)
        wins[examples.folds[rows][0]] += ranks - positives * (positives + 1) / 2
        pairs += positives * (rows.sum() - positives)
    return wins / np.maximum(pairs, 1)
