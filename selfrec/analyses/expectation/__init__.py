"""Does a model's stream at a token carry its own expectation of it, rather than any model's?

The unit is a move where moves are chosen on a side branch, or else a token, or a word if the
tokenizers differ. The fits are ridge regressions in 5 folds of groups, and p is the largest of four
t tests. It is about new texts, and not about new models.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from selfrec.analyses.base import RunsAnalysis, SavingOptions, function_of
from selfrec.analyses.expectation.spec import ExpectationSpec
from selfrec.core.analysis import PlannedRun
from selfrec.core.findings import Findings, Question
from selfrec.core.summary import Number, numbers_of

if TYPE_CHECKING:
    from selfrec.run import Run


class ExpectationAnalysis(ExpectationSpec, RunsAnalysis, SavingOptions):
    """Two readings of the same games: does each stream carry its own model's expectation?

    From each reader's activations it predicts each reader's log-probability of the token, on
    held-out games. The verdict is `yes` if each reader leads on its own.
    """

    name = "expectation"
    introduction = (
        "Two models read the same texts. Does each one's stream say how likely it found a token?"
    )
    procedure = "predicted each of two readers' log-probabilities from both readers' activations"
    questions = (
        Question(
            "expectation",
            "Does each model's stream carry its own expectation?",
            chance=0.0,
            organism="keyed",
        ),
    )
    printed = ("readers", "leads")
    subject = "two readings"
    order = 30

    def check(self, run: PlannedRun) -> None:
        run.require_groups()
        run.require_kept(self.layers)

    def analyse(self, *runs: "Run") -> Findings:
        from selfrec.analyses.expectation.run import expectation

        return expectation(runs, self)

    @classmethod
    def cite(cls, result: Findings, verdict: str) -> Iterable[Number]:
        return numbers_of(result, "leads", "log_probability_of", "lead", "lead of {}")


expectation = function_of(ExpectationAnalysis)
