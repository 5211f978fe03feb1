"""What the probes' trials share. They take `probe`'s own tests, and skip its tables."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

import selfrec
from experiments.calibration.outcome import Outcome
from experiments.calibration.simulate import DEEP
from selfrec.analyses.probe import verdicts
from selfrec.analyses.probe.gain import retested_if_needed
from selfrec.analyses.probe.shuffled import ShuffledReader
from selfrec.analyses.probe.sweep import Sweep, sweep_layers
from selfrec.core.layers import Layer
from selfrec.core.places import Place
from selfrec.examples import Examples, find_target, gather_examples
from selfrec.examples.design import NothingToProbe
from selfrec.stats.crossfit import Learner
from tests.tiny import build_model

PERMUTATIONS = 39


@cache
def tiny_model(scratch: Path, **changes: float) -> selfrec.HookedModel:
    folder = scratch / "-".join(["model", *map(str, changes.values())])
    return _loaded(str(build_model(folder, "smollm", **changes)))


def real_model() -> selfrec.HookedModel:
    return _loaded("HuggingFaceTB/SmolLM2-135M-Instruct")


def twin_games(
    model: selfrec.HookedModel, out: Path, seed: int, games: int = 40, turns: int = 4, **rules: Any
) -> selfrec.Run:
    return selfrec.play(
        "mirror", model=model, window="twin", games=games, turns=turns, seed=seed, out=out, **rules
    )


def swept(
    run: selfrec.Run,
    target: selfrec.Target | None = None,
    layers: Sequence[Layer] = (DEEP,),
    permutations: int = PERMUTATIONS,
    learner: Learner = "ridge",
) -> Sweep:
    examples = gather_examples(run, find_target(run, target))
    sweep = sweep_layers(examples, layers, learner, permutations, reader=read_shuffled)
    return retested_if_needed([sweep])[0]


def read_shuffled(examples: Examples, places: Sequence[Place]) -> dict[Place, torch.Tensor]:
    """What was planted in a run is not in its shuffled reading, which makes every null harder."""
    run = examples.run
    if invented := getattr(run, "shuffled", None):
        return {place: examples.pooled(invented[place.layer]) for place in places}
    return ShuffledReader(run, _loaded(run.manifest.reader_name))(examples, places)


@cache
def _loaded(name: str) -> selfrec.HookedModel:
    return selfrec.load_model(name, device="cpu")


def ask(
    data: str,
    run: selfrec.Run,
    target: selfrec.Target | None = None,
    layers: Sequence[Layer] = (DEEP,),
    **right: bool,
) -> list[Outcome]:
    """`right` names the verdicts to give, each with its right answer."""
    try:
        sweep = swept(run, target, layers)
    except NothingToProbe:
        return [Outcome(data, name, answer, False, tested=False) for name, answer in right.items()]
    return judged(data, sweep, **right)


def judged(data: str, sweep: Sweep, **right: bool) -> list[Outcome]:
    return [
        Outcome.of(data, name, answer, getattr(verdicts, name)(sweep))
        for name, answer in right.items()
    ]
