"""Where attention heads look, and what knocking them out does."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from selfrec.analyses.attend.spec import AttendSpec
from selfrec.analyses.base import RunAnalysis, function_of
from selfrec.analyses.causal.spec import ABOUT_SCORE
from selfrec.core.analysis import PlannedRun
from selfrec.core.layers import choose_layers

if TYPE_CHECKING:
    from selfrec.core.summary import Statement
    from selfrec.results import Result
    from selfrec.run import Run


class AttendAnalysis(AttendSpec, RunAnalysis):
    """Rank heads on half the games by where they look, and knock them out in the rest."""

    name = "attend"
    title = "Heads"
    introduction = (
        "Attention heads are ranked on half the games by where they look, and tested on the rest. "
        f"Looking is not using, so the top ones are then knocked out. {ABOUT_SCORE}"
    )
    procedure = "measured where attention heads look"
    printed = ("heads", "knockout", "edges")
    passes = 4
    order = 70

    def check(self, run: PlannedRun) -> None:
        choose_layers(self.layers, run.model_layers)

    def analyse(self, run: "Run") -> "Result":
        from selfrec.analyses.attend.run import attend

        return attend(run, self)

    @classmethod
    def summarise(cls, result: "Result") -> Iterable["Statement"]:
        from selfrec.analyses.attend.summary import summarise

        return summarise(result)


attend = function_of(AttendAnalysis)
