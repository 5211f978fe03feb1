"""Attention from the answer position to each span."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from selfrec.analyses.causal.pairs import Pair, Side
from selfrec.analyses.causal.tracer import FINAL, Trace, Tracer
from selfrec.core.layers import Layer
from selfrec.core.selection import Focus, Target, select


@dataclass(frozen=True)
class SpanAttention:
    """Spans of the target's two classes, and the attention that each gets."""

    spans: pd.DataFrame
    attention: np.ndarray
    """`[span, layer, head]`, for each token of the span."""

    @classmethod
    def join(cls, parts: Sequence["SpanAttention"]) -> "SpanAttention":
        spans = pd.concat([part.spans for part in parts], ignore_index=True)
        return cls(spans, np.concatenate([part.attention for part in parts]))

    def where(self, mask: pd.Series | np.ndarray) -> "SpanAttention":
        return self.rows(np.flatnonzero(mask))

    def rows(self, rows: np.ndarray) -> "SpanAttention":
        return SpanAttention(self.spans.iloc[rows].reset_index(drop=True), self.attention[rows])

    def by_game(self) -> dict[tuple[int, int], np.ndarray]:
        """The mean `[layer, head]` of each game, by game and group."""
        games = self.spans.groupby(["game_id", "group_id"]).indices
        return {game: self.attention[rows].mean(0) for game, rows in games.items()}


@dataclass(frozen=True)
class SpanChoice:
    """What the game says to look at."""

    target: Target
    focus: Focus | None

    def of(self, side: Side) -> pd.DataFrame:
        """The spans that hold text by either class, whether or not a probe could use them."""
        spans = side.spans
        kept = select(spans, {"role": self.target.where.get("role", list(spans["role"]))})
        marker = select(spans, self.focus.where) if self.focus else False
        spans = spans.assign(positive=select(spans, self.target.positive), marker=marker)
        return spans[kept & spans["positions"].map(bool)]


@torch.no_grad()
def attention_to_spans(
    tracer: Tracer,
    pair: Pair,
    number: int,
    trace: Trace,
    choice: SpanChoice,
    layers: Sequence[Layer],
) -> tuple[SpanAttention, np.ndarray]:
    """One side's spans, and its whole pattern `[layer, head, key]`."""
    side = pair.sides[number]
    answer, spans = side.answering[0], choice.of(side)
    pattern = tracer.attention(trace, answer, layers).numpy()
    surprisals = []
    for span in spans["positions"] if number == 0 else ():
        logits = tracer.model.logits(trace.kept[FINAL][span.start - 1 : span.stop - 1])
        ids = torch.tensor(side.reading.ids[span.start : span.stop], device=logits.device)
        surprisals.append(float(torch.nn.functional.cross_entropy(logits, ids)))
    spans = spans.assign(
        game_id=pair.contrast.game_id,
        group_id=pair.contrast.group_id,
        side=number,
        distance=[answer - span[-1] for span in spans["positions"]],
        tokens=spans["positions"].map(len),
        surprisal=surprisals or np.nan,
    )
    each = [pattern[..., span.start : span.stop].mean(-1) for span in spans["positions"]]
    return SpanAttention(spans, np.array(each).reshape(-1, *pattern.shape[:2])), pattern
