"""Does a probe's effect differ between two readers of the same games?"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from pydantic import Field

from selfrec.analyses.base import BaseAnalysis, SavingOptions, function_of
from selfrec.analyses.compare.spec import CompareSpec
from selfrec.core.findings import Question
from selfrec.core.spec import RunArgument

if TYPE_CHECKING:
    from selfrec.core.summary import Number
    from selfrec.results import Result
    from selfrec.run import Run


class CompareAnalysis(CompareSpec, BaseAnalysis, SavingOptions):
    """Two readings of the same games: does the probe's effect differ between the readers?

    Both are probed on the same folds, and the test is paired by group of games. The verdict
    `differs` is two-sided. Its estimate is the first reader's effect less the second's.
    """

    name = "compare"
    title = "Two readers"
    introduction = "Two models read the same games, and their probes are compared."
    procedure = "tested, game by game, whether a probe's effect differs between two readers"
    questions = (Question("differs", "Do the two readers differ?", chance=0.0),)
    printed = ("readers",)
    subject = "two readings"
    order = 45

    run_a: RunArgument = Field(kw_only=False)
    """A run, or its folder."""
    run_b: RunArgument = Field(kw_only=False)
    """The same games as another model read them, such as a later checkpoint."""

    def open(self) -> list["Run"]:
        from selfrec.run import open_runs

        return open_runs([self.run_a, self.run_b])

    def analyse(self, *runs: "Run") -> "Result":
        from selfrec.analyses.compare.run import compare

        return compare(runs, self)

    @classmethod
    def cite(cls, result: "Result", verdict: str) -> Iterable["Number"]:
        from selfrec.core.summary import numbers_of

        return numbers_of(result, "readers", "reader", "estimate", "with {}")


compare = function_of(CompareAnalysis)
