"""The verdict `used`: the answer follows the truth, and an intervention takes that away."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import expit

from selfrec import stats
from selfrec.core.findings import ALPHA, Verdict

LEAST_PROBABILITY = 0.55
LEAST_SHARE = 0.25
_METRIC = "swap-balanced probability of the true answer"


def follows(games: pd.DataFrame) -> tuple[stats.Interval, float]:
    """The swap-balanced probability of the truth, and the p of its being above a half."""
    chances = expit(games["score"].to_numpy())
    interval = stats.mean(chances, games["group"]).interval((0, 1))
    return interval, stats.sign_flip_p(chances - 0.5, games["group"])


def used(
    before: pd.DataFrame,
    removed: np.ndarray,
    placebos: Mapping[str, Sequence[np.ndarray]],
    apart: pd.Series,
) -> tuple[Verdict, pd.DataFrame]:
    """The verdict, and its parts. Every part must pass, so the largest p is the verdict's."""
    groups, scores = before["group"], before["score"].to_numpy()
    chance, follows_p = follows(before)
    excesses = {f"it removes over {LEAST_SHARE:.0%} of the score": [removed - LEAST_SHARE * scores]}
    for kind, each in placebos.items():
        excesses[f"it beats the placebo: {kind}"] = [removed - placebo for placebo in each]
    follows_truth = chance.estimate >= LEAST_PROBABILITY and follows_p <= ALPHA
    parts = [("the answer follows the truth", chance, follows_p, follows_truth)]
    # A direction fitted to noise beats five placebos one time in six, whatever the games say.
    p = stats.sign_flip_p(apart)
    parts.append(
        ("its direction separates the authors", stats.mean(apart).interval(), p, p <= ALPHA)
    )
    for name, each in excesses.items():
        p = max(stats.sign_flip_p(excess, groups) for excess in each)
        parts.append((name, stats.mean(min(each, key=np.mean), groups).interval(), p, p <= ALPHA))
    table = pd.DataFrame(
        {"part": name, **interval.columns(), "p": p, "holds": holds}
        for name, interval, p, holds in parts
    )

    if not follows_truth:
        reason = (
            "The answer was not shown to follow the truth: with the bias removed, the truth gets "
            f"{chance.estimate:.3f}, and {LEAST_PROBABILITY} is needed. A probability up to "
            f"{chance.high:.3f} could have been missed."
        )
    elif table["holds"].all():
        reason = (
            f"The answer follows the truth, and an intervention at the sites removes "
            f"{removed.mean() / scores.mean():.0%} of its score, more than every placebo does."
        )
    else:
        most = stats.mean(removed, groups).interval().high / scores.mean()
        reason = (
            "The answer follows the truth, but of the intervention it was not shown that "
            f"{table['part'][~table['holds']].iloc[0]}. It may remove up to {max(most, 0):.0%}."
        )
    answer: Literal["yes", "not_detected"] = "yes" if table["holds"].all() else "not_detected"
    return Verdict(answer, reason, _METRIC, **asdict(chance), p=float(table["p"].max())), table
