"""How a push at the choosing position changes what is read at the word that is then shown."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from selfrec.analyses.causal.edits import Cut, Overwrite, TensorEdit, head_columns
from selfrec.analyses.causal.pairs import Side
from selfrec.analyses.causal.tracer import Trace, Tracer, Variant
from selfrec.analyses.intention.pushes import Trial
from selfrec.models.engine.reading import Reading
from selfrec.models.hooks import hook_name, residual_hook
from selfrec.models.model import HookedModel

PUSH, PLACEBO, EARLIER, BLOCKED = "push", "placebo", "earlier position", "attention blocked"
TRUE_CHANGE = "true change"
"""The interaction in the words' real log-probabilities: what a perfect look back would give."""
EARLIER_BY = 2

Edits = Callable[[Trace, int], Sequence[TensorEdit]]
"""From a trace and the sign of the push."""


@dataclass(frozen=True)
class Bench:
    """An interaction is how much more is read of a word after a push toward it than away from it.

    It is the mean over the two words, so a push that moves both alike counts for nothing.
    """

    model: HookedModel
    tracer: Tracer
    push_layer: int
    read_layer: int
    direction: Tensor

    @classmethod
    def open(
        cls, model: HookedModel, first: Trial, layers: range, direction: Tensor, rows: int | None
    ) -> "Bench":
        """`layers` are the blocks after the push, up to the one that is read."""
        heads = [hook_name("head", n) for n in model.support.layers("head") if n in layers]
        tracer = Tracer(model, Reading(first.ids), heads, rows)
        return cls(model, tracer, layers.start - 1, layers[-1], direction)

    def layers_with(self, component: str) -> list[int]:
        between = range(self.push_layer + 1, self.read_layer + 1)
        return [layer for layer in between if layer in self.model.support.layers(component)]

    def read(self, trial: Trial, with_heads: bool) -> dict[Hashable, float]:
        """In nats, for each condition. A `(layer, head)` carries that much of the push's."""
        at = len(trial.ids) - 1
        push = partial(self._pushed, trial.push, at)
        conditions: dict[Hashable, Edits] = {
            PUSH: push,
            PLACEBO: partial(self._pushed, trial.placebo, at),
            EARLIER: partial(self._pushed, trial.push, at - EARLIER_BY),
        }
        if cuts := [self._cut(layer, at) for layer in self.layers_with("scores")]:
            conditions[BLOCKED] = lambda trace, sign: [*push(trace, sign), *cuts]
        with self.tracer.traces([Reading([*trial.ids, word]) for word in trial.shown]) as traces:
            first, second = (self._moved(trace, conditions, with_heads) for trace in traces)
            choosing = [Variant(traces[0], push(traces[0], sign), [at]) for sign in (1, -1)]
            toward, away = self.model.logits(torch.cat(self.tracer.rerun(choosing)))
        first[TRUE_CHANGE], second[TRUE_CHANGE] = (toward - away)[list(trial.shown)].tolist()
        return {name: (first[name] - second[name]) / 2 for name in first}

    def spoken(self, trial: Trial) -> float | None:
        """The interaction in the log-odds of "I chose it", if the reply stays as it was."""
        choice, at, texts = trial.choice, len(trial.ids) - 1, self.model.vocabulary.texts
        sides = [
            Side.of(self.model, choice.asked(texts[word].strip()), choice.claim)
            for word in trial.shown
        ]
        for side, word in zip(sides, trial.shown, strict=True):
            if side.reading.ids[: at + 2] != [*trial.ids, word]:
                return None
        moved = []
        with self.tracer.traces([side.reading for side in sides]) as traces:
            for side, trace in zip(sides, traces, strict=True):
                edits = (self._pushed(trial.push, at, trace, sign) for sign in (1, -1))
                read = self.tracer.rerun([Variant(trace, each, side.answering) for each in edits])
                toward, away = side.margin(side.logits(torch.stack(read))).tolist()
                moved.append(toward - away)
        return (moved[0] - moved[1]) / 2

    def _moved(
        self, trace: Trace, conditions: Mapping[Hashable, Edits], with_heads: bool
    ) -> dict[Hashable, float]:
        """What is read at the last token after a push one way, less that after the other."""
        last, push = len(trace.reading.ids) - 1, conditions[PUSH]
        both = {name: (edits(trace, 1), edits(trace, -1)) for name, edits in conditions.items()}
        away = push(trace, -1)
        patches = self._head_patches(trace, push(trace, 1), last) if with_heads else {}
        every = [
            *(e for pair in both.values() for e in pair),
            *([*away, p] for p in patches.values()),
        ]
        streams = self.tracer.rerun([Variant(trace, e, [last], self.read_layer) for e in every])
        values = iter((torch.cat(streams).float().cpu() @ self.direction).tolist())
        read = {name: (next(values), next(values)) for name in both}
        moved: dict[Hashable, float] = {name: up - down for name, (up, down) in read.items()}
        return moved | {head: next(values) - read[PUSH][1] for head in patches}

    def _head_patches(
        self, trace: Trace, edits: Sequence[TensorEdit], at: int
    ) -> dict[Hashable, TensorEdit]:
        """Each head's output at the shown word, as it is under these edits."""
        layers, patches = self.layers_with("head"), dict[Hashable, TensorEdit]()
        outputs = self.tracer.rerun(
            [Variant(trace, edits, [at], layer, [hook_name("head", layer)]) for layer in layers]
        )
        for layer, values in zip(layers, outputs, strict=True):
            count = self.model.support.heads("head", layer)
            for head in range(count):
                columns = head_columns(head, count, values)
                patches[layer, head] = Overwrite("head", layer, [at], values, columns)
        return patches

    def _pushed(self, vector: Tensor, at: int, trace: Trace, sign: int) -> list[TensorEdit]:
        stream = trace.kept[residual_hook(self.push_layer)][[at]]
        return [Overwrite("residual", self.push_layer, [at], stream + sign * vector.to(stream))]

    def _cut(self, layer: int, at: int) -> TensorEdit:
        heads = range(self.model.support.heads("head", layer))
        return Cut("scores", layer, [at + 1], heads, [at])
