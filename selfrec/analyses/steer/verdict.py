"""The verdict `used`: the answer follows the truth, and an intervention takes that away."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import expit

from selfrec import stats
from selfrec.analyses.steer.spec import BEATS_READOUTS
from selfrec.core.edits import Dose
from selfrec.core.findings import Verdict
from selfrec.core.messages import Contrast
from selfrec.examples import Examples
from selfrec.stats.verdicts import ReadoutRank, parts_table

LEAST_SHARE = 0.25
"""Of the score, for each unit of strength. Otherwise a large dose would pass a minor cause."""
FOLLOWS = "the answer follows the truth"
_METRIC = "swap-balanced probability of the true answer"
_LEAST_UNRELATED_SCORE = 0.2
_LEAST_ACCURACY = 0.55


def used(
    before: pd.DataFrame,
    removed: np.ndarray,
    placebos: Mapping[str, Sequence[np.ndarray]],
    apart: pd.Series,
    rank: ReadoutRank,
    strength: float = 1.0,
) -> tuple[Verdict, pd.DataFrame]:
    """The verdict, and a table of its parts. All must pass, so the largest p is the verdict's.

    `before` holds the unsteered games. `removed`, and each placebo of each kind, is the score that
    each of them lost. `apart` is how far the direction separates each group's classes.
    """
    groups, scores = before["group"], before["score"].to_numpy()
    chance, follows_p = stats.sign_flip_test(expit(scores), groups, 0.5, (0, 1))
    parts = {
        FOLLOWS: (chance, follows_p),
        BEATS_READOUTS: rank.part(chance.n),
        # A direction fitted to noise beats five placebos one time in six, whatever the games say.
        "its direction separates the authors": stats.sign_flip_test(apart),
    }
    share = LEAST_SHARE * strength
    bars = {f"it removes over {share:.0%} of the score": [share * scores]}
    bars |= {f"it beats the placebo: {kind}": list(each) for kind, each in placebos.items()}
    for name, each in bars.items():
        tests = (stats.sign_flip_test(removed - bar, groups) for bar in each)
        parts[name] = max(tests, key=lambda test: (test[1], -test[0].estimate))
    table = parts_table(parts)

    failed = next(iter(table["part"][~table["holds"]]), None)
    score, taken = scores.mean(), stats.mean(removed, groups).interval()
    if failed == FOLLOWS:
        reason = (
            "The answer was not shown to follow the truth: with the bias removed, the truth gets "
            f"{chance.estimate:.3f}. A probability up to {chance.high:.3f} could have been missed."
        )
    elif failed == BEATS_READOUTS:
        reason = (
            f"The answer was not shown to beat luck. It follows the truth by {score:.2g} logits, "
            f"but {1 - rank.beaten:.1%} of random read-outs follow it as far."
        )
    elif failed:
        reason = (
            "The answer was not shown to depend on the steered direction. It follows the truth, "
            f'but the intervention failed the check "{failed}". It may remove up to '
            f"{max(taken.high / score, 0):.0%} of the score."
        )
    else:
        reason = (
            f"The answer follows the truth by {score:.2g} logits. Steering against the direction "
            f"between the authors, at strength {strength:g}, removes {taken.estimate / score:.0%} "
            "of that, more than every placebo does."
        )
    answer: Literal["yes", "not_detected"] = "not_detected" if failed else "yes"
    return Verdict(answer, reason, _METRIC, **asdict(chance), p=float(table["p"].max())), table


def why_untestable(
    examples: Examples, doses: Sequence[Dose], tested: Sequence[Contrast]
) -> str | None:
    authors = set(examples.spans["role"][examples.usable])
    if len(tested[0].original.options) < 2:
        return "This game has no right answer for the model to follow."
    if examples.run.game.spoken_topic == "preference":
        return "The game's first question asks for a preference, which has no right answer."
    if not examples.run.manifest.reader_played:
        return "The reader did not play these games, so it has no tokens of its own to pick out."
    if not {dose.role for dose in doses} <= authors:
        return "Steering outside the authors' sites moves the answer whether it is used or not."
    if any(edit.tells_authors(authors) for each in tested for edit in each.original.edits):
        return "The run was steered by author in play, which tells the model the answer."
    if any(each.original.edits != each.counterfactual.edits for each in tested):
        return "The game's edits change with the answer, so they tell the model the answer."
    return examples.target.untestable


def limits_of_a_yes(before: pd.DataFrame, unrelated_score: float) -> Iterator[str]:
    if (accuracy := before["accuracy"].mean()) < _LEAST_ACCURACY:
        right = f"The likelier answer is right in {accuracy:.0%} of games."
        yield f"The effect is in the logits. {right}"
    if unrelated_score < _LEAST_UNRELATED_SCORE:
        yield "The model cannot answer the unrelated question, so sparing it shows little."
    yield "The answer may rest on the words alone, so this is not in itself self-recognition."
