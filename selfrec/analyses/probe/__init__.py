"""Linear probes, always beside the baselines that say what their score means."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from selfrec.analyses.base import ReaderOptions, RunAnalysis, function_of
from selfrec.analyses.probe.spec import ProbeSpec
from selfrec.core.findings import Overview, Question, Verdict

if TYPE_CHECKING:
    from selfrec.analyses.probe.run import ProbeResult
    from selfrec.core.summary import Figure, Number, Statement
    from selfrec.results import Result
    from selfrec.run import Run

DECODABLE = Question(
    "decodable",
    "Does the residual stream tell them apart?",
    chance=0.5,
    overview=Overview(
        short="Told apart inside?",
        test="A probe names each token's author from the model's activations.",
        limit="A yes can rest on the words alone.",
        yes="A probe, which is a classifier on its activations, tells {question}",
        no="No probe on its activations was shown to tell {question}",
        untested="whether its activations tell the authors apart",
        headline="told apart, but the words alone may explain it",
        strength=3,
    ),
)
BEYOND_SURFACE = Question(
    "beyond_surface",
    "Is it more than which words they are?",
    chance=0.0,
    overview=Overview(
        short="More than the words?",
        test="The probe must add to a surface baseline, which knows only the words.",
        limit="A yes means beyond this baseline, not privileged access.",
        yes="The activations tell more than the words alone do",
        no="The activations were not shown to tell more than the words alone do",
        untested="whether they tell more than the words",
        headline="more than the words, but not shown to be about self",
        strength=4,
    ),
)


class ProbeAnalysis(ProbeSpec, RunAnalysis, ReaderOptions):
    """Probe every layer, beside the baselines: is the author decodable, and beyond the words?

    The model is loaded only for the shuffled reading, which a `yes` to `beyond_surface` must pass.
    """

    name = "probe"
    title = "Probes"
    introduction = (
        "A probe shows what can be read from the activations, not what the model uses. Judge it "
        "against the surface baseline, which knows only the words. An AUC of 0.5 is chance."
    )
    procedure = (
        "fitted linear probes, cross-validated by group of games, and compared them with permuted "
        "labels and with a baseline that sees the words, the prompt and, for a positive result, "
        "the model's reading of the same words in a random order"
    )
    questions = (DECODABLE, BEYOND_SURFACE)
    printed = ("comparisons", "authors", "controls", "games_needed")
    order = 10

    def analyse(self, run: "Run") -> "Result":
        from selfrec.analyses.probe.run import probe
        from selfrec.analyses.probe.shuffled import ShuffledReader

        return probe(run, self, self.device, ShuffledReader(run, self.model, self))

    @classmethod
    def restore(cls, result: "Result") -> "ProbeResult":
        from selfrec.analyses.probe.run import ProbeResult

        return ProbeResult(**vars(result))

    @classmethod
    def summarise(cls, result: "Result") -> Iterable["Statement"]:
        from selfrec.analyses.probe.summary import summarise

        return summarise(result)

    @classmethod
    def cite(cls, result: "Result", verdict: str) -> Iterable["Number"]:
        from selfrec.analyses.probe.summary import cite

        return cite(result, verdict)

    @classmethod
    def main_figure(cls, results: Mapping[str, "Result"], runs: int) -> "Figure | None":
        from selfrec.analyses.probe.summary import main_figure

        return main_figure(results, runs)

    @classmethod
    def caption_tokens(cls, run: "Run", result: "Result") -> str:
        from selfrec.analyses.probe.summary import caption_tokens

        return caption_tokens(run, result)

    @classmethod
    def untested(cls, run: "Run", saved: "Result | None") -> Verdict:
        if not (targets := run.game.targets()):
            return Verdict.untested(
                "This game gives a probe nothing to tell apart, so no command tests it."
            )
        cause = targets[0].untestable
        return Verdict.untested(cause) if cause else super().untested(run, saved)


probe = function_of(ProbeAnalysis)
