"""A user's estimator, and `compare`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin

from experiments.calibration import invented, simulate
from experiments.calibration.invented import LAYERS, gap
from experiments.calibration.outcome import PLANTED_EVERY, Outcome
from experiments.calibration.probing import judged, swept
from experiments.calibration.simulate import DEEP, Altered
from selfrec import Run, Target
from selfrec.analyses.compare.run import differs
from selfrec.analyses.probe.gain import retested_if_needed
from selfrec.analyses.probe.sweep import Sweep
from selfrec.stats.estimators import Estimator


class NaiveBayes(ClassifierMixin, BaseEstimator):
    """Not linear. scikit-learn's own spends most of so small a fit checking its input."""

    def fit(self, x: np.ndarray, y: np.ndarray) -> Self:
        self.classes_ = np.arange(2)
        self.moments_ = [(rows.mean(0), rows.var(0) + 1e-6) for rows in (x[y == 0], x[y == 1])]
        return self

    def decision_function(self, x: np.ndarray) -> np.ndarray:
        against, toward = (((x - m) ** 2 / v + np.log(v)).sum(1) for m, v in self.moments_)
        return (against - toward) / 2


def estimator_again(seed: int, scratch: Path) -> Iterator[Outcome]:
    """1,000 new data sets of `estimator`'s first null, to settle its rate."""
    for new in range(200 + 5 * seed, 205 + 5 * seed):
        yield next(estimator(new, scratch))


def estimator(seed: int, scratch: Path) -> Iterator[Outcome]:
    """40 invented games, probed with a naive Bayes classifier as the user's own.

    It has 19 permutations, the fewest that can say yes, and too many words to learn by heart.
    """
    rng, folder = np.random.default_rng([11, seed]), invented.folder_for(scratch)
    words = invented.Words.draw(rng, 1000)
    reader, sites = invented.Reader.draw(words, rng), invented.deal(words, rng, 40)

    def ask(
        data: str, run: Run, target: Target | None, layers: list[int], **right: bool
    ) -> list[Outcome]:
        return judged(data, swept(run, target, layers, 19, Estimator.of(NaiveBayes(), 0)), **right)

    run = reader.read(folder, sites, rng)
    yield from ask("sources that are alike", run, None, LAYERS, decodable=False)
    only_words = simulate.words_in_deep_layer(run, rng)
    yield from ask("words, in a deep layer", *only_words, [DEEP], beyond_surface=False)
    if seed % PLANTED_EVERY == 0:
        run = reader.read(folder, sites, rng, gap(0.85) * sites["is_self"])
        yield from ask(
            "a planted direction", run, None, [DEEP], decodable=True, beyond_surface=True
        )


def compare(seed: int, scratch: Path) -> Iterator[Outcome]:
    """40 invented games, read twice.

    "Nearly one reader" differs by noise of a tenth of the activations' spread.
    """
    rng, folder = np.random.default_rng([12, seed]), invented.folder_for(scratch)
    words = invented.Words.draw(rng)
    reader, sites = invented.Reader.draw(words, rng), invented.deal(words, rng, 40, word_auc=0.6)
    alike = invented.deal(words, rng, 40)

    def reading(auc: float) -> Altered:
        return reader.read(folder, sites, rng, gap(auc) * sites["is_self"])

    def nudged(run: Altered) -> Sweep:
        """As a small adapter might leave it."""
        streams = {
            layer: x + 0.1 * x.std() * torch.tensor(rng.standard_normal(x.shape)).float()
            for layer, x in run.in_context.items()
        }
        near = Altered(run, streams, run.alone, sites)
        return swept(near, layers=LAYERS)

    def ask(data: str, right: bool, pair: list[Sweep], *effects: str) -> Iterator[Outcome]:
        for effect in effects:
            if effect == "beyond_surface":
                pair = retested_if_needed(pair)
            yield Outcome.of(
                f"{data}, by `{effect}`", "differs", right, differs("AB", pair, effect)
            )

    blind = [swept(reader.read(folder, alike, rng), layers=LAYERS) for _ in "ab"]
    yield from ask("neither reader has the effect", False, blind, "decodable")
    shared = reading(0.8)
    yield from ask("nearly one reader", False, [nudged(shared), nudged(shared)], "decodable")
    equal = [swept(reading(0.8)) for _ in "ab"]
    yield from ask("equal readers", False, equal, "decodable", "beyond_surface")
    if seed % PLANTED_EVERY == 0:
        unequal = [swept(reading(0.93)), equal[0]]
        yield from ask("unequal readers", True, unequal, "decodable", "beyond_surface")


TRIALS = {"estimator": estimator, "estimator-again": estimator_again, "compare": compare}
