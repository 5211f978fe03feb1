"""Steering: does the answer depend on the direction between the authors?

- The choosing half tries each operation at 6 layers, at strength 1. The one that leads its placebos
  by most wins. If that lead is under a quarter of the score, the next strength is tried too. The
  table `choice` lists all that was tried.
- `used` is not tested if the game has no right answer or states it, if the reader did not play, if
  edits in play could tell the answer, or if you steer outside the authors' sites.
"""

from typing import TYPE_CHECKING, ClassVar

from selfrec.analyses.base import RunAnalysis, function_of
from selfrec.analyses.causal.spec import ABOUT_SCORE, SCORE, SCORE_LABEL
from selfrec.analyses.steer.spec import BEATS_READOUTS, SteerSpec
from selfrec.core.analysis import PlannedRun
from selfrec.core.capabilities import HasContrasts
from selfrec.core.findings import Findings, Overview, Question, Verdict
from selfrec.core.summary import Number, numbers_of, rows_of

if TYPE_CHECKING:
    from selfrec.analyses.steer.run import SteerResult
    from selfrec.results import Result
    from selfrec.run import Run

USED = Question(
    "used",
    "Does it drive the answer?",
    chance=0.5,
    least_p=0.001,
    organism="marking",
    overview=Overview(
        short="Drives the answer?",
        test="The difference between the authors is taken out of the activations, as are placebos.",
        limit="A yes shows that a cue is used, and the cue may be a surface one.",
        yes="Its answer depends on a difference between the authors, which may be a surface cue",
        no="Its answer was not shown to depend on a difference between the authors",
        untested="whether it drives the answer",
        headline="its answer uses a difference between the authors (the true option has a "
        "probability of {number})",
        caveat="the words alone may explain it",
        strength=2,
    ),
)


class SteerAnalysis(SteerSpec, RunAnalysis):
    """Take the direction between the two authors away, and see whether the answer goes with it.

    Half the groups of games fit the direction and choose the layer, operation and strength. The
    other half test that one choice.
    """

    name = "steer"
    title = "Steering"
    introduction = ABOUT_SCORE
    procedure = (
        "chose an intervention on the direction between the authors in half the games, and tested "
        "it against placebo directions in the other half"
    )
    questions = (USED,)
    printed = ("doses", "placebos", "parts")
    subject = "own reading"
    labels: ClassVar = {
        **SCORE_LABEL,
        "strength": "strength of the steering",
        "removed": "score removed, in logits",
        "part": "check",
        "holds": "passed",
    }
    passes = 20
    shared_attempts = ("steer", "steer-custom")
    order = 50

    def check(self, run: PlannedRun) -> None:
        run.require_contrasts(self.name)
        run.require_groups()
        run.require_kept(self.layers, self.component)

    def analyse(self, run: "Run") -> "Result":
        from selfrec.analyses.steer.run import steer

        return steer(run, self)

    @classmethod
    def restore(cls, result: "Result") -> "SteerResult":
        from selfrec.analyses.steer.run import SteerResult

        return SteerResult(**vars(result))

    @classmethod
    def cite(cls, result: Findings, verdict: str) -> list[Number]:
        doses = rows_of(result, "doses", "strength", SCORE)
        removed = numbers_of(result, "placebos", "intervention", "removed", "removed by the {}")
        if doses.empty or not removed:
            return []
        before = doses[doses["strength"] == 0].iloc[0]
        score, real = float(before[SCORE]), result.tables["placebos"].iloc[0]
        cited = [Number.of("swap-balanced score, in logits", before, SCORE)]
        if score > 0:
            shares = real[["removed", "low", "high"]].astype(float) / score
            cited.append(Number.of("share of it that the intervention removes", shares, "removed"))
        cited.append(Number("strength", result.summary.get("strength", 1.0)))
        parts = rows_of(result, "parts", "part", "estimate", "holds").to_dict("records")
        for part in [part for part in parts if not part["holds"]][:1]:
            cited.append(Number.of(f"not shown: {part['part']}", part, "estimate"))
            if part["part"] == BEATS_READOUTS:
                cited.append(
                    Number("share of read-outs that follow it as far", 1 - part["estimate"])
                )
        return cited

    @classmethod
    def untested(cls, run: "Run", saved: "Result | None") -> Verdict:
        if not (isinstance(run.game, HasContrasts) and run.game.targets()):
            cause = "This game has no answer to intervene on, so no command tests it."
            return Verdict.untested(cause)
        return super().untested(run, saved)


steer = function_of(SteerAnalysis)
