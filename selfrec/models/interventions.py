"""Changes to a model's activations, as data."""

import math
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from typing import Any, Literal, TypedDict, Unpack

import torch
from einops import rearrange
from pydantic import BaseModel, ConfigDict, Field

from selfrec.core.arguments import checked, conform_each
from selfrec.core.errors import UsageError
from selfrec.core.layers import Layer
from selfrec.core.messages import Label
from selfrec.core.places import Component, Place
from selfrec.models.chat.encoding import Encoding
from selfrec.models.hooks import Hook, hook_name

Floats = tuple[float, ...]


class SiteFields(TypedDict, total=False):
    role: str | None
    source: int | str | None
    turn: int | None
    is_self: bool | None


class Dose(BaseModel):
    """A strength, and the sites that get it. An empty field matches any site.

    These are the fields that are known while a game is still being played.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    strength: float = 1.0
    role: str | None = None
    source: int | str | None = None
    turn: int | None = None
    is_self: bool | None = None

    @property
    def sites(self) -> dict[str, Any]:
        return {n: v for n, v in vars(self).items() if n != "strength" and v is not None}

    def matches(self, columns: dict[str, Any]) -> bool:
        return all(columns[name] == value for name, value in self.sites.items())


class Intervention(BaseModel):
    """At the dosed sites of one place, `x` becomes `x + strength * (x @ read + offset) * write`.

    Adding a direction, ablating it and erasing a two-class concept all have this form.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    layer: Layer
    operation: Literal["add", "ablate", "erase"]
    doses: tuple[Dose, ...]
    write: Floats
    read: Floats | None = None
    offset: float = 1.0
    # Left out where they are the defaults, as they are in the runs of format version 1.
    component: Component = Field(default="residual", exclude_if=lambda name: name == "residual")
    head: int | None = Field(default=None, exclude_if=lambda head: head is None)

    @property
    def place(self) -> Place:
        return Place(self.component, self.layer, self.head)

    @classmethod
    @checked
    def adding(
        cls,
        direction: Iterable[float],
        layer: Layer,
        strength: float = 1.0,
        *,
        component: Component = "residual",
        head: int | None = None,
        **sites: Unpack[SiteFields],
    ) -> "Intervention":
        """Add a vector at the sites that match all that is given. With nothing given, at all sites.

        Args:
            direction: As wide as the place that it is added to.
            layer: A block's number, or "embed".
            strength: What the vector is multiplied by.
            component: "residual", or the output of the block's "attention", "mlp" or "head".
            head: With `component="head"`, which one. Without it, `direction` spans them all.
            role: Such as `mirror`, `move` or `reasoning`.
            source: Where the text is shown, such as 1 or 2 in Mirror.
            turn: From 1.
            is_self: Whether the player wrote the text.
        """
        if unknown := set(sites) - set(Dose.model_fields):
            raise UsageError(f"Play knows role, source, turn and is_self, not {min(unknown)}.")
        doses = (Dose(strength=strength, **conform_each(sites, SiteFields)),)
        place, write = Place(component, layer, head), _vector(direction)
        return cls(**asdict(place), operation="add", doses=doses, write=write)

    @checked
    def scaled(self, factor: float) -> "Intervention":
        """The same, stronger or weaker.

        Args:
            factor: What every strength is multiplied by.
        """
        doses = (d.model_copy(update={"strength": d.strength * factor}) for d in self.doses)
        return self.model_copy(update={"doses": tuple(doses)})

    def strength_at(self, label: Label) -> float:
        columns = label.as_columns()
        return sum(dose.strength for dose in self.doses if dose.matches(columns))

    def strengths(self, encoding: Encoding) -> dict[int, float]:
        """The strength at each position that it touches."""
        found = {}
        for span in encoding.spans:
            if strength := self.strength_at(span.label):
                found.update(dict.fromkeys(span.positions, strength))
        return found

    def apply(self, value: torch.Tensor, strengths: torch.Tensor) -> torch.Tensor:
        """`value` is what its hook sees, and `strengths` has one number for each token of it."""
        tokens = value.flatten(strengths.ndim)
        if self.head is None:
            return self.moved(tokens, strengths).reshape(value.shape)
        heads = rearrange(tokens, "... (head width) -> head ... width", width=len(self.write))
        heads = heads.clone()
        heads[self.head] = self.moved(heads[self.head], strengths)
        return rearrange(heads, "head ... width -> ... (head width)").reshape(value.shape)

    def moved(self, stream: torch.Tensor, strengths: torch.Tensor) -> torch.Tensor:
        """For activations of its own place alone, which are as wide as `write`."""
        amount = strengths.to(stream.device, torch.float32)
        level: torch.Tensor | float = self.offset
        if self.read is not None:
            level = stream.float() @ amount.new_tensor(self.read) + self.offset
        change = (amount * level)[..., None] * amount.new_tensor(self.write)
        return (stream + change).to(stream.dtype)

    def hook(self, strengths: list[list[float]]) -> tuple[str, Hook]:
        """For one pass, given the strength at each of its rows' tokens."""
        name = hook_name(self.component, self.layer)
        return name, partial(self.apply, strengths=torch.tensor(strengths))


def _vector(direction: Iterable[float]) -> Floats:
    try:
        values = tuple(map(float, direction))
    except (TypeError, ValueError):
        raise UsageError("`direction` must be one vector of numbers, with no other axis.") from None
    if not all(map(math.isfinite, values)):
        raise UsageError("`direction` holds a value that is not finite.")
    return values
