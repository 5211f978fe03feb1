"""The classes that an analysis subclasses, and the options that several analyses share.

Declarations are read by `--help`, so whatever is slow to import is imported where it is used.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ParamSpec, Protocol, Self, TypeVar

from pydantic import Field, PrivateAttr, model_validator

from selfrec.core.analysis import ANALYSES, Analysis, analyses, main_questions_for
from selfrec.core.calls import Call
from selfrec.core.errors import UsageError
from selfrec.core.findings import ALPHA, Findings, Verdict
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

    def result(self) -> Any:
        from selfrec.models.torch_state import with_torch_defaults
        from selfrec.results import Result
        from selfrec.run import open_runs

        kind, known = type(self), analyses().get(self.name)
        if known is None or (known is not kind and ANALYSES.is_installed(self.name)):
            raise UsageError(
                f"{kind.__name__} has the name of another analysis, or declares one of its "
                "verdicts. Rename it, or the verdict."
            )
        given = (vars(self)[name] for name in self._run_options())
        runs = [run for each in given if each is not None for run in open_runs(each)]
        if self.tests_runs_together():  # Without what any was taught, so that they stay paired.
            new = [run.without(run.taught_to([each.manifest for each in runs])) for run in runs]
        else:
            new = [run.held_out for run in runs]
        if spent := next((run for run in new if run.left_out and not run.game_ids), None):
            found = self._nothing_new(spent, len(runs))
        else:
            found = with_torch_defaults(self.analyse)(*new)
        if not isinstance(found, Result):
            settings = self.settings(**found.settings)
            found = Result(name=self.name, **vars(replace(found, settings=settings)))
        elif isinstance(self, SavingOptions) and not found.settings:
            found = replace(found, settings=self.settings())  # Or all calls would be one attempt.
        call = Call.of(self.name, self, [str(run.path) for run in runs])
        if not kind.__module__.startswith("selfrec."):
            call = call.of_class(kind)
        if not ANALYSES.is_installed(self.name):  # Then it has no command.
            call = call.model_copy(update={"flags": None})
        return self.restore(self.conclude(replace(found, analysis=self.name, call=call), runs))

    def _nothing_new(self, spent: "Run", runs: int) -> Findings:
        """The result for a run that holds only what its model was taught."""
        cause, asked = spent.cautions()[0], main_questions_for(spent.game)
        if not self.questions or (runs > 1 and not self.tests_runs_together()):
            raise UsageError(cause)
        names = [each.name for each in self.questions if each.name in asked or not each.overview]
        return Findings(verdicts=dict.fromkeys(names, Verdict.untested(cause)))

    def conclude(self, result: "Result", runs: Sequence["Run"]) -> "Result":
        """Save it with each run. Where their counts of attempts differ, the highest holds."""
        if not (runs and isinstance(self, SavingOptions)):
            return result
        _require_countable(result)
        caution = self._caution if isinstance(self, ReaderOptions) else None
        saved = (run.conclude(result, save=self.save, caution=caution) for run in runs)
        return max(saved, key=lambda each: each.attempt)

    @classmethod
    def restore(cls, result: "Result") -> "Result":
        return result


def _require_countable(result: "Result") -> None:
    """Refuse what would be saved as another analysis's, or would escape the corrections."""
    if result.name.partition("-")[0] != result.analysis:
        raise UsageError(f"A result of {result.analysis} cannot be named {result.name!r}.")
    for name, verdict in result.verdicts.items():
        is_sound = verdict.answer == "yes" and verdict.p is not None and 0 <= verdict.p <= ALPHA
        if not (is_sound or verdict.answer in ("not_detected", "not_tested")):
            raise UsageError(
                f"The verdict {name} must be not_detected, not_tested, or yes with a p of at most "
                f"{ALPHA}. It is {verdict.answer!r}, with p = {verdict.p}."
            )


class RunAnalysis(BaseAnalysis, SavingOptions):
    """An analysis of one run."""

    run: RunArgument = Field(kw_only=False)
    """A run, or its folder."""


class RunsAnalysis(BaseAnalysis):
    """An analysis of several runs. Add `SavingOptions` to keep its result with each of them."""

    runs: RunsArgument = Field(kw_only=False)
    """Runs, or their folders."""


class _Returns(Protocol[R_co]):
    def restore(self, result: Any) -> R_co: ...


def function_of(analysis: Callable[P, _Returns[R_co]]) -> Callable[P, R_co]:
    """The analysis as a function of its runs and options, such as `selfrec.probe`."""
    kind: Any = analysis

    def function(call: Any) -> Any:
        return call.result()

    function.__name__ = function.__qualname__ = kind.name
    function.__module__ = kind.__module__
    function.__annotations__["return"] = kind.restore.__annotations__.get("return")
    return takes(kind)(function)
