"""The user's own view of activations, such as an SAE's encoder."""

from collections.abc import Sequence

import torch
from torch import Tensor

from selfrec.analyses.probe.spec import Features
from selfrec.core.errors import UsageError
from selfrec.core.layers import Layer
from selfrec.core.places import Place
from selfrec.core.seeds import derive_rng, digest
from selfrec.run import Run

_TRIAL_ROWS = 256


@torch.no_grad()
def apply_features(features: Features | None, activations: Tensor, layer: Layer) -> Tensor:
    """Float32 `[token, feature]` on the CPU."""
    if features is None:
        return activations
    given = features(activations.clone(), layer)
    try:
        found = torch.as_tensor(given).detach().to_dense().to("cpu", torch.float32)
    except (RuntimeError, TypeError, ValueError):
        raise UsageError(f"`features` must return a tensor, not {type(given).__name__}.") from None
    if found.ndim != 2 or len(found) != len(activations) or not found.shape[1]:
        raise UsageError(
            f"`features` got {list(activations.shape)} at layer {layer} and returned "
            f"{list(found.shape)}. It must return [token, feature], with the same tokens."
        )
    if not found.isfinite().all():
        raise UsageError(f"`features` returned values that are not finite at layer {layer}.")
    return found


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
