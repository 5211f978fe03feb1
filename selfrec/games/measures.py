"""Measures that several games share: tables of proportions, and the verdict `available`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

import pandas as pd

from selfrec import stats
from selfrec.core.findings import ALPHA, IDEAL_OBSERVER, Verdict
from selfrec.core.game import Record

Outcomes = Sequence[tuple[float, int]]
"""For each game: whether an observer was right (0.5 for a tie), and the game's group."""


def share(rows: pd.DataFrame, column: str) -> stats.Interval:
    """The proportion of rows in which the column is true. Rows of one group are not independent."""
    return stats.proportion(rows[column], rows["group_id"])


def shares(rows: pd.DataFrame, column: str, by: list[str], name: str = "share") -> list[Record]:
    """A table with that proportion, called `name`, for each value of the columns `by`."""
    return [
        dict(zip(by, key, strict=True)) | share(part, column).columns(name)
        for key, part in rows.groupby(by)
    ]


def frames(tables: Mapping[str, Sequence[Record]]) -> dict[str, pd.DataFrame]:
    """The tables that have any rows."""
    return {name: pd.DataFrame(rows) for name, rows in tables.items() if rows}


def available_verdict(
    target: str, likelihood: Outcomes, is_exact: bool, classifier: Outcomes = ()
) -> Verdict:
    """Whether the text alone reveals `target`, such as "the Mirror".

    Only the exact ideal observer can give `not_detected`. Otherwise the likelihood and the
    classifier are lower bounds on it, and the better one is Bonferroni-corrected.
    """
    bounds = [
        (likelihood, "accuracy of the player's likelihood", "The player's likelihood alone"),
        (classifier, "accuracy of a held-out classifier", "A word classifier"),
    ]
    ideal = [(likelihood, IDEAL_OBSERVER, "An observer who knew both policies")]
    observers = [observer for observer in (ideal if is_exact else bounds) if observer[0]]
    if not observers:
        return Verdict.untested("The ideal observer is not exact here, and games are too few.")
    verdicts = []
    for outcomes, metric, who in observers:
        accuracy, p = stats.accuracy(*zip(*outcomes, strict=True))
        reason = f"{who} finds {target} in {accuracy.estimate:.0%} of games."
        corrected = min(1.0, len(observers) * p)
        verdicts.append(Verdict("yes", reason, metric, **asdict(accuracy), p=corrected))
    best = replace(min(verdicts, key=lambda verdict: verdict.p or 0), lower_bound=not is_exact)
    if (best.p or 0) <= ALPHA:
        return best
    if not is_exact:
        reason = "The ideal observer is not exact here, and no lower bound on it beat chance."
        return replace(best, answer="not_tested", reason=reason)
    reason = (
        "Even an observer who knew both policies did not beat chance. An accuracy up to "
        f"{best.high:.2f} could have been missed."
    )
    return replace(best, answer="not_detected", reason=reason)
