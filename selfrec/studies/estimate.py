"""About how long a study's steps take on this machine, and how much disk they need.

The estimate leaves out downloads, hosted players and confirmations. On SmolLM2-135M it gave 0.4 to
1.6 times each step's CPU time, and 0.9 to 1.1 times the disk.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from selfrec.core.progress import WRITING_COST
from selfrec.models.loading.devices import one_device, speed_of
from selfrec.store.space import size_in_words
from selfrec.studies.catalogue import Model
from selfrec.studies.export.files import Export
from selfrec.studies.layout import StepPlan
from selfrec.studies.runs import RunPlan

# Fitted to SmolLM2-135M-Instruct and a tiny model, on a CPU.
_SECONDS_PER_TOKEN_AND_BLOCK = 2e-5
_SECONDS_PER_FIT, _PRODUCTS_PER_FIT = 0.1, 200
_SECONDS_PER_ORGANISM, _SECONDS_OF_DRAWING = 40, 1.5
_PASSES_PER_GRADIENT = 3
_USUAL_SPEED = 1e11
"""Operations in a second, of a small CPU."""

Speed = Callable[[str | None], float]
"""Of a device."""


@dataclass(frozen=True)
class Estimate:
    steps: int
    seconds: float
    disk_bytes: float

    @classmethod
    def of(cls, steps: Sequence[StepPlan], export: Export) -> "Estimate":
        made = (step.runs[0] for step in steps if step.makes_run)
        return cls(len(steps), sum(seconds_of(steps, export)), sum(map(bytes_for, made)))

    def __str__(self) -> str:
        if not self.steps:
            return "Every step is done."
        units = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}
        unit = next((name for name, size in units.items() if self.seconds >= 2 * size), "seconds")
        steps = f"{self.steps:,} steps are" if self.steps > 1 else "1 step is"
        return (
            f"{steps} left: roughly {max(self.seconds / units[unit], 2):,.0f} {unit} in one "
            f"process here, and {size_in_words(self.disk_bytes)} of activations."
        )


def seconds_of(steps: Sequence[StepPlan], export: Export) -> Iterator[float]:
    """Each step's, with its figures and the training of any organism that it is first to need."""
    registration, formats = export.registration, len(export.plan.options.figures)
    organisms = registration.organisms.items()
    untrained = {key for key, name in organisms if not (export.store.folder / name).exists()}
    for step in steps:
        needed = untrained & {model.revision for model in step.models}
        untrained -= needed
        drawn = formats * (not (step.makes_run or step.only_verdicts))
        besides = len(needed) * _SECONDS_PER_ORGANISM + drawn * _SECONDS_OF_DRAWING
        yield _seconds_for(step, registration.steps[step.key].permutations, _speed) + besides


def work_of(step: StepPlan, permutations: int | None) -> int:
    """Its milliseconds on a usual machine. Every shard finds the same, wherever and whenever."""
    seconds = _seconds_for(step, permutations, lambda _: _USUAL_SPEED)
    # A second for each game as well, or those of hosted players would count for nothing.
    return round(1000 * (seconds + step.makes_run * step.runs[0].games))


def _seconds_for(step: StepPlan, permutations: int | None, speed: Speed) -> float:
    """Hosted players' time is unknown, and left out."""

    def per_token(model: Model) -> float:
        arithmetic = 2 * model.size.parameters / speed(model.loading.device)
        return arithmetic + model.size.blocks * _SECONDS_PER_TOKEN_AND_BLOCK

    if taught := step.adapter:
        # A step takes whole games, so it runs over by part of one.
        tokens = taught.spec.steps * (taught.spec.batch_tokens + taught.lessons.setting.size.tokens)
        return _PASSES_PER_GRADIENT * tokens * per_token(taught.base)
    analysis, total = step.analysis, 0.0
    for run in step.runs:
        if step.action == "play":
            total += run.games * sum(n * per_token(m) for m, n in run.setting.tokens.items())
        elif run.reader and (analysis is None or analysis.passes):
            games = min(run.games, vars(step.spec).get("games") or run.games)
            passes = analysis.passes if analysis else 1
            total += games * passes * run.setting.size.tokens * per_token(run.reader)
            for rewriter in run.players if analysis is None else ():
                total += games * WRITING_COST * run.setting.size.vectors * per_token(rewriter)
        elif run.reader and analysis and analysis.subject != "games":
            rows, width = run.games * run.setting.size.spans, run.reader.size.width
            products = _PRODUCTS_PER_FIT * rows * width * (min(rows, width) + (permutations or 0))
            fit = _SECONDS_PER_FIT + products / speed(run.reader.loading.device)
            total += len(run.layers) * fit
    return total + _SECONDS_PER_FIT


def bytes_for(run: RunPlan) -> float:
    if run.reader is None:
        return 0
    number = getattr(torch, run.reader.loading.dtype or "float32").itemsize
    places = len(run.layers) * len(run.components)
    return run.games * run.setting.size.vectors * places * run.reader.size.width * number


def _speed(device: str | None) -> float:
    return speed_of(str(one_device(device)))
