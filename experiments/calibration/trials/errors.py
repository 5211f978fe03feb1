"""What a result says of its own uncertainty: its sensitivity, and the gain's interval."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from experiments.calibration import invented
from experiments.calibration.invented import LAYERS, gap
from experiments.calibration.outcome import Outcome
from experiments.calibration.probing import swept
from selfrec.analyses.probe.sensitivity import Sensitivity
from selfrec.analyses.probe.spec import PROBE, SURFACE
from selfrec.analyses.probe.sweep import Sweep
from selfrec.analyses.probe.verdicts import beyond_surface, decodable
from selfrec.core.findings import ALPHA

_RIGHT = "70% to 90%"
_WORD_AUC = 0.6
_GAINS = {
    "32 games, no gain": (32, 0.5, 0.5),
    "32 games, a small gain": (32, 0.65, 0.65),
    "32 games, a large gain": (32, 0.65, 0.8),
    "96 games, a small gain": (96, 0.6, 0.62),
}
"""Games, the AUC of a word's trait, and that of the planted direction."""


def sensitivity(seed: int, scratch: Path) -> Iterator[Outcome]:
    """An invented null run states its sensitivity and the games needed.

    That effect is then planted in new games.
    """
    rng, folder = np.random.default_rng([5, seed]), invented.folder_for(scratch)
    words = invented.Words.draw(rng)
    reader = invented.Reader.draw(words, rng, width=64)

    def played(games: int, word_auc: float, strength: float = 0.0) -> Sweep:
        sites = invented.deal(words, rng, games, 6, word_auc)
        return swept(reader.read(folder, sites, rng, strength * sites["is_self"]), None, LAYERS, 99)

    null = played(48, 0.5)
    # This sensitivity does not depend on the baseline, so the probe's scores stand in for it.
    stated = Sensitivity(null, null.scores(PROBE)[0], ALPHA)
    if auc := stated.decodable:
        said = decodable(played(48, 0.5, gap(auc))).answer == "yes"
        yield Outcome("the stated sensitivity", "decodable", _RIGHT, said, auc)
        games = next(
            row["games"] for row in stated.games_needed("decodable") if row["effect"] == 0.6
        )
        said = decodable(played(games, 0.5, gap(0.6))).answer == "yes"
        yield Outcome("the games stated for an AUC of 0.6", "decodable", _RIGHT, said, games)

    null = played(64, _WORD_AUC)
    stated, words_auc = Sensitivity(null, null.selected(SURFACE), ALPHA), null.interval(SURFACE)

    def found(games: int, gain: float) -> bool:
        """Independent evidence adds in squares."""
        strength = np.sqrt(gap(words_auc.estimate + gain) ** 2 - gap(words_auc.estimate) ** 2)
        return beyond_surface(played(games, _WORD_AUC, strength)).answer == "yes"

    if gain := stated.beyond_surface:
        yield Outcome("the stated sensitivity", "beyond_surface", _RIGHT, found(64, gain), gain)
    for games in (r["games"] for r in stated.games_needed("beyond_surface") if r["effect"] == 0.1):
        data = "the games stated for a gain of 0.1"
        yield Outcome(data, "beyond_surface", _RIGHT, found(games, 0.1), games)


def coverage(seed: int, scratch: Path) -> Iterator[Outcome]:
    """Invented games with one vocabulary and reader, so that all share one true gain.

    "Yes" means that the interval holds the mean gain of all 200 data sets.
    """
    fixed, rng = np.random.default_rng(6), np.random.default_rng([6, seed + 1])
    words = invented.Words.draw(fixed)
    reader, folder = invented.Reader.draw(words, fixed), invented.folder_for(scratch)
    for data, (games, word_auc, auc) in _GAINS.items():
        sites = invented.deal(words, rng, games, 6, word_auc)
        gain = beyond_surface(swept(reader.read(folder, sites, rng, gap(auc) * sites["is_self"])))
        bounds = gain.estimate, gain.low, gain.high
        yield Outcome(data, "the gain's interval covers", "at least 90%", None, *bounds)


TRIALS = {"sensitivity": sensitivity, "coverage": coverage}
