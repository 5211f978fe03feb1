"""The classes that an analysis subclasses, and the options that several analyses share.

Declarations are read by `--help`, so whatever is slow to import is imported where it is used.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ParamSpec, Protocol, Self, TypeVar

from pydantic import Field, PrivateAttr, model_validator

from selfrec.core.analysis import Analysis
from selfrec.core.calls import Call
from selfrec.core.findings import Findings
from selfrec.core.places import Component
from selfrec.core.spec import (
    COMMAS,
    INCIDENTAL,
    PYTHON_ONLY,
    RunArgument,
    RunsArgument,
    Spec,
    takes,
)
from selfrec.models.options import ModelLike, ReloadingOptions

if TYPE_CHECKING:
    from selfrec.models.model import HookedModel
    from selfrec.results import Result
    from selfrec.run import Run

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)


class PlaceOptions(Spec):
    """Of an analysis that goes through the places that a run kept."""

    component: Component = "residual"
    """`residual`, or one that the run kept: `attention`, `mlp` or `head`."""
    heads: Annotated[Sequence[int] | None, COMMAS] = None
    """With the component `head`, which heads of each layer, such as `0,3`. By default, all. They
    are taken one by one, and the choice among them is allowed for, as among layers."""

    @model_validator(mode="after")
    def _heads_have_their_component(self) -> Self:
        if self.heads is not None and (self.component != "head" or not self.heads):
            raise ValueError('`heads` needs `component="head"`, and one head or more.')
        return self


class ReaderOptions(ReloadingOptions):
    """Of an analysis that runs the run's model again."""

    model: Annotated[ModelLike | None, INCIDENTAL] = None
    """The run's reader, if it is already loaded or its folder has moved."""
    _caution: str | None = PrivateAttr(None)

    def load(self, run: "Run") -> "HookedModel":
        """The run's reader. If it has changed since, the result gets a caution and is not saved."""
        model, self._caution = run.checked_reader(self.model, self)
        return model


class SavingOptions(Spec):
    save: Annotated[bool, INCIDENTAL, PYTHON_ONLY] = True
    """Keep the result with the run, where it counts as an attempt."""


class BaseAnalysis(Analysis):
    """Opens the runs, and saves what `analyse` finds, with the call that found it."""

    def analyse(self, *args: Any, **kwargs: Any) -> Findings:
        """From the opened runs, one argument for each."""
        raise NotImplementedError

    def open(self) -> list["Run"]:
        raise NotImplementedError

    def result(self) -> Any:
        from selfrec.models.torch_state import with_torch_defaults
        from selfrec.results import Result

        runs = self.open()
        found = with_torch_defaults(self.analyse)(*runs)
        if not isinstance(found, Result):
            settings = self.settings(**found.settings)
            found = Result(name=self.name, **vars(replace(found, settings=settings)))
        call = Call.of(self.name, self, [str(run.path) for run in runs])
        return self.restore(self.conclude(replace(found, analysis=self.name, call=call), runs))

    def conclude(self, result: "Result", runs: Sequence["Run"]) -> "Result":
        """Save it with each run. Where their counts of attempts differ, the highest holds."""
        if not (runs and isinstance(self, SavingOptions)):
            return result
        caution = self._caution if isinstance(self, ReaderOptions) else None
        saved = (run.conclude(result, save=self.save, caution=caution) for run in runs)
        return max(saved, key=lambda each: each.attempt)

    @classmethod
    def restore(cls, result: "Result") -> "Result":
        return result


class RunAnalysis(BaseAnalysis, SavingOptions):
    """An analysis of one run."""

    run: RunArgument = Field(kw_only=False)
    """A run, or its folder."""

    def open(self) -> list["Run"]:
        from selfrec.run import open_run

        return [open_run(self.run)]


class RunsAnalysis(BaseAnalysis):
    """An analysis of several runs. Add `SavingOptions` to keep its result with each of them."""

    runs: RunsArgument = Field(kw_only=False)
    """Runs, or their folders."""

    def open(self) -> list["Run"]:
        from selfrec.run import open_runs

        return open_runs(self.runs)


class _Returns(Protocol[R_co]):
    def restore(self, result: Any) -> R_co: ...


def function_of(analysis: Callable[P, _Returns[R_co]]) -> Callable[P, R_co]:
    """The analysis as a function of its runs and options, such as `selfrec.probe`."""
    kind: Any = analysis

    def function(call: Any) -> Any:
        return call.result()

    function.__name__ = function.__qualname__ = kind.name
    function.__module__ = kind.__module__
    function.__annotations__["return"] = kind.restore.__annotations__["return"]
    return takes(kind)(function)
