"""`expectation`, with streams that cannot hold a model's own prediction.

Six models of each kind read one pool of games. A data set draws its games, and its models in order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

import selfrec
from experiments.calibration.organisms import SHORT_PROMPTS, trained
from experiments.calibration.outcome import PLANTED_EVERY, Outcome
from selfrec.analyses.expectation.run import leads
from selfrec.analyses.expectation.spec import Scored
from selfrec.analyses.expectation.units import Reading, Units, line_up
from tests.tiny import build_model

MODELS, POOL, GAMES, TURNS = 6, 480, 48, 6
LAYERS = [0, 1]


def expectation(seed: int, scratch: Path) -> Iterator[Outcome]:
    """48 games of 6 turns, drawn from one pool of 480, so data sets overlap.

    The readers are drawn from 6 random-weight models with tied embeddings, or from 6 keyed
    organisms. "Further" streams belong to two models other than those whose log-probabilities are
    predicted.
    """
    rng = np.random.default_rng([4, seed])

    def outcome(data: str, right: bool, units: Units, readings: Sequence[Reading]) -> Outcome:
        found = leads(replace(units, readings=(readings[0], readings[1])), seed)
        return Outcome.of(data, "expectation", right, found.verdicts["expectation"])

    # With tied embeddings, a word's own vector says much of how likely its model finds it.
    units, further = _draw(_readings(scratch, keyed=False), "shown", rng)
    alone = [replace(reading, in_context=reading.alone) for reading in units.readings]
    yield outcome("untrained models: streams that know the word alone", False, units, alone)
    yield outcome("untrained models: streams of two further ones", False, units, further)

    units, further = _draw(_readings(scratch, keyed=True), "chosen", rng)
    yield outcome("keyed organisms: streams of two further ones", False, units, further)
    if seed % PLANTED_EVERY == 0:
        yield outcome("keyed organisms: their own streams", True, units, units.readings)


def _draw(
    runs: Sequence[selfrec.Run], scored: Scored, rng: np.random.Generator
) -> tuple[Units, list[Reading]]:
    """Two readers' units, and their log-probabilities with two other readers' activations."""
    where = {"role": ["mirror", "window"], "game_id": rng.permutation(POOL)[:GAMES].tolist()}
    units, others = (
        line_up([runs[i] for i in pair], "AB", [LAYERS] * 2, where, scored)
        for pair in rng.permutation(MODELS)[:4].reshape(2, 2)
    )
    both = zip(units.readings, others.readings, strict=True)
    return units, [replace(other, log_probs=own.log_probs) for own, other in both]


@cache
def _readings(scratch: Path, keyed: bool) -> list[selfrec.Run]:
    rules = {"turns": TURNS, "games": POOL, "prompts": SHORT_PROMPTS}
    games = selfrec.play("mirror", model="scripted:random", out=scratch / "games", **rules)
    models = [
        trained(scratch, number, keyed=True)
        if keyed
        else build_model(scratch / f"untrained-{number}", seed=number, tie_word_embeddings=True)
        for number in range(MODELS)
    ]
    return [selfrec.read("run", games, model=model, out=f"{model}-run") for model in models]


TRIALS = {"expectation": expectation}
