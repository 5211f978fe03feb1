"""The analyses that a plan can name. Each is the public function of that name, with its spec."""

from dataclasses import dataclass
from typing import Literal

from selfrec.analyses.attend.spec import AttendSpec, LensSpec
from selfrec.analyses.expectation.spec import ExpectationSpec
from selfrec.analyses.intention.spec import IntentionSpec
from selfrec.analyses.patch.spec import PatchSpec, SteerSpec
from selfrec.analyses.probe.spec import CompareSpec, ProbeSpec, TransferSpec
from selfrec.core.spec import Spec


@dataclass(frozen=True)
class Analysis:
    spec: type[Spec]
    method: str
    """Completes "We ..." in the methods paragraph."""
    takes: Literal["reading", "own reading", "two readings", "one reader", "games"] = "reading"
    """Each run with activations; those that no other model made; each of those beside a second
    reading of its games; all that one model read in a block; or all the games of a block."""
    verdicts: tuple[str, ...] = ()
    least_p: float = 0.0
    """Of its verdicts, where more permutations cannot lower it."""
    passes: float = 0.0
    """About how often the model reads each game again. With none, the work is fitting."""
    needs_contrasts: bool = False
    reads_shuffled: bool = False
    """It needs its readers for a `yes`."""

    @property
    def spans_cells(self) -> bool:
        return self.takes in ("one reader", "games")


ANALYSES = {
    "probe": Analysis(
        ProbeSpec,
        "fitted linear probes, cross-validated by group of games, and compared them with permuted "
        "labels and with a baseline that sees the words, the prompt and, for a positive result, "
        "the model's reading of the same words in a random order",
        verdicts=("decodable", "beyond_surface"),
        reads_shuffled=True,
    ),
    "steer": Analysis(
        SteerSpec,
        "chose an intervention on the direction between the authors in half the games, and tested "
        "it against placebo directions in the other half",
        "own reading",
        verdicts=("used",),
        least_p=0.001,
        passes=20,
        needs_contrasts=True,
    ),
    "patch": Analysis(
        PatchSpec,
        "patched activations between games and their counterfactuals",
        passes=12,
        needs_contrasts=True,
    ),
    "attend": Analysis(AttendSpec, "measured where attention heads look", passes=4),
    "lens": Analysis(LensSpec, "read the answer through the logit lens", passes=0.1),
    "intention": Analysis(
        IntentionSpec,
        "pushed the choice of a word toward one of two candidates, and tested against a placebo "
        "whether that candidate, once shown, seemed more expected",
        "own reading",
        verdicts=("intention",),
        least_p=0.0001,
        passes=1.5,
    ),
    "expectation": Analysis(
        ExpectationSpec,
        "predicted each of two readers' log-probabilities from both readers' activations",
        "two readings",
        verdicts=("expectation",),
    ),
    "compare": Analysis(
        CompareSpec,
        "tested, game by game, whether a probe's effect differs between two readers",
        "two readings",
        verdicts=("differs",),
        reads_shuffled=True,
    ),
    "transfer": Analysis(TransferSpec, "tested each run's probe on the other runs", "one reader"),
    "behaviour": Analysis(Spec, "measured what the players did", "games"),
}

CROSSED = Analysis(
    ProbeSpec,
    "had two models each play against a third author and read both sets of games, probed all four "
    "readings, and tested whether each model reads its own games better than the other does",
    verdicts=("self_specific",),
    reads_shuffled=True,
)
"""It makes its own runs, and takes the options of the plan's probe."""


def analysis_of(name: str) -> Analysis | None:
    """None for a step that plays or reads."""
    return CROSSED if name == "crossed" else ANALYSES.get(name)
