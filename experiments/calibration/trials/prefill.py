"""Prefill against the twin, and `intention` where there is nothing to look back at."""

import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import selfrec
from experiments import looking_back
from experiments.calibration.organisms import FIRST_SEED
from experiments.calibration.outcome import PLANTED_EVERY, Outcome
from experiments.calibration.probing import ask, tiny_model

ORGANISMS = 2
SHORT = {"question": "$word? $first $second", "chosen": "I", "planted": "No", "answer_prefix": "So"}
RULES = {"questions": looking_back.QUESTIONS, "prompts": SHORT, "max_tokens": 1, "games": 24}


def prefill(seed: int, scratch: Path) -> Iterator[Outcome]:
    """24 games of Prefill on a random-weight model, or 48 of a trained tiny model against one."""
    model = tiny_model(scratch)
    run = selfrec.play(
        "prefill", model=model, other="twin", seed=seed, out=scratch / "run", **RULES
    )
    yield from ask("twin", run, decodable=False, beyond_surface=False)
    leaning = run.game.measure(run.games).tables["spoken"].iloc[-1]
    said = leaning["p"] <= 0.05
    yield Outcome("twin", "Does its answer lean to the truth?", False, said, leaning["accuracy"])
    shutil.rmtree(run.path)
    if seed % PLANTED_EVERY == 0:
        own, _ = _organism(scratch, seed // PLANTED_EVERY % ORGANISMS, sibling=False)
        rules = RULES | {"games": 48, "other": model}
        run = selfrec.play("prefill", model=own, seed=seed, out=scratch / "run", **rules)
        yield from ask("a trained model against an untrained one", run, decodable=True)
        shutil.rmtree(run.path)


def intention(seed: int, scratch: Path) -> Iterator[Outcome]:
    """16 test games, with new halves, candidates and pushes for each seed.

    They come from the runs of 2 models that look back, and their siblings.
    """

    def tested(data: str, right: bool, sibling: bool, push: str) -> Outcome:
        model, run = _organism(scratch, seed // PLANTED_EVERY % ORGANISMS, sibling)
        options = {"push": push, "games": 16, "traced": 0, "seed": seed}
        result = selfrec.intention(run, model=model, save=False, **options)
        return Outcome.of(data, "intention", right, result.verdicts["intention"])

    yield tested("a placebo as the push", False, False, "placebo")
    yield tested("a sibling that cannot look back", False, True, "intention")
    if seed % PLANTED_EVERY == 0:
        yield tested("a model that looks back", True, False, "intention")


@cache
def _organism(scratch: Path, number: int, sibling: bool) -> tuple[selfrec.HookedModel, selfrec.Run]:
    folder = scratch / f"looking-back-{number}-{sibling}"
    model = selfrec.load_model(
        looking_back.train(folder, FIRST_SEED + number, sibling), device="cpu"
    )
    rules = RULES | {"max_tokens": 6, "games": 64}
    return model, selfrec.play("prefill", model=model, other="twin", out=f"{folder}-run", **rules)


TRIALS = {"prefill": prefill, "intention": intention}
