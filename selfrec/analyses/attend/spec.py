"""The options of `attend`."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from selfrec.analyses.base import ReaderOptions
from selfrec.analyses.causal.spec import MOST_GAMES
from selfrec.core.selection import CONDITIONS, Selection
from selfrec.core.spec import COMMAS, PYTHON_ONLY, Layers
from selfrec.models.options import BatchOptions

RankBy = Literal["marker", "author"]
TOP, RANDOM = "top-ranked", "random (median)"
"""The sets of heads that are knocked out, as the table names them."""
_KEYS = {"marker": "markers", "author": "own tokens"}


def cut_labels(whose: str, focus: str) -> tuple[str, str]:
    """The rows of `edges` for the `top` heads or `all`: the cut to the keys, and its control."""
    return f"{whose} heads to {_KEYS.get(focus, 'keys')}", f"{whose} heads to others"


def _layer_and_head(head: Any) -> Any:
    if isinstance(head, str) and head.count(".") != 1:
        raise ValueError("Give each head as LAYER.HEAD, such as 9.3")
    return head.split(".") if isinstance(head, str) else head


LayerAndHead = Annotated[tuple[int, int], BeforeValidator(_layer_and_head)]
"""How a user gives a head: `(9, 3)` or `9.3`."""


class AttendSpec(BatchOptions, ReaderOptions):
    focus: RankBy | None = None
    """Rank by attention to a `marker`, or to the model's own tokens (`author`). By default the
    first, if the run has enough markers."""
    queries: Annotated[Selection | None, CONDITIONS] = None
    """The sites to look from, by their columns, such as `role`. By default, the answer position."""
    keys: Annotated[Selection | None, CONDITIONS] = None
    """The sites to look at, in place of a `focus`. With `queries` alone they are the markers, if
    the run has any, and else the model's own tokens."""
    marker_rule: Annotated[Callable[[str], bool] | None, PYTHON_ONLY] = None
    """Mirror: says whether a token is a marker, in place of the rule that the run was played with.
    Planted text stays a marker."""
    top: int = Field(default=4, ge=1)
    """How many of the best heads to knock out, at most."""
    heads: Annotated[Sequence[LayerAndHead] | None, COMMAS] = Field(default=None, min_length=1)
    """Heads to knock out in place of the best, each a layer and a head, such as `9.3,12.0`."""
    layers: Layers = None
    """The blocks whose heads are ranked, such as `0,10-12`. By default, all."""
    games: int = Field(default=64, ge=4, le=MOST_GAMES)
    """At most this many are read, half to rank on and half to test."""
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
