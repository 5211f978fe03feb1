"""Reading the attention of a set of games."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from selfrec.analyses.attend.matching import Matching, match_controls
from selfrec.analyses.attend.spans import SpanAttention, SpanChoice, attention_to_spans
from selfrec.analyses.causal.pairs import Pair
from selfrec.analyses.causal.tracer import Tracer
from selfrec.core.layers import Layer
from selfrec.core.progress import progress
from selfrec.models.hooks import hook_name
from selfrec.run import Run

# The games whose every token's attention is kept, for the report's explorer.
_SHOWN_GAMES = 3


@dataclass
class Survey:
    parts: list[SpanAttention] = field(default_factory=list)
    sinks: list[np.ndarray] = field(default_factory=list)
    outputs: dict[Layer, list[torch.Tensor]] = field(default_factory=dict)
    """All heads' outputs at the answer position."""
    shown: list[dict[str, Any]] = field(default_factory=list)

    @cached_property
    def attended(self) -> SpanAttention:
        return SpanAttention.join(self.parts)

    @cached_property
    def matching(self) -> Matching:
        return match_controls(self.attended)


def survey(
    tracer: Tracer, pairs: Sequence[Pair], choice: SpanChoice, layers: Sequence[Layer]
) -> Survey:
    found = Survey()
    for count, pair in enumerate(progress("Reading attention", pairs)):
        with tracer.traces(pair.readings) as traces:
            for number, (side, trace) in enumerate(zip(pair.sides, traces, strict=True)):
                attended, pattern = attention_to_spans(tracer, pair, number, trace, choice, layers)
                found.parts.append(attended)
                found.sinks.append(pattern[..., 0])
                for layer in layers:
                    output = trace.kept[hook_name("head", layer)][side.answering[0]]
                    found.outputs.setdefault(layer, []).append(output.clone())
                if number == 0 and count < _SHOWN_GAMES:
                    name = f"{pair.contrast.game_id}/{pair.contrast.original.name}"
                    rounded = pattern.astype(float).round(4).tolist()
                    found.shown += [
                        {"transcript_id": name, "layer": layer, "head": head, "attention": row}
                        for layer, rows in zip(layers, rounded, strict=True)
                        for head, row in enumerate(rows)
                    ]
    return found


def moved_markers(
    run: Run, tracer: Tracer, pairs: Sequence[Pair], choice: SpanChoice, layers: Sequence[Layer]
) -> SpanAttention | None:
    """The model's own markers, each where the game shows it as another author's."""
    parts = []
    for pair in pairs:
        if contrast := run.game.moved_focus(run.record(pair.contrast.game_id)):
            moved = Pair.of(tracer.model, run.as_played(contrast))
            with tracer.traces(moved.readings[1:]) as (trace,):
                attended, _ = attention_to_spans(tracer, moved, 1, trace, choice, layers)
            spans = choice.of(pair.sides[0]).query("marker and positive")
            own = set(zip(spans["turn"], spans["text"], strict=True))
            shown = zip(attended.spans["turn"], attended.spans["text"], strict=True)
            parts.append(
                attended.where(~attended.spans["positive"] & np.array([s in own for s in shown]))
            )
    return SpanAttention.join(parts) if parts else None
