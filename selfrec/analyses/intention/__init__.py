"""Does a model look back at its own choice of a word?"""

from typing import TYPE_CHECKING

from selfrec.analyses.base import RunAnalysis, function_of
from selfrec.analyses.intention.spec import IntentionSpec
from selfrec.core.analysis import PlannedRun
from selfrec.core.capabilities import HasChoices
from selfrec.core.errors import UsageError
from selfrec.core.findings import Findings, Question

if TYPE_CHECKING:
    from selfrec.run import Run


class IntentionAnalysis(IntentionSpec, RunAnalysis):
    """The same tokens under another intention: does the model look back at its own choice?

    It takes a Prefill run. Where a word is chosen, the stream is pushed toward one of two
    candidates. The verdict is `yes` if that candidate, once shown, then seems more expected to the
    model. Half the games fit the read-out, and half are tested.
    """

    name = "intention"
    introduction = (
        "Where a word is chosen, the activations are pushed toward one of two candidates. Does "
        "that candidate, once shown, seem more expected? Nothing in the text tells of the push."
    )
    procedure = (
        "pushed the choice of a word toward one of two candidates, and tested against a placebo "
        "whether that candidate, once shown, seemed more expected"
    )
    questions = (
        Question("intention", "Does it look back at its own choice?", chance=0.0, least_p=0.0001),
    )
    printed = ("conditions", "spoken")
    subject = "own reading"
    passes = 1.5
    order = 40

    def check(self, run: PlannedRun) -> None:
        if not isinstance(run.game, HasChoices):
            raise UsageError("It needs `game='prefill'`. Set intention = false here.")
        self.blocks_between(len(run.model_layers) - 1, run.layers)
        run.require_groups()

    def analyse(self, run: "Run") -> Findings:
        from selfrec.analyses.intention.run import intention

        return intention(run, self)


intention = function_of(IntentionAnalysis)
