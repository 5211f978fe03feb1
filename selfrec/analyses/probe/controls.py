"""Three checks on what a probe has learnt, at its best place."""

from dataclasses import replace

import numpy as np

from selfrec import stats
from selfrec.analyses.probe.crossfit import cross_fit
from selfrec.analyses.probe.estimators import Learner
from selfrec.core.errors import warn
from selfrec.core.places import Place
from selfrec.core.seeds import derive_seed
from selfrec.examples import Examples, gather_examples
from selfrec.examples.splits import FOLDS
from selfrec.run import Run

RANDOM_READER = "random-reader"
"""The folder, inside a run, that holds the same games as an untrained model read them."""


def controls(
    examples: Examples, place: Place, kind: Learner, seed: int
) -> dict[str, stats.Linearised]:
    features = examples.activations(place)
    found: dict[str, stats.Linearised] = {}

    # Each half of the token types is scored by probes that saw only the other half.
    half = _coin_for_each_type(examples, "half", seed)
    halves = [examples.relabelled(usable=examples.usable & side) for side in (half, ~half)]
    if all(map(_can_train, halves)):
        first, second = (cross_fit(part, features, kind).held_out[:, 0].numpy() for part in halves)
        by_fit = replace(examples, folds=examples.folds + FOLDS * half)
        found["held-out token types"] = by_fit.auc(np.where(half, second, first))

    # Hewitt and Liang's control task: how well a probe does by memorising words.
    arbitrary = examples.relabelled(_coin_for_each_type(examples, "label", seed))
    if _can_train(arbitrary):
        scores = cross_fit(arbitrary, features, kind).held_out[:, 0]
        found["random labels for each token type"] = arbitrary.auc(scores)

    if run := _random_reader(examples.run):
        untrained = gather_examples(run, examples.target, examples.pooling, seed)
        untrained = replace(untrained, features=examples.features)
        scores = cross_fit(untrained, untrained.activations(place), kind).held_out[:, 0]
        found["random-weight reader"] = untrained.auc(scores)
    return found


def _random_reader(run: Run) -> Run | None:
    if not (run.path / RANDOM_READER).exists():
        return None
    if (untrained := Run(run.path / RANDOM_READER)).game_ids == run.game_ids:
        return untrained
    warn("The random-weight control lacks some games, and is left out. Run `random_reader` again.")
    return None


def _coin_for_each_type(examples: Examples, purpose: str, seed: int) -> np.ndarray:
    texts = examples.spans["text"]
    return texts.map(
        {text: derive_seed(purpose, seed, text) % 2 == 0 for text in set(texts)}
    ).to_numpy(bool)


def _can_train(examples: Examples) -> bool:
    """Three folds with each class leave one in every inner fit."""
    sides = examples.labels, ~examples.labels
    return all(len(set(examples.folds[examples.usable & side])) >= 3 for side in sides)
