"""Does a probe's effect, or the spoken answer, differ between two readers of the same games?

`spoken` is not tested if the player wrote its answer freely, since a reader's is read from its
logits, and that alone would make it better. Differences by layer are not corrected for their
number.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from pydantic import Field

from selfrec.analyses.base import BaseAnalysis, SavingOptions, function_of
from selfrec.analyses.compare.spec import CompareSpec
from selfrec.core.analysis import PlannedRun
from selfrec.core.errors import UsageError
from selfrec.core.findings import Findings, Question
from selfrec.core.spec import RunArgument
from selfrec.core.summary import Number, numbers_of

if TYPE_CHECKING:
    from selfrec.run import Run


class CompareAnalysis(CompareSpec, BaseAnalysis, SavingOptions):
    """Two readings of the same games: does the probe's effect, or the spoken answer, differ?

    The readers are two models, or one model before and after a rewrite. Both are probed on the same
    folds, and the test is paired on the groups of games that both can use. The verdict `differs`
    is two-sided. Its estimate is the first reader's effect less the second's.
    """

    name = "compare"
    title = "Two readings"
    introduction = "The same games were read twice, and the probes or the answers are compared."
    procedure = "tested, game by game, whether an effect differs between two readings"
    questions = (Question("differs", "Do the two readings differ?", chance=0.0),)
    printed = ("readers", "spoken")
    subject = "two readings"
    order = 45

    run_a: RunArgument = Field(kw_only=False)
    """A run, or its folder."""
    run_b: RunArgument = Field(kw_only=False)
    """The same games as another model read them, such as a later checkpoint, or with their texts
    rewritten."""

    def check(self, run: PlannedRun) -> None:
        if self.effect == "spoken" and not run.game.spoken_topic:
            raise UsageError(
                f"A {run.game.name} run has no spoken answer. Choose another `effect`."
            )
        super().check(run)

    def analyse(self, *runs: "Run") -> Findings:
        from selfrec.analyses.compare.run import compare

        return compare(runs, self)

    @classmethod
    def cite(cls, result: Findings, verdict: str) -> Iterable[Number]:
        table = "spoken" if "spoken" in result.tables else "readers"
        return numbers_of(result, table, "reader", "estimate", "with {}")


compare = function_of(CompareAnalysis)
