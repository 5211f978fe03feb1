"""The verdict `used`: the answer follows the truth, and an intervention takes that away."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import expit

from selfrec import stats
from selfrec.analyses.steer.aim import Aim
from selfrec.core.findings import ALPHA, Verdict

LEAST_SHARE = 0.25
"""Of the score, for each unit of strength. Otherwise a large dose would pass a minor cause."""
# New games cannot expose a lucky read-out, as they do a lucky sample, so its test is stricter.
_AIM_LEVEL = 0.01
_METRIC = "swap-balanced probability of the true answer"
_FOLLOWS, AIMED = (
    "the answer follows the truth",
    "the answer follows it further than random read-outs",
)


def used(
    before: pd.DataFrame,
    removed: np.ndarray,
    placebos: Mapping[str, Sequence[np.ndarray]],
    apart: pd.Series,
    aim: Aim,
    strength: float = 1.0,
) -> tuple[Verdict, pd.DataFrame]:
    """The verdict, and its parts. Every part must pass, so the largest p is the verdict's."""
    groups, scores = before["group"], before["score"].to_numpy()
    chance, follows_p = stats.sign_flip_test(expit(scores), groups, 0.5, (0, 1))
    beaten = stats.Interval(aim.beaten, np.nan, np.nan, chance.n)
    parts = {
        _FOLLOWS: (chance, follows_p),
        AIMED: (beaten, min(1.0, aim.p * ALPHA / _AIM_LEVEL)),
        # A direction fitted to noise beats five placebos one time in six, whatever the games say.
        "its direction separates the authors": stats.sign_flip_test(apart),
    }
    share = LEAST_SHARE * strength
    bars = {f"it removes over {share:.0%} of the score": [share * scores]}
    for name, each in (
        bars | {f"it beats the placebo: {k}": v for k, v in placebos.items()}
    ).items():
        tests = (stats.sign_flip_test(removed - bar, groups) for bar in each)
        parts[name] = max(tests, key=lambda test: (test[1], -test[0].estimate))
    table = pd.DataFrame(
        {"part": name, **interval.columns(), "p": p, "holds": p <= ALPHA}
        for name, (interval, p) in parts.items()
    )

    failed = next(iter(table["part"][~table["holds"]]), None)
    score, taken = scores.mean(), stats.mean(removed, groups).interval()
    if failed == _FOLLOWS:
        reason = (
            "The answer was not shown to follow the truth: with the bias removed, the truth gets "
            f"{chance.estimate:.3f}. A probability up to {chance.high:.3f} could have been missed."
        )
    elif failed == AIMED:
        reason = (
            f"The answer follows the truth by {score:.2g} logits, but {1 - aim.beaten:.1%} of "
            "random read-outs follow it as far, so an untrained one could do the same."
        )
    elif failed:
        reason = (
            f"The answer follows the truth, but of the intervention it was not shown that "
            f"{failed}. It may remove up to {max(taken.high / score, 0):.0%}."
        )
    else:
        reason = (
            f"The answer follows the truth by {score:.2g} logits. An intervention at the sites, of "
            f"strength {strength:g}, removes {taken.estimate / score:.0%} of that, more than every "
            "placebo does."
        )
    answer: Literal["yes", "not_detected"] = "not_detected" if failed else "yes"
    return Verdict(answer, reason, _METRIC, **asdict(chance), p=float(table["p"].max())), table
