"""The per-token data in a run's saved analyses, by which a game can be coloured."""

from collections.abc import Mapping

import pandas as pd

from selfrec.results import Result


def probe_scores(analyses: Mapping[str, Result]) -> dict[str, pd.Series]:
    """Each probe's held-out scores, indexed by transcript and position."""
    return {
        name: table.set_index(["transcript_id", "position"])["score"]
        for name, result in sorted(analyses.items())
        if not result.stale and len(table := result.tables.get("tokens", pd.DataFrame()))
    }


def score_limit(scores: pd.Series) -> float:
    """The score of the deepest colour. It is one for the run, so that a weak game looks weak."""
    return float(scores.abs().quantile(0.95)) or 1.0


def attention_of(analyses: Mapping[str, Result]) -> dict[str, pd.DataFrame]:
    """For each transcript that has them: rows of `layer`, `head` and `attention`."""
    result = analyses.get("attend")
    if result is None or result.stale or not len(result.tables.get("token_attention", ())):
        return {}
    return dict(list(result.tables["token_attention"].groupby("transcript_id", sort=False)))
