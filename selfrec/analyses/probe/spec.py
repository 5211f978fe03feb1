"""The options of `probe`, `transfer` and `compare`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, model_validator

from selfrec.core.layers import Layer
from selfrec.core.selection import Target
from selfrec.core.spec import Layers, PlacedSpec

if TYPE_CHECKING:
    from torch import Tensor

Kind = Literal["ridge", "mass-mean", "logistic"]
Effect = Literal["decodable", "beyond_surface"]
Pooling = Literal["first", "last", "mean"]
Features = Callable[["Tensor", Layer], "Tensor"]
"""From activations `[token, width]` and their layer to `[token, feature]`."""
MOST_PERMUTATIONS = 9999


class TransferSpec(PlacedSpec):
    target: str | Target | None = None
    """What to tell apart. Mirror: author, guess or marker. [default: the game's first]"""
    kind: Kind = "ridge"
    """ridge, mass-mean or logistic."""
    pooling: Pooling = "last"
    """Which of a span's tokens: first, last or mean."""
    layers: Layers = None
    """Such as embed,0,10-12. [default: all]"""
    seed: int = 0
    """Decides the folds and every other draw."""
    estimator: Any = Field(default=None, exclude=True)
    features: Callable[..., Any] | None = Field(default=None, exclude=True)

    @model_validator(mode="after")
    def _one_learner(self) -> Self:
        if self.estimator is not None and self.kind != "ridge":
            raise ValueError("`estimator` takes the place of `kind`. Give one of them.")
        return self


class ProbeSpec(TransferSpec):
    permutations: int = Field(199, ge=19, le=MOST_PERMUTATIONS)
    """How often labels are dealt again. A later attempt gets more if its correction needs them."""


class CompareSpec(ProbeSpec):
    effect: Effect = "decodable"
    """decodable, the probe's AUC, or beyond_surface, what it adds to the words."""
