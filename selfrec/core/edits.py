"""Edits of a model's activations, as plain data that requests and transcripts carry."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from selfrec.core.arguments import checked
from selfrec.core.errors import UsageError
from selfrec.core.layers import Layer
from selfrec.core.places import Component, Place

Floats = tuple[float, ...]


class Dose(BaseModel):
    """A strength, and the sites that get it. A field that is None matches any site.

    Sites are chosen by the parts of their label that are known while a game is being played.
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

    def matches(self, columns: Mapping[str, Any]) -> bool:
        return all(columns[name] == value for name, value in self.sites.items())


class Intervention(BaseModel):
    """An edit of one place's activations, at the sites that its doses match.

    There `x` becomes `x + strength * (x @ read + offset) * write`. Adding a direction, ablating it
    and erasing a two-class concept all have this form.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    layer: Layer
    operation: Literal["add", "ablate", "erase"]
    doses: tuple[Dose, ...]
    write: Floats
    read: Floats | None = None
    offset: float = 1.0
    # Their defaults are left out of the JSON, which is part of a stored run's identity.
    component: Component = Field(default="residual", exclude_if=lambda name: name == "residual")
    head: int | None = Field(default=None, exclude_if=lambda head: head is None)

    def __hash__(self) -> int:
        # The cache hashes it for every edited token, and a whole vector would be slow.
        return hash((self.layer, self.write[:16]))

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
        role: str | None = None,
        source: int | str | None = None,
        turn: int | None = None,
        is_self: bool | None = None,
    ) -> "Intervention":
        """Add a vector at the sites that match all that is given. With nothing given, at all sites.

        Args:
            direction: As wide as the place that it is added to.
            layer: A block's number, or "embed".
            strength: What the vector is multiplied by.
            component: "residual", or the output of the block's "attention", "mlp" or "head".
            head: With `component="head"`, which one. Without it, `direction` spans them all.
            role: Such as `mirror`, `move` or `reasoning`. In `generate`, `prompt` or `reply`.
            source: Where the text is shown, such as 1 or 2 in Mirror.
            turn: From 1.
            is_self: Whether the player wrote the text.
        """
        doses = (Dose(strength=strength, role=role, source=source, turn=turn, is_self=is_self),)
        place, write = Place(component, layer, head), _vector(direction)
        return cls(**asdict(place), operation="add", doses=doses, write=write)

    @checked
    def scaled(self, factor: float) -> "Intervention":
        """The same edit, stronger or weaker.

        Args:
            factor: What every strength is multiplied by.
        """
        doses = (d.model_copy(update={"strength": d.strength * factor}) for d in self.doses)
        return self.model_copy(update={"doses": tuple(doses)})

    def tells_authors(self, roles: Collection[str]) -> bool:
        """Whether it chooses sites by who wrote them, given the roles of the authors' sites."""
        return any(
            dose.is_self is not None or (dose.role and dose.role in roles) for dose in self.doses
        )

    def strength_at(self, columns: Mapping[str, Any]) -> float:
        """The sum of the doses that match a site, given the columns of its label."""
        return sum(dose.strength for dose in self.doses if dose.matches(columns))

    def require_sites(self, possible: Sequence[Mapping[str, Any]], name: str) -> None:
        """Refuse a dose that matches none of these sites, each given as its label's columns."""
        if not self.doses:
            raise UsageError(f"{name} would do nothing: it has no doses.")
        for dose in self.doses:
            left, met = possible, ""
            for column, value in dose.sites.items():
                values = dict.fromkeys(site[column] for site in left)
                if value not in values:
                    choices = ", ".join(repr(known) for known in values if known is not None)
                    advice = f"Choose from: {choices}." if choices else f"They have no {column}."
                    raise UsageError(
                        f"{name} would do nothing: no site{met} has {column}={value!r}. {advice}"
                    )
                left = [site for site in left if site[column] == value]
                met += f"{' and' if met else ' with'} {column}={value!r}"


Edit = Intervention
"""What a request or a transcript carries. Users give one to a whole seat as an `Intervention`."""

TokenEdits = tuple[tuple[Edit, float], ...]
"""The edits that act on one token, in order, each with its strength there."""


def _vector(direction: Iterable[float]) -> Floats:
    try:
        values = tuple(map(float, direction))
    except (TypeError, ValueError):
        raise UsageError("`direction` must be one vector of numbers, with no other axis.") from None
    if not all(map(math.isfinite, values)):
        raise UsageError("`direction` holds a value that is not finite.")
    return values
