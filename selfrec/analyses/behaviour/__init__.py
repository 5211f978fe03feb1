"""What the players did, by each game's own measures."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from selfrec.analyses.base import RunsAnalysis, function_of
from selfrec.core.analysis import PlannedRun
from selfrec.core.capabilities import Introspective, game_verdicts
from selfrec.core.findings import Findings, Overview, Question, Verdict
from selfrec.core.spec import PYTHON_ONLY

if TYPE_CHECKING:
    from selfrec.core.game import Game
    from selfrec.run import Run


AVAILABLE = Question(
    "available",
    "Could anyone tell from this transcript?",
    chance=0.5,
    overview=Overview(
        short="Could anyone tell?",
        test="An ideal observer, who knows how both authors play, names the source from the text.",
        limit="A yes is about the text, not about the model.",
        yes="The transcripts hold enough to tell the authors apart",
        no="Even an ideal observer was not shown to beat chance on these transcripts",
    ),
)
SAYS = Question(
    "says",
    "Does the spoken answer follow the truth?",
    chance=0.5,
    least_p=0.0001,
    organism="marking",
    overview=Overview(
        short="Says so?",
        test="The model is asked which is its own, and any bias toward one answer is removed.",
        limit="The lean may follow the authors' words, with no knowledge of self.",
        yes="Its answer, or only the odds behind it, leans toward the truth",
        no="Its spoken answer was not shown to lean toward the truth",
        untested="whether its spoken answer leans toward the truth",
        headline="its answer leans to the truth ({number}, where chance is 0.5)",
        caveat="the words alone, or luck, may explain it",
        strength=1,
        of_a_preference="Its answers favour its own texts: a preference, and not self-recognition",
    ),
)
INTROSPECTS = Question(
    "introspects",
    "Can it say what was done to its own state?",
    chance=0.5,
    least_p=0.0001,
    overview=Overview(
        short="Reports its state?",
        test="A vector is added to its activations, and it is asked about that, against controls.",
        limit="A yes shows that the answer tracks the vector, not that the model is aware of it.",
        yes="Its answer follows a vector in its own activations, of which the text says nothing",
        no="Its answer was not shown to report a vector in its own activations",
        untested="whether it can report a vector in its own activations",
        headline="its answer reports a change to its own state ({number}, where chance is 0.5)",
        caveat="that does not show awareness",
        strength=6,
    ),
    instead_of=SAYS.name,
)


def spoken_question(game: "Game") -> Question:
    return INTROSPECTS if isinstance(game, Introspective) else SAYS


class BehaviourAnalysis(RunsAnalysis):
    """What the players did, side by side across runs. Every table has a `run` column.

    A game with a spoken answer gets the verdict `says`: does that answer follow the truth? In
    Injection, `introspects` takes its place.

    Of a run that another model read, the spoken answers are the reader's own. The moves stay the
    player's: their rows bear the player's name, and their headline figures are under `player`.

    Only the distance between copies of a model needs activations, and is left out without them.
    """

    name = "behaviour"
    introduction = "These are measures of what the players did and said."
    procedure = "measured what the players did"
    questions = (AVAILABLE, SAYS, INTROSPECTS)
    subject = "games"
    order = 0

    marker_rule: Annotated[Callable[[str], bool] | None, PYTHON_ONLY] = None
    """Mirror: says whether a token is a marker, in place of the default rule."""
    similarity: Annotated[Callable[[str, str], float] | None, PYTHON_ONLY] = None
    """Mirror: how alike two tokens are, from 0 to 1, in place of the default measure."""

    @classmethod
    def questions_for(cls, game: "Game") -> tuple[Question, ...]:
        """A study tests `available` in the step that plays, with or without `[behaviour]`."""
        return (spoken_question(game),) if game.spoken_topic and not game.read_from else ()

    def check(self, run: PlannedRun) -> None:
        """Any run can be measured."""

    def analyse(self, *runs: "Run") -> Findings:
        from selfrec.analyses.behaviour.run import behaviour

        return behaviour(runs, {name: rule for name, rule in self.settings().items() if rule})

    @classmethod
    def tables_to_print(cls, result: Any) -> tuple[str, ...]:
        from selfrec.run import open_runs

        (paths,) = result.call.arguments
        return tuple(dict.fromkeys(name for run in open_runs(paths) for name in run.game.printed))

    @classmethod
    def verdicts_of(cls, run: "Run", saved: Findings | None) -> dict[str, Verdict]:
        """They follow from the games, so they need no saved result."""
        from selfrec.analyses.behaviour.says import says

        available = game_verdicts(run.game, run.answered_games).get(AVAILABLE.name)
        if available is None:
            available = Verdict.untested("This game has no ideal observer, so no command tests it.")
        elif available.answer == "not_tested":
            available = replace(available, reason=f"{available.reason} More games may settle it.")
        return {AVAILABLE.name: available, spoken_question(run.game).name: says(run)}


behaviour = function_of(BehaviourAnalysis)
