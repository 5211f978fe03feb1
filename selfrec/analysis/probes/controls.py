"""Three checks on what a probe has learnt, at its best layer."""

import numpy as np

from selfrec import stats
from selfrec.analysis.probes.crossfit import cross_fit
from selfrec.analysis.probes.examples import Examples, gather_examples
from selfrec.analysis.probes.linear import Kind
from selfrec.analysis.probes.splits import FOLDS
from selfrec.core.layers import Layer
from selfrec.core.seeds import derive_seed
from selfrec.run import Run

RANDOM_READER = "random-reader"
"""The folder, inside a run, that holds the same games as an untrained model read them."""


def controls(
    examples: Examples, layer: Layer, kind: Kind, seed: int
) -> dict[str, stats.Linearised]:
    features = examples.activations(layer)
    found = {"the probe": examples.auc(cross_fit(examples, features, kind).held_out[:, 0])}

    # Each half of the token types is scored by probes that saw only the other half.
    half = _coin_for_each_type(examples, "half", seed)
    halves = [examples.relabelled(usable=examples.usable & side) for side in (half, ~half)]
    if all(map(_can_train, halves)):
        first, second = (cross_fit(part, features, kind).held_out[:, 0].numpy() for part in halves)
        scores, strata = np.where(half, second, first), examples.folds + FOLDS * half
        columns = scores, examples.labels, examples.spans["group_id"].to_numpy(), strata
        found["held-out token types"] = stats.auc(*(column[examples.usable] for column in columns))

    # Hewitt and Liang's control task: how well a probe does by memorising words.
    arbitrary = examples.relabelled(_coin_for_each_type(examples, "label", seed))
    if _can_train(arbitrary):
        scores = cross_fit(arbitrary, features, kind).held_out[:, 0]
        found["random labels for each token type"] = arbitrary.auc(scores)

    folder = examples.run.path / RANDOM_READER
    if folder.exists() and (run := Run(folder)).game_ids == examples.run.game_ids:
        untrained = gather_examples(run, examples.target, examples.pooling, seed)
        scores = cross_fit(untrained, untrained.activations(layer), kind).held_out[:, 0]
        found["random-weight reader"] = untrained.auc(scores)
    return found


def _coin_for_each_type(examples: Examples, purpose: str, seed: int) -> np.ndarray:
    texts = examples.spans["text"]
    return texts.map(
        {text: derive_seed(purpose, seed, text) % 2 == 0 for text in set(texts)}
    ).to_numpy(bool)


def _can_train(examples: Examples) -> bool:
    """Three folds with each class leave one in every inner fit."""
    sides = examples.labels, ~examples.labels
    return all(len(set(examples.folds[examples.usable & side])) >= 3 for side in sides)
