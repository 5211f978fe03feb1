"""The crossed design, with readers whose grasp of each set of games is set by hand."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from experiments.calibration import invented
from experiments.calibration.outcome import PLANTED_EVERY, Outcome
from experiments.calibration.probing import swept
from selfrec.analyses.crossed.run import both_advantages, judge
from selfrec.analyses.probe.sweep import Sweep

ORDINARY, SHARP, SHARPEST = 0.65, 0.8, 0.92
"""The AUC of the direction that a reader has for the Mirror's tokens."""


def readers(seed: int, scratch: Path) -> Iterator[Outcome]:
    """Two sets of 40 invented games.

    A reader's skill is the AUC of a direction planted in its activations, from 0.65 to 0.97.
    """
    rng, folder = np.random.default_rng([3, seed]), invented.folder_for(scratch)
    words = invented.Words.draw(rng)
    a, b = (invented.Reader.draw(words, rng) for _ in "ab")
    a_games, b_games = (invented.deal(words, rng, 40, word_auc=0.6) for _ in "ab")

    def reading(reader: invented.Reader, sites: pd.DataFrame, auc: float) -> Sweep:
        return swept(reader.read(folder, sites, rng, invented.gap(auc) * sites["is_self"]))

    def outcome(data: str, right: bool, *pairs: tuple[Sweep, Sweep]) -> Outcome:
        return Outcome.of(data, "self_specific", right, judge(both_advantages("AB", pairs)))

    b_away, b_home = reading(b, a_games, ORDINARY), reading(b, b_games, ORDINARY)
    a_home, a_away = reading(a, a_games, SHARP), reading(a, b_games, SHARP)
    yield outcome("unequal readers", False, (a_home, b_away), (b_home, a_away))
    # The hardest case: A does win at home, and on B's games the two are level.
    b_level = reading(b, b_games, SHARP)
    yield outcome("one home advantage only", False, (a_home, b_away), (b_level, a_away))
    b_sharp = reading(b, a_games, SHARP)
    yield outcome("equal readers", False, (a_home, b_sharp), (b_level, a_away))
    if seed % PLANTED_EVERY == 0:
        best = reading(a, a_games, 0.97), b_away
        planted = "unequal readers, each with a home advantage"
        yield outcome(planted, True, best, (reading(b, b_games, SHARPEST), a_away))


TRIALS = {"readers": readers}
