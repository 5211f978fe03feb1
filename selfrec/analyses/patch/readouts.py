"""The metric of a patch: the logit difference, a probe, or the user's function of the logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from selfrec.analyses.causal.pairs import Pair, Side
from selfrec.analyses.patch.contrast import PromptContrast
from selfrec.analyses.probe.trained import Probe
from selfrec.core.errors import UsageError
from selfrec.core.fingerprints import metric_fingerprint
from selfrec.core.layers import Layer
from selfrec.core.messages import Contrast
from selfrec.core.seeds import digest
from selfrec.core.selection import POOLED, select
from selfrec.examples import find_target
from selfrec.run import Run

Metric = Probe | Callable[[Tensor, Contrast], Tensor | float] | None
"""A function gets the logits `[vocabulary]` at the answer position, and the contrast."""


@dataclass(frozen=True)
class Readout:
    """A metric, and where it reads the stream: after a `layer`, or else before the unembedding."""

    positions: Sequence[int]
    layer: Layer | None
    score: Callable[[Tensor], Tensor]
    """From `[variant, position, d_model]` to `[variant]`."""


def readouts(run: Run | None, pair: Pair, metric: Metric) -> list[Readout]:
    """One for each side."""
    if metric is None:
        _require_options(pair)
    if isinstance(metric, Probe):
        if metric.component != "residual":
            raise UsageError(f"A `metric` reads the residual stream, not {metric.place}.")
        return [_probed(run, pair, side, metric) for side in pair.sides]
    return [_answered(pair.contrast, side, metric) for side in pair.sides]


def metric_name(metric: Metric, contrast: Contrast) -> str:
    if isinstance(metric, Probe):
        return f"score of the probe at layer {metric.layer}"
    if metric is not None:
        return getattr(metric, "__name__", "own metric")
    return "logit difference" if len(contrast.original.options) == 2 else "log-probability"


def identify(metric: Metric) -> str | None:
    """For a result's settings: text that differs between two probes, or two functions."""
    if isinstance(metric, Probe):
        fingerprint = digest([metric.direction.tolist(), metric.bias, metric.pooling])
        return f"probe at layer {metric.layer}, {fingerprint}"
    if metric is None:
        return None
    return f"{getattr(metric, '__name__', 'own metric')}, {metric_fingerprint(metric)}"


def _require_options(pair: Pair) -> None:
    if not (options := pair.contrast.original.options):
        raise UsageError("This contrast has no options to read. Give it some, or give a `metric`.")
    if any(len({tail[0] for tail in side.encoding.tails}) < len(options) for side in pair.sides):
        raise UsageError(
            f"Of the options {options[0]!r} and {options[1]!r}, one's tokens begin the other's, so "
            "no logit tells them apart. End both with a full stop, or choose others."
        )


def _answered(
    contrast: Contrast, side: Side, metric: Callable[[Tensor, Contrast], Tensor | float] | None
) -> Readout:
    def score(hidden: Tensor) -> Tensor:
        if metric is None:
            return torch.cat([side.margin(side.logits(part)) for part in hidden.split(64)])
        rows = (side.logits(row[None, :1])[0, 0] for row in hidden)
        return torch.stack([_one_number(metric(row, contrast)) for row in rows])

    return Readout(side.answering, None, score)


def _one_number(value: object) -> Tensor:
    if isinstance(value, Tensor | Real | np.generic | np.ndarray):
        number = torch.as_tensor(value)
        if number.numel() == 1 and number.isfinite():
            return number.reshape(())
    raise UsageError(f"A metric must return one finite number, not {value!r:.60}.")


def _probed(run: Run | None, pair: Pair, side: Side, probe: Probe) -> Readout:
    """The mean score of the original's positive slots, less that of its negative ones.

    The user's own prompts have no slots, and are read at their last token.
    """
    if isinstance(pair.contrast, PromptContrast):
        return Readout(side.answering[:1], probe.layer, lambda stream: probe(stream)[:, 0])
    if run is None:
        raise UsageError("A probe reads the sites that a run's game names, so give the `run` too.")
    known = [target.name for target in run.game.targets()]
    target = find_target(run, probe.target if probe.target in known else None)
    labels = pair.sides[0].spans
    asked, positive = select(labels, target.where), select(labels, target.positive)
    pooled = POOLED[probe.pooling]
    weights: dict[int, float] = {}
    for sign, members in ((1, asked & positive), (-1, asked & ~positive)):
        for span in side.spans["positions"][members]:
            weights |= {p: sign / len(span[pooled]) / members.sum() for p in span[pooled]}
    if not weights:
        raise UsageError(
            f"Game {pair.contrast.game_id} has no site for a {target.name!r} probe to read. "
            "Pass the contrasts of games that have one."
        )

    def score(stream: Tensor) -> Tensor:
        scores = probe(stream)
        return scores @ scores.new_tensor(list(weights.values()))

    return Readout(list(weights), probe.layer, score)
