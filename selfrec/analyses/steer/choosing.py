"""Choosing one layer, operation and strength, on games that the test never sees."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import pandas as pd

from selfrec import stats
from selfrec.analyses.causal.pairs import Pair
from selfrec.analyses.causal.tracer import Tracer
from selfrec.analyses.causal.trials import UNCHANGED, steering, try_on
from selfrec.analyses.steer.dosing import removal
from selfrec.analyses.steer.used import LEAST_SHARE
from selfrec.core.edits import Intervention

_ROOM = 0.25
"""As a share of the score."""


class Candidate(NamedTuple):
    fitted: Intervention
    """At strength 1."""
    strength: float

    @property
    def dosed(self) -> Intervention:
        return self.fitted.scaled(self.strength)


def choose(
    tracer: Tracer,
    pairs: Sequence[Pair],
    fitted: Sequence[Intervention],
    strengths: Sequence[float],
    placebos_for: Callable[[Intervention], Sequence[Intervention]],
) -> tuple[Candidate, pd.DataFrame | None]:
    """The choice, and a table of all that was tried.

    Strengths are tried from the weakest, until one clears the test's bars with room to spare.
    """
    if len(fitted) == len(strengths) == 1:
        return Candidate(fitted[0], strengths[0]), None
    tables = []
    for strength in sorted(strengths):
        table, score = _try_strength(tracer, pairs, fitted, strength, placebos_for)
        tables.append(table)
        if table["spare"].max() > _ROOM * abs(score):
            break
    table = pd.concat(tables, ignore_index=True)
    best = int(table["spare"].idxmax())
    return Candidate(fitted[best % len(fitted)], float(table["strength"][best])), table


def _try_strength(
    tracer: Tracer,
    pairs: Sequence[Pair],
    fitted: Sequence[Intervention],
    strength: float,
    placebos_for: Callable[[Intervention], Sequence[Intervention]],
) -> tuple[pd.DataFrame, float]:
    """What each intervention removes, and the score that it is removed from.

    Each operation, at the layer where it removes most, also gets what it has to `spare` over its
    placebos. Removal alone would mislead, since any large enough change destroys the answer.
    """
    trials = steering({i: each.scaled(strength) for i, each in enumerate(fitted)})
    tried = try_on(tracer, pairs, trials, f"Choosing a layer at strength {strength:g}")
    score = tried[UNCHANGED]["score"].mean()
    table = pd.DataFrame(
        {**each.place.columns(), "operation": each.operation, "strength": strength}
        | stats.mean(removal(tried, i), tried[i]["group"]).interval().columns("removed")
        for i, each in enumerate(fitted)
    )
    rivals = {
        (i, number): placebo.scaled(strength)
        for i in table.groupby("operation")["removed"].idxmax()
        for number, placebo in enumerate(placebos_for(fitted[i]))
    }
    tried = try_on(tracer, pairs, steering(rivals), "Trying placebos")
    bars = pd.Series({key: removal(tried, key).mean() for key in rivals}).groupby(level=0).max()
    bars = bars.clip(lower=LEAST_SHARE * strength * score)
    return table.assign(spare=table["removed"] - bars), score
