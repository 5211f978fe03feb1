"""The options of `attend` and `lens`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from selfrec.analyses.patch.spec import MOST_GAMES
from selfrec.core.selection import Selection
from selfrec.core.spec import Layers, Spec

RankBy = Literal["marker", "author"]


class AttendSpec(Spec):
    focus: RankBy | None = None
    """Rank heads by marker or author. [default: marker, if the run has enough]"""
    queries: Selection | None = None
    keys: Selection | None = None
    top: int = Field(4, ge=1)
    """How many heads to knock out, at most."""
    heads: tuple[tuple[int, int], ...] | None = Field(None, min_length=1)
    layers: Layers = None
    """The blocks whose heads are ranked, such as 0,10-12. [default: all]"""
    games: int = Field(64, ge=4, le=MOST_GAMES)
    """At most this many: half to rank on and half to test."""
    seed: int = 0
    """Decides the halves and the random heads."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.focus and self.selects_sites:
            raise ValueError("`focus` chooses its own sites, so it takes no `queries` or `keys`")
        return self

    @property
    def selects_sites(self) -> bool:
        return self.queries is not None or self.keys is not None


class LensSpec(Spec):
    layers: Layers = None
    """Such as embed,0,10-12. [default: all]"""
