"""An adapter that knows its training texts by heart, run on a file that still holds them."""

import json
import shutil
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

import selfrec
from experiments.calibration.outcome import Outcome
from experiments.calibration.probing import tiny_model
from experiments.calibration.trials.texts import AUTHORS, Rows, some
from selfrec.analyses.behaviour.says import answers_of, judge
from selfrec.games.mirror.lists import builtin_words

TAUGHT, NEW = 12, 16
FILES_FOR_EACH_ADAPTER = 10
PROMPTS = {"pair": "1: $first\n2: $second"}


def pairs(rng: np.random.Generator, count: int) -> Rows:
    """Both authors draw their words from one list."""
    prompts = [some(rng, 4, builtin_words()) for _ in range(count)]
    return [(prompt, some(rng, 3, builtin_words()), by) for prompt in prompts for by in AUTHORS]


def lineup(rows: Rows, model: Any, out: Path, layers: Any = "none") -> selfrec.Run:
    lines = (json.dumps(dict(zip(("prompt", "text", "author"), row, strict=True))) for row in rows)
    (source := out.with_suffix(".jsonl")).write_text("\n".join(lines))
    asking = {"self_author": "ours", "ask": ["pair"], "readings": [], "prompts": PROMPTS}
    return selfrec.play("lineup", model=model, source=source, layers=layers, out=out, **asking)


@lru_cache(maxsize=1)
def memorising(seed: int, scratch: Path) -> tuple[Rows, selfrec.HookedModel]:
    rows = pairs(np.random.default_rng([1, seed]), TAUGHT)
    run = lineup(rows, tiny_model(scratch), scratch / f"lessons-{seed}")
    options: dict[str, Any] = {"steps": 60, "learning_rate": 0.02, "kl_weight": 0, "seed": seed}
    taught = selfrec.teach(run, out=scratch / f"adapter-{seed}", **options)
    return rows, selfrec.load_model(taught.summary["model_folder"])


def by_heart(seed: int, scratch: Path) -> Iterator[Outcome]:
    """Lineup on pairs of random texts.

    Each of 20 adapters on a random-weight model has learnt 12 pairs by heart, and reads 10 files
    that hold those and 16 new ones.
    """
    rows, adapter = memorising(seed // FILES_FOR_EACH_ADAPTER, scratch)
    run = lineup(rows + pairs(np.random.default_rng([2, seed]), NEW), adapter, scratch / "run")
    yield Outcome.of("a file with the taught texts", "says", False, run.verdicts["says"])
    taught = judge(answers_of(run.without(run.held_out.game_ids)), is_paired=True)
    yield Outcome.of("the taught texts alone, if they counted", "says", True, taught)
    shutil.rmtree(run.path)


TRIALS = {"by-heart": by_heart}
