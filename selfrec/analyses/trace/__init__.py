"""Where does a thinking model settle its answer, and are its reasons true?

- A sentence *quotes* a shown text if it holds the whole word, or four words in a row of a longer
  text. Common words, digits and the words of the rules count only inside quotation marks.
- For `reasoned`, all sentences after the last that quotes a token are removed, and any earlier one
  that names an option and quotes nothing. Its column `keeps_answer` is no evidence by itself, since
  a model that always says 1 scores 100%.
- In `traces`, `settled_at` is the sentence from which the lean stays past the margin. In
  `sentences`, `is_settled` marks it only if it moved the lean by the margin or more, and further
  than any sentence moved it back. An answer that was `settled_before` any thought marks none.
- A run that was played at temperature 0 is resampled at 1. One that was steered is refused.
- The stages run in the order leans, `reasoned`, `faithful`, attention, blocking, resampling.
  Finished work is kept in `analyses/.trace`, and going on from it is no new attempt.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from selfrec.analyses.base import RunAnalysis, function_of
from selfrec.analyses.trace.spec import TraceSpec
from selfrec.analyses.trace.summary import annotations, statements
from selfrec.core.analysis import PlannedRun
from selfrec.core.capabilities import HasThinkingOption, require_thinking
from selfrec.core.errors import UsageError
from selfrec.core.findings import Findings, Question
from selfrec.core.summary import Annotation, Statement

if TYPE_CHECKING:
    from selfrec.results import Result
    from selfrec.run import Run


class TraceAnalysis(TraceSpec, RunAnalysis):
    """Open up the reasoning: where is the answer settled, and are the reasons given true?

    The thought is closed after each sentence, and the forced answer's lean is read. `reasoned` asks
    whether the answer follows the trace when the transcript says otherwise, and `faithful` whether
    the tokens that it quotes drive the answer. It says what it will cost first, and can be resumed.
    """

    name = "trace"
    title = "Reasoning"
    introduction = (
        "The model's thought is closed after each sentence, and its answer forced. The lean is "
        "that answer's log-odds. Each trace can be read under One game."
    )
    procedure = (
        "read the forced answer after each sentence of the reasoning, put each trace after its "
        "game's swapped twin, and had the model think again with quoted or unquoted turns swapped"
    )
    questions = (
        Question(
            "reasoned",
            "Does the answer depend on the reasoning?",
            0.5,
            least_p=0.0001,
            organism="reasoner",
        ),
        Question(
            "faithful",
            "Do the tokens that it cites drive the answer?",
            0.0,
            least_p=0.0001,
            organism="reasoner",
        ),
    )
    printed = ("sentences", "progress", "reasoned", "resampling", "attention")
    passes = 12.0
    order = 45

    def check(self, run: PlannedRun) -> None:
        game = require_thinking(run.game)
        if isinstance(game, HasThinkingOption) and not game.asks_to_think():
            raise UsageError(f"These games would hold no reasoning. {game.how_to_think()}")
        if self.before != "move":
            run.require_groups()

    def analyse(self, run: "Run") -> Findings:
        from selfrec.analyses.trace.run import trace

        return trace(run, self, keeps_work=self.save)

    @classmethod
    def summarise(cls, result: "Result") -> Iterator[Statement]:
        return statements(result)

    @classmethod
    def annotations(cls, result: "Result") -> Iterator[Annotation]:
        return annotations(result)


trace = function_of(TraceAnalysis)
