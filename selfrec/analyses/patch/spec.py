"""The options of `patch`."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self, cast

from pydantic import AfterValidator, Field, PlainValidator, TypeAdapter, model_validator

from selfrec.analyses.base import ReaderOptions
from selfrec.analyses.causal.spec import MOST_GAMES, Sites
from selfrec.core.places import COMPONENTS, Component, Place
from selfrec.core.spec import COMMAS, PYTHON_ONLY, Layers
from selfrec.models.options import BatchOptions

Patchable = Literal[Component, "q", "k", "v", "pattern"]
Replacement = Literal["counterfactual", "zero", "mean", "resample"]
BY_HEAD = ("head", "q", "k", "v", "pattern")
POSITIONS = ("position", "from_end")
"""The columns that name one token."""
Columns = Annotated[
    Sequence[str] | None, COMMAS, AfterValidator(lambda by: by and tuple(filter(None, by)))
]


class Receiver(NamedTuple):
    """Where a path ends, as a user gives it."""

    input: Literal["q", "k", "v", "mlp"]
    layer: int
    head: int | None = None

    @property
    def place(self) -> Place:
        return Place("mlp" if self.head is None else "head", self.layer, self.head)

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


class PatchSpec(BatchOptions, ReaderOptions):
    component: Patchable = "residual"
    """`residual`, `attention` or `mlp`; or for each head its output (`head`), its `q`, `k` or `v`,
    or its `pattern`."""
    sites: Sites = None
    """Which tokens, by the original's columns, such as `role` or `position`. By default all, but
    for `head`, `q` and `pattern` the answer position."""
    by: Columns = None
    """Tokens that agree in these columns are patched together, and make one cell. By default `role`
    for games and `position` for prompts. Keys, values and paths take all tokens together, unless
    you give `sites`."""
    layers: Layers = None
    """Such as `embed,0,10-12`. By default all, but an exact sweep over a game takes 8, evenly
    spaced, unless it is by head or along paths."""
    heads: Annotated[Sequence[int] | None, COMMAS] = Field(default=None, min_length=1)
    """Which of each layer's heads, such as `0,3`. By default, all."""
    receivers: Annotated[Sequence[tuple[Any, ...]] | str | None, PlainValidator(_receivers)] = None
    """Patch only the paths to these. Each is an input of a head, such as `("q", 9, 6)` or `q.9.6`
    for the query of head 6 in block 9, or an MLP, such as `("mlp", 9)`. `output` takes the paths
    straight to the logits. Other heads are held as they were; MLPs and norms are computed again."""
    direction: Literal["both", "noising", "denoising"] = "both"
    """`noising` patches the original, `denoising` the counterfactual. Or `both`."""
    replace_with: Replacement | Callable[..., Any] = "counterfactual"
    """`counterfactual` takes the values of the pair's other side. `zero`, `mean` (over all the
    prompts) and `resample` (from another pair) ablate. In Python it can be a function of a cell's
    own values, the other side's (both `[token, width]`) and its place, which returns new ones."""
    method: Literal["exact", "attribution"] = "exact"
    """`exact`, or `attribution`: an estimate from gradients, to shortlist cells."""
    steps: int | None = Field(default=None, ge=0, le=1000)
    """Attribution averages the gradient over this many points between the two sides' residual
    streams. With 0 it takes the gradient at the patched side. By default, 4 for the residual stream
    and otherwise 0."""
    metric: Annotated[Callable[..., Any] | None, PYTHON_ONLY] = None
    """A `Probe`, or a function of the answer position's logits and the contrast. By default, the
    logit difference."""
    games: int = Field(default=16, ge=1, le=MOST_GAMES)
    """How many of the run's games to use, unless you give `contrasts`."""
    seed: int = 0
    """Decides what `resample` draws."""

    @property
    def path_ends(self) -> tuple[Receiver, ...]:
        """The `receivers` that are heads or MLPs."""
        return () if self.receivers in (None, "output") else cast(Any, self.receivers)

    @property
    def by_token(self) -> bool:
        return bool(set(self.by or ()) & set(POSITIONS))

    @property
    def swaps(self) -> bool:
        """Whether the two sides of a pair exchange values."""
        return self.replace_with == "counterfactual"

    @property
    def ablates(self) -> bool:
        """If not, a token's new value needs its partner on the pair's other side."""
        return not (self.swaps or callable(self.replace_with))

    @property
    def sides(self) -> tuple[int, ...]:
        """Which are patched: 0 is the original, and 1 the counterfactual."""
        return {"both": (0, 1), "noising": (0,), "denoising": (1,)}[self.direction]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.heads is not None and self.component not in BY_HEAD:
            raise ValueError("`heads` needs `component='head'`, or q, k, v or pattern.")
        if self.direction == "denoising" and self.ablates:
            raise ValueError("Denoising restores the original's values, so it cannot ablate.")
        if self.receivers and self.component not in COMPONENTS:
            raise ValueError(f"A path starts at one of: {', '.join(COMPONENTS)}. Set `component`.")
        if self.steps is not None and self.method != "attribution":
            raise ValueError("`steps` needs `method='attribution'`.")
        if self.method == "attribution" and not self.swaps:
            if self.component == "residual":
                raise ValueError(
                    "With this `replace_with`, the residual stream needs `method='exact'`."
                )
            if self.steps:
                raise ValueError(
                    "`steps` lead to the counterfactual, so this `replace_with` takes none."
                )
        if self.receivers and self.method != "exact":
            raise ValueError("Paths are patched exactly, so `receivers` needs `method='exact'`.")
        return self
