"""Activation patching: which places carry the answer?"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, InstanceOf, field_validator

from selfrec.analyses.base import BaseAnalysis, SavingOptions, function_of
from selfrec.analyses.causal.spec import ABOUT_SCORE
from selfrec.analyses.patch.spec import PatchSpec
from selfrec.core.analysis import PlannedRun
from selfrec.core.layers import choose_layers
from selfrec.core.messages import Contrast
from selfrec.core.spec import INCIDENTAL, PYTHON_ONLY, Flag, RunLike

if TYPE_CHECKING:
    from selfrec.core.summary import Statement
    from selfrec.results import Result
    from selfrec.run import Run


class PatchAnalysis(PatchSpec, BaseAnalysis, SavingOptions):
    """Replace activations with those of a counterfactual, or ablate them, and watch the answer."""

    name = "patch"
    title = "Patching"
    introduction = (
        "One place's activations are replaced, by default with those of the same game with its "
        f"sources swapped. An effect is how much of the score moves with them. {ABOUT_SCORE}"
    )
    procedure = "patched activations between games and their counterfactuals"
    printed = ("score", "largest")
    passes = 12
    order = 60

    run: Annotated[RunLike | None, Flag(metavar="[RUN]", is_argument=True), INCIDENTAL] = Field(
        default=None, kw_only=False
    )
    """A run, or its folder. With none, give `contrasts` and `model`."""
    contrasts: Annotated[
        InstanceOf[Contrast] | InstanceOf[Iterable[Contrast]] | None, PYTHON_ONLY
    ] = Field(default=None, kw_only=False)
    """From `selfrec.contrast` or `run.counterfactual`. By default, each game's usual one."""

    @field_validator("run", mode="before")
    @classmethod
    def _is_no_contrast(cls, run: Any) -> Any:
        if isinstance(run, Contrast | list):
            raise ValueError("The first argument is a run. For prompts, use `patch(contrasts=...)`")
        return run

    def check(self, run: PlannedRun) -> None:
        run.require_contrasts(self.name)
        choose_layers(self.layers, run.model_layers)

    def open(self) -> list["Run"]:
        from selfrec.run import open_run

        return [] if self.run is None else [open_run(self.run)]

    def analyse(self, run: "Run | None" = None) -> "Result":
        from selfrec.analyses.patch.run import patch

        return patch(run, self.contrasts, self)

    @classmethod
    def summarise(cls, result: "Result") -> Iterable["Statement"]:
        from selfrec.analyses.patch.summary import summarise

        return summarise(result)


patch = function_of(PatchAnalysis)
