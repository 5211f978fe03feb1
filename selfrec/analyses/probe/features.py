"""The user's own view of activations, such as an SAE's encoder."""

from collections.abc import Sequence

import torch

from selfrec.core.errors import UsageError
from selfrec.core.places import Place
from selfrec.core.seeds import derive_rng, digest
from selfrec.examples import Features, apply_features
from selfrec.run import Run

_TRIAL_ROWS = 256


def identify_features(features: Features, run: Run, places: Sequence[Place]) -> str:
    """For a result's settings. By what it returns, since two SAEs share a name and their code."""
    marks = []
    for place in {place.layer: place for place in places}.values():
        rows = run.activations(place.layer, place.component, place.head)[:_TRIAL_ROWS]
        found, again = (apply_features(features, rows, place.layer).double() for _ in range(2))
        if found.shape != again.shape or (found - again).norm() > 1e-4 * found.norm():
            raise UsageError(
                "`features` gave two results for the same activations. Draw or fit what it needs "
                "once, outside the function, and put a network in eval mode."
            )
        mixtures = derive_rng("features").standard_normal((found.shape[1], 3))
        # Few digits, so that another machine's rounding seldom makes a new attempt.
        marks += [f"{size:.3e}" for size in (found @ torch.tensor(mixtures)).norm(dim=0)]
    return f"{getattr(features, '__name__', type(features).__name__)}, {digest(marks)}"
