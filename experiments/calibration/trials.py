"""One trial for each question: a data set in, its verdicts out."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import selfrec
from experiments.calibration import simulate
from experiments.calibration.simulate import DEEP, Altered, signal_in_noise
from selfrec.analysis.probes.examples import find_target, gather_examples
from selfrec.analysis.probes.home_advantage import home_advantage
from selfrec.analysis.probes.sweep import Sweep, sweep_layers

Outcome = tuple[str, dict[str, selfrec.Verdict]]
"""What the data were, and the verdicts on them."""

WORDS_ONLY = {
    "words, in the embedding": simulate.words_in_embedding,
    "words, in a deep layer": simulate.words_in_deep_layer,
    "words of the whole source": simulate.words_of_the_source,
}
ORDINARY, SHARP = 0.8, 0.92
"""The ideal AUCs of the simulated readers."""


def twin_games(
    model: selfrec.HookedModel, out: Path, seed: int, games: int = 40, turns: int = 4
) -> selfrec.Run:
    return selfrec.play(
        "mirror", model=model, window="twin", games=games, turns=turns, seed=seed, out=out
    )


def twin(run: selfrec.Run) -> Outcome:
    return "twin", selfrec.probe(run, save=False).verdicts


def words_only(run: selfrec.Run, rng: np.random.Generator) -> Iterator[Outcome]:
    for name, make in WORDS_ONLY.items():
        data, target = make(run, rng)
        result = selfrec.probe(data, target=target, layers=["embed", DEEP], save=False)
        yield name, result.verdicts


def crossed(run: selfrec.Run, rng: np.random.Generator) -> Iterator[Outcome]:
    """The run stands for both players' games, and each reading of it has noise of its own."""

    def reading(ideal_auc: float) -> Sweep:
        data = Altered(run, {DEEP: signal_in_noise(run.sites, rng, ideal_auc, width=32)})
        return sweep_layers(gather_examples(data, find_target(data, None)), [DEEP], permutations=39)

    a_home, a_away, b_home, b_away = (reading(ORDINARY) for _ in range(4))
    sharp, also_sharp = reading(SHARP), reading(SHARP)
    designs = {
        "equally good readers": [(a_home, b_away), (b_home, a_away)],
        "one better reader": [(sharp, b_away), (b_home, also_sharp)],
        "a home advantage": [(sharp, b_away), (also_sharp, a_away)],
    }
    for name, pairs in designs.items():
        yield name, home_advantage(["A", "B"], pairs).verdicts


def planted(run: selfrec.Run, rng: np.random.Generator, games: int, ideal_auc: float) -> Outcome:
    """Two layers as wide as SmolLM2-135M's, one of which holds the signal."""
    sites = run.sites[run.sites["game_id"].isin(rng.choice(run.game_ids, games, replace=False))]
    sites = sites[sites["source"].notna()].reset_index(drop=True)
    strengths = {0: 0.5, DEEP: ideal_auc}
    layers = {layer: signal_in_noise(sites, rng, auc, 576) for layer, auc in strengths.items()}
    data = Altered(run, layers, sites=sites)
    result = selfrec.probe(data, layers=list(layers), permutations=39, save=False)
    return f"planted, ideal AUC {ideal_auc:.2f}", result.verdicts
