"""The options of `steer`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal, get_args

from pydantic import Field, FiniteFloat

from selfrec.analyses.base import PlaceOptions, ReaderOptions
from selfrec.analyses.causal.spec import LEAST_TEST_GROUPS, MOST_GAMES, Sites
from selfrec.core.spec import COMMAS, PYTHON_ONLY, Layers, unimported
from selfrec.models.options import BatchOptions

if TYPE_CHECKING:
    from selfrec.analyses.probe.trained import Probe
else:
    Probe = unimported("Probe", "Probe")

Operation = Literal["add", "ablate", "erase"]
OPERATIONS: tuple[Operation, ...] = get_args(Operation)
PRESET_PLACEBOS = 5
BEATS_READOUTS = "the answer follows it further than random read-outs"


class SteerSpec(BatchOptions, ReaderOptions, PlaceOptions):
    operation: Operation | None = None
    """`add`, `ablate` or `erase`. By default, the best on the choosing half."""
    sites: Sites = None
    """Narrows or moves the intervention, by `role`, `source`, `turn` or `is_self`."""
    layers: Layers = None
    """The layers to choose among, such as `embed,0,10-12`. By default 6, evenly spaced, or the
    probe's."""
    probe: Annotated[Probe | None, PYTHON_ONLY] = None
    """A trained probe, whose direction replaces the difference of the class means. It brings its
    own component and head."""
    strengths: Annotated[Sequence[FiniteFloat], COMMAS] = (-1.0, 0.5, 1.0, 2.0)
    """The doses to show. The one that is tested is chosen from 1 and those above it."""
    placebos: int = Field(default=PRESET_PLACEBOS, ge=1, le=100)
    """How many directions of each kind of placebo."""
    games: int | None = Field(default=None, ge=2 * LEAST_TEST_GROUPS, le=MOST_GAMES)
    """At most this many are read again, half to choose on and half to test. By default, every game
    of the test half is tested."""
    seed: int = 0
    """Decides the halves and the placebos."""
