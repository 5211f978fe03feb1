"""The options of `trace`."""

from typing import Annotated, Literal

from pydantic import Field

from selfrec.analyses.base import ReaderOptions
from selfrec.core.spec import INCIDENTAL
from selfrec.models.options import BatchOptions, ModelLike


class TraceSpec(BatchOptions, ReaderOptions):
    before: Literal["guess", "move"] | None = None
    """Which reasoning to read: that before each `guess`, or before each `move`. By default the
    guesses', if the run has any."""
    games: int | None = Field(default=None, ge=1)
    """At most this many, the first by id. By default, all."""
    margin: float = Field(default=1.0, gt=0, le=100)
    """An answer is settled once its log-odds stay this far on their final side."""
    blocked: int = Field(default=4, ge=0)
    """In this many traces, attention to each sentence is blocked in turn."""
    resampled: int = Field(default=2, ge=0)
    """In this many traces, the model thinks on again from before and after the largest jumps."""
    jumps: int = Field(default=2, ge=1, le=10_000)
    """How many sentences of such a trace are resampled: those that move the lean most."""
    samples: int = Field(default=16, ge=4, le=10_000, multiple_of=2)
    """How often it thinks on from each of those places."""
    seed: int = 0
    """Decides the samples, the swapped turns and the probe's folds."""
    budget: Annotated[int | None, Field(ge=0), INCIDENTAL] = None
    """The most tokens that this call may read and write. The same call again does the rest. With
    0 it only says what it would cost."""
    model: Annotated[ModelLike | None, INCIDENTAL] = None
    """The run's reader, if it is already loaded or its folder has moved. For a hosted model's run,
    the local model that reads its reasoning."""
