"""One intervention on held-out games: its doses, and its placebos."""

from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
import pandas as pd

from selfrec import stats
from selfrec.analyses.causal.pairs import Pair
from selfrec.analyses.causal.tracer import Tracer
from selfrec.analyses.causal.trials import UNCHANGED, steering, try_on, unrelated, unrelated_on_both
from selfrec.analyses.steer.directions import RANDOM
from selfrec.core.edits import Intervention
from selfrec.core.messages import Contrast

REAL = "fitted direction"


class Dosing:
    def __init__(
        self,
        tracer: Tracer,
        pairs: Sequence[Pair],
        real: Intervention,
        placebos: Mapping[str, Sequence[Intervention]],
        strengths: Sequence[float],
        tested: float,
    ) -> None:
        """The interventions are at strength 1. Placebos are tried at the `tested` one alone."""
        self.tracer, self.pairs, self.real = tracer, pairs, real.scaled(tested)
        self.strengths = sorted({0.0, 1.0, *map(float, strengths)})
        trials: dict[Hashable, Intervention] = {
            (kind, number, tested): placebo.scaled(tested)
            for kind, each in placebos.items()
            for number, placebo in enumerate(each)
        }
        for kind, dosed in ((REAL, real), (RANDOM, placebos[RANDOM][0])):
            trials |= {(kind, 0, strength): dosed.scaled(strength) for strength in self.strengths}
        self.found = try_on(tracer, pairs, steering(trials), "Steering")
        self.unrelated_score = np.nan
        self.before = self.found[UNCHANGED]
        self.removed = removal(self.found, (REAL, 0, tested))
        self.placebos = {
            kind: [removal(self.found, (kind, number, tested)) for number in range(len(each))]
            for kind, each in placebos.items()
        }

    def ask_unrelated_question(self) -> None:
        """Two more placebos: what that question's score loses, and how far its answer is pushed."""
        self.unrelated_score, lost = self._aside(unrelated)
        own, other = abs(self.before["score"].mean()), abs(self.unrelated_score)
        # A larger score has more to lose, so its loss counts in proportion.
        self.placebos["unrelated question, harm"] = [lost * (own / other if other > own else 1)]
        self.placebos["unrelated question, push"] = [self._aside(unrelated_on_both)[1]]

    def _aside(self, asking: Callable[[Contrast], Contrast]) -> tuple[float, np.ndarray]:
        aside = [Pair.of(self.tracer.model, asking(pair.contrast)) for pair in self.pairs]
        asked = try_on(self.tracer, aside, steering({REAL: self.real}), "An unrelated question")
        lost = removal(asked, REAL)
        return asked[UNCHANGED]["score"].mean(), lost * np.sign(lost.mean())

    def doses_table(self) -> pd.DataFrame:
        rows = []
        for kind in (REAL, RANDOM):
            for strength in self.strengths:
                games = self.found[kind, 0, strength]
                score = stats.mean(games["score"], games["group"]).interval()
                rows.append(
                    {"direction": kind, "strength": strength}
                    | score.columns("swap_balanced_score")
                    | games[["accuracy", "damage"]].mean().to_dict()
                )
        return pd.DataFrame(rows)

    def placebos_table(self) -> pd.DataFrame:
        strongest = {kind: max(each, key=np.mean) for kind, each in self.placebos.items()}
        return pd.DataFrame(
            {"intervention": kind}
            | stats.mean(removed, self.before["group"]).interval().columns("removed")
            for kind, removed in ({REAL: self.removed} | strongest).items()
        )


def removal(found: Mapping[Hashable, pd.DataFrame], key: Hashable) -> np.ndarray:
    """How much of each game's score that trial took away."""
    return (found[UNCHANGED]["score"] - found[key]["score"]).to_numpy()
