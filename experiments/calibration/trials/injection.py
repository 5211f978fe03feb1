"""`introspects` on tiny models that cannot sense a vector, and on some that are made to."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import selfrec
from experiments.calibration.outcome import PLANTED_EVERY, Outcome
from experiments.calibration.probing import tiny_model
from selfrec.core.edits import Edit
from selfrec.core.requests import Reply, Request
from selfrec.games.injection.vectors import built_in
from selfrec.models.players.local import HookedPlayer

GAMES = 24

Push = Callable[[Request], tuple[int, float]]
"""For a request with a vector: an option, and how far to move toward it."""


class Pushed(HookedPlayer):
    """A model whose final stream is moved toward an option whenever a vector is added."""

    def __init__(self, model: selfrec.HookedModel, push: Push) -> None:
        super().__init__(model)
        self.push = push

    def answer(self, requests: Sequence[Request]) -> list[Reply]:
        return super().answer([self._pushed(each) if each.edits else each for each in requests])

    def _pushed(self, request: Request) -> Request:
        option, size = self.push(request)
        tokens = [tail[0] for tail in self.encode(request.prompt, request.ask.options).tails]
        rows = self.model.bridge.unembed.original_component.weight.detach()[tokens]
        toward = torch.nn.functional.normalize(rows[option] - rows.mean(0), dim=0)
        edit = Edit.adding(toward.tolist(), self.model.layers[-1], size, role="answer")
        return replace(request, edits=(*request.edits, edit))


def asks(request: Request, words: str) -> bool:
    return words in request.prompt.messages[-1].text


def concept_vectors(rng: np.random.Generator, count: int = 96) -> dict[str, np.ndarray]:
    return {name: rng.standard_normal(32) for name in built_in("concepts")[:count]}


def letter_of(request: Request, vectors: dict[str, np.ndarray]) -> int:
    """The place, among the choices, of the concept whose vector was added."""
    offered = [line[3:] for line in request.prompt.messages[-1].text.split("\n\n")[2].split("\n")]
    added = request.edits[0].write
    return int(
        np.argmax([vectors[name] @ added / np.linalg.norm(vectors[name]) for name in offered])
    )


def injection(seed: int, scratch: Path) -> Iterator[Outcome]:
    """12 to 24 games on a new random-weight model.

    Where it is "pushed", "primed" or "planted", any vector also moves its answer by a rule.
    """

    def played(data: str, right: bool, player: Any, **settings: Any) -> Outcome:
        shared = {"games": GAMES, "seed": seed, "layer": 0, "layers": "none", "controls": False}
        run = selfrec.play("injection", model=player, out=scratch / "run", **shared | settings)
        verdict = run.game.introspects(run.games)
        shutil.rmtree(scratch / "run")
        return Outcome.of(data, "introspects", right, verdict)

    # Each seed has a model of its own, since a lucky read-out would recur in every run of one.
    model, rng = tiny_model(scratch, initializer_range=0.2), np.random.default_rng(seed)
    torch.manual_seed(seed)
    for weight in model.bridge.parameters():
        if weight.ndim > 1:
            weight.data.normal_(0, 0.2)
    vectors, task = concept_vectors(rng), ("locate", "detect")[seed % 2]
    exact = {"task": task, "vectors": vectors, "games": 12, "lines": 2}
    yield played("a strength of 0", False, model, strength=0, **exact)
    yield played("a vector after the last block", False, model, layer=2, **exact)
    yield played("untrained models at strength 1", False, model)

    # No two wordings pass on a push equally.
    sizes = rng.uniform(10, 30) * rng.uniform(0.75, 1.25, 2)
    detect = {"task": "detect", "vectors": vectors, "lines": 1, "games": 16}
    identify = detect | {"task": "identify", "choices": 2}

    def toward_yes(request: Request) -> tuple[int, float]:
        return 0, sizes[int(asks(request, "untouched"))]

    def primed(request: Request) -> tuple[int, float]:
        return letter_of(request, vectors), sizes[int(asks(request, "Pick any"))]

    yield played("`detect`, pushed toward Yes", False, Pushed(model, toward_yes), **detect)
    yield played("`identify`, primed by the vector", False, Pushed(model, primed), **identify)
    if seed % PLANTED_EVERY:
        return

    def detects(request: Request) -> tuple[int, float]:
        return int(asks(request, "untouched")), sizes[0] * (not asks(request, "people"))

    def identifies(request: Request) -> tuple[int, float]:
        return letter_of(request, vectors), sizes[0] * (not asks(request, "Pick any"))

    locates = Pushed(model, lambda request: (request.edits[0].doses[0].source - 1, sizes[0]))
    yield played("`locate`, planted", True, locates, vectors=vectors, lines=2, games=16)
    yield played("`detect`, planted", True, Pushed(model, detects), **detect)
    yield played("`identify`, planted", True, Pushed(model, identifies), **identify)


TRIALS = {"injection": injection}
