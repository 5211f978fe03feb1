"""The options of `patch` and `steer`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FiniteFloat,
    TypeAdapter,
    model_validator,
)

from selfrec.core.places import COMPONENTS, Component
from selfrec.core.spec import COMMAS, Layers, PlacedSpec, Spec

Patchable = Literal[Component, "q", "k", "v", "pattern"]
BY_HEAD = ("head", "q", "k", "v", "pattern")
Direction = Literal["both", "noising", "denoising"]
ReplaceWith = Literal["counterfactual", "zero", "mean", "resample"]
Method = Literal["exact", "attribution"]
Operation = Literal["add", "ablate", "erase"]

MOST_GAMES = 100_000
LEAST_TEST_GROUPS = 5
"""With fewer, no sign test can reach 0.05."""


def _listed(sites: Mapping[str, Any]) -> dict[str, list[Any]]:
    """One form for each selection, so that a repeated call is known for the same one."""

    def values(wanted: Any) -> list[Any]:
        is_one = isinstance(wanted, str) or not isinstance(wanted, Iterable)
        return sorted([wanted] if is_one else wanted, key=str)

    return {column: values(wanted) for column, wanted in sites.items()}


Sites = Annotated[Mapping[str, Any], AfterValidator(_listed)]


Columns = Annotated[tuple[str, ...], COMMAS, AfterValidator(lambda by: tuple(filter(None, by)))]


class Receiver(NamedTuple):
    """Where a path ends."""

    input: Literal["q", "k", "v", "mlp"]
    layer: int
    head: int | None = None

    def __str__(self) -> str:
        return ".".join(str(part) for part in self if part is not None)


def _receivers(given: Any) -> Any:
    """In one order, from tuples or from text such as `q.9.6,mlp.10`."""
    if given is None or given == "output":
        return given
    try:
        listed = given.split(",") if isinstance(given, str) else given
        each = [item.strip().split(".") if isinstance(item, str) else item for item in listed]
        found = TypeAdapter(set[Receiver]).validate_python(each)
    except (TypeError, ValueError):
        found = set()
    if not found or any((one.head is None) != (one.input == "mlp") for one in found):
        raise ValueError(
            "Give 'output', or a list of heads' inputs (q, k or v) and MLPs, such as "
            "[('q', 9, 6), ('mlp', 10)] or q.9.6,mlp.10"
        )
    return tuple(sorted(found))


class PatchSpec(Spec):
    component: Patchable = "residual"
    """residual, attention or mlp; or for each head: head (its output), q, k, v or pattern."""
    sites: Sites | None = None
    by: Columns | None = None
    """The site columns that make a cell, such as role,turn or position. [default: role]"""
    layers: Layers = None
    """Such as embed,0,10-12. [default: 8, evenly spaced; all for heads, paths and attribution]"""
    heads: Annotated[tuple[int, ...], COMMAS] | None = None
    """Such as 0,3. [default: all]"""
    receivers: Annotated[
        tuple[Receiver, ...] | Literal["output"] | None, BeforeValidator(_receivers)
    ] = None
    """Patch only the paths to these: output, or INPUT.LAYER.HEAD, such as q.9.6,v.8.1,mlp.10."""
    direction: Direction = "both"
    """noising patches the original, denoising the counterfactual. Or both."""
    replace_with: ReplaceWith = "counterfactual"
    """counterfactual, or an ablation: zero, mean or resample."""
    method: Method = "exact"
    """exact, or attribution for a wide sweep."""
    steps: int | None = Field(None, ge=0, le=1000)
    """Attribution's steps of integrated gradients. [default: 4 for residual, else 0]"""
    metric: Callable[..., Any] | None = None
    games: int = Field(16, ge=1, le=MOST_GAMES)
    """How many of the run's games to use."""
    seed: int = 0
    """Decides what resample draws."""

    @property
    def swaps(self) -> bool:
        """Whether the two sides of a pair exchange values, or else are ablated."""
        return self.replace_with == "counterfactual"

    @property
    def sides(self) -> tuple[int, ...]:
        """Which are patched: 0 is the original, and 1 the counterfactual."""
        return {"both": (0, 1), "noising": (0,), "denoising": (1,)}[self.direction]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.heads is not None and self.component not in BY_HEAD:
            raise ValueError("`heads` needs `component='head'`, or q, k, v or pattern.")
        if self.direction == "denoising" and not self.swaps:
            raise ValueError("Denoising restores the original's values, so it cannot ablate.")
        if self.receivers and self.component not in COMPONENTS:
            raise ValueError(f"A path starts at one of: {', '.join(COMPONENTS)}. Set `component`.")
        if self.steps is not None and self.method != "attribution":
            raise ValueError("`steps` needs `method='attribution'`.")
        if self.method == "attribution" and not self.swaps:
            if self.component == "residual":
                raise ValueError("No gradient foretells ablating the stream. Use `method='exact'`.")
            if self.steps:
                raise ValueError("`steps` lead to the counterfactual, so an ablation takes none.")
        if self.receivers and self.method != "exact":
            raise ValueError("Paths are patched exactly, so `receivers` needs `method='exact'`.")
        return self


class SteerSpec(PlacedSpec):
    operation: Operation | None = None
    """add, ablate or erase. [default: the best on the choosing half]"""
    sites: Sites | None = None
    layers: Layers = None
    """The layers to choose among, such as embed,0,10-12. [default: 6, evenly spaced]"""
    probe: Any = None
    strengths: Annotated[tuple[FiniteFloat, ...], COMMAS] = (-1, 0.5, 1, 2)
    """The doses to show. The one that is tested is chosen from 1 and those above it."""
    placebos: int = Field(5, ge=1, le=100)
    """Directions of each kind of placebo."""
    games: int | None = Field(None, ge=2 * LEAST_TEST_GROUPS, le=MOST_GAMES)
    """At most this many: half to choose on and half to test. [default: test on half the run]"""
    seed: int = 0
    """Decides the halves and the placebos."""
