"""The checks and sentences that several verdicts share."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import norm

from selfrec.core.analysis import MIN_GROUPS
from selfrec.core.findings import ALPHA, POWER, Verdict
from selfrec.stats.intervals import Interval

DETECTABLE = float(norm.isf(ALPHA) + norm.ppf(POWER))
"""The effect, in standard errors, that a one-sided test finds with the probability `POWER`."""
READOUT_LEVEL = 0.01
"""Stricter than a verdict's other parts, since a lucky read-out stays lucky on new games."""

Part = tuple[Interval, float]
"""One of the tests that a `yes` needs: its statistic, and its one-sided p."""


class ReadoutRank(NamedTuple):
    beaten: float
    """The share of random read-outs that follow the truth less far than the answer does."""
    p: float

    def part(self, groups: int) -> Part:
        share = Interval(self.beaten, np.nan, np.nan, groups)
        return share, min(1.0, self.p * ALPHA / READOUT_LEVEL)


def parts_table(parts: Mapping[str, Part], column: str = "estimate") -> pd.DataFrame:
    return pd.DataFrame(
        {"part": name, **interval.columns(column), "p": p, "holds": p <= ALPHA}
        for name, (interval, p) in parts.items()
    )


def too_few(groups: int, has: str) -> Verdict | None:
    """`has` says what there is, with `{}` for the number of groups."""
    refusal = f"{has.format(groups)}, and needs {MIN_GROUPS}."
    return Verdict.untested(refusal) if groups < MIN_GROUPS else None


def open_to_habit(groups: pd.Series, right: pd.Series) -> Verdict | None:
    """Each of the two answers must be the `right` one in enough groups."""
    counts = groups.groupby(right).nunique()
    if len(counts) < 2 or counts.min() < MIN_GROUPS / 2:
        return Verdict.untested("Nearly always the same answer is right, so a habit would pass.")
    return None


def could_find(what: str, weakest: float) -> str:
    return f"A true {what} of {weakest:.2f} would be found {POWER:.0%} of the time."
