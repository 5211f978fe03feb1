"""Telling rounding error from a fault, when two readings of the same tokens differ."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from selfrec.models.bridged import BridgedModel
from selfrec.models.hooks import residual_hook

Values = Mapping[str, Tensor]
"""Activations `[token, d_model]` or log-probabilities `[token]`, by a name for messages."""

# For each precision: its unit roundoff, and the gap that is always put down to rounding.
_PRECISIONS = {"float32": (2**-24, 1e-3), "float16": (2**-11, 1e-2), "bfloat16": (2**-8, 5e-2)}
# Logits are about this large, so a gap in nats is this many times the stream's relative gap.
_NATS = 10
# A block rounds many times, and we simulate that with one injection of noise.
_MARGIN = 4


@dataclass(frozen=True)
class Gap:
    where: str
    size: float
    """As a share of a vector's norm, or in tens of nats."""
    allowed: float

    @property
    def is_fault(self) -> bool:
        return not self.size <= self.allowed

    def __str__(self) -> str:
        return f"a gap of {self.size:.1e} in {self.where} (rounding explains {self.allowed:.1e})"


def compare(model: BridgedModel, found: Values, read: Callable[[], Values], *also: str) -> Gap:
    """The first gap between `found` and `read()` that rounding cannot explain, or the largest.

    Some models magnify rounding. So before a gap is called a fault, `read` runs again with noise
    of rounding's size after each block, which shows how far rounding alone moves this model.
    `also` names any other precision that the values were computed in.
    """
    precision, expected = max([model.precision, *also], key=_PRECISIONS.__getitem__), read()
    unit, allowed = _PRECISIONS[precision]
    # A fault in masks, positions or weights moves most tokens. Coarse rounding moves a few far,
    # and at any precision it can send a token to another expert.
    quantile = 0.5 if model.has_experts else 1.0 if precision == "float32" else 0.9

    def gaps_of(values: Values) -> list[Gap]:
        return [Gap(n, _distance(values[n], expected[n], quantile), allowed) for n in expected]

    gaps = gaps_of(found)
    # A model that is not deterministic would pass its randomness off as rounding.
    if any(gap.is_fault for gap in gaps) and not any(gap.is_fault for gap in gaps_of(read())):
        generator = torch.Generator().manual_seed(0)

        def add_noise(stream: Tensor) -> Tensor:
            noise = torch.randn(stream.shape, generator=generator).to(stream.device)
            return (stream * (1 + unit * noise)).to(stream.dtype)

        with model.our_hooks((residual_hook(layer), add_noise) for layer in model.layers):
            floors = gaps_of(read())
        gaps = [
            Gap(gap.where, gap.size, max(allowed, _MARGIN * floor.size))
            for gap, floor in zip(gaps, floors, strict=True)
        ]
    return next((gap for gap in gaps if gap.is_fault), max(gaps, key=lambda gap: gap.size))


def _distance(found: Tensor, expected: Tensor, quantile: float) -> float:
    found, expected = found.float().cpu(), expected.float().cpu()
    if expected.ndim == 1:
        each = (found - expected).abs().where(found != expected, 0) / _NATS
    else:
        each = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)
    return float(each.quantile(quantile)) if len(each) else 0.0
