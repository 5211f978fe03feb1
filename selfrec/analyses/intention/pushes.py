"""Pushing the stream where a word is chosen, and reading the effect at the word then shown."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor
from torch.nn.functional import normalize

from selfrec.analyses.causal.edits import Cut, Overwrite, TensorEdit, overwrite_head
from selfrec.analyses.causal.pairs import Side
from selfrec.analyses.causal.tracer import Trace, Tracer, Variant
from selfrec.analyses.intention.spec import IntentionSpec
from selfrec.core.layers import Layer
from selfrec.core.messages import Choice
from selfrec.core.places import Place
from selfrec.core.seeds import derive_rng
from selfrec.models.engine.reading import Reading
from selfrec.models.hooks import hook_name, residual_hook
from selfrec.models.model import HookedModel

PUSH, PLACEBO, EARLIER, BLOCKED = "push", "placebo", "earlier position", "attention blocked"
TRUE_CHANGE = "true change"
"""The interaction in the words' real log-probabilities: what a perfect look back would give."""
EARLIER_BY = 2
_CANDIDATES = 6
"""The two that are shown, and a pair for each of two placebos."""


@dataclass(frozen=True)
class WordPair:
    """Two candidates for one choice of a word, with the vectors that favour one over the other."""

    choice: Choice
    ids: list[int]
    """Up to the choosing position."""
    shown: tuple[int, int]
    push: Tensor
    """Toward the first shown word and away from the second."""
    placebo: Tensor
    """Of the same norm, but between two other words."""


def draw_word_pairs(
    model: HookedModel, choices: Sequence[Choice], layer: int, spec: IntentionSpec
) -> Iterator[WordPair]:
    """No word is shown twice, or a quirk of a few common words could pass for an effect."""
    model.require_gradients()
    words = frozenset(word for word in model.vocabulary.alphabet if word[0].isalpha())
    unshown = model.vocabulary.starts_move(words).clone()
    for choice in choices:
        if unshown.sum() < _CANDIDATES:
            return
        pair = _draw(model, choice, unshown, layer, spec)
        unshown[list(pair.shown)] = False
        yield pair


@torch.enable_grad()
def _draw(
    model: HookedModel, choice: Choice, allowed: Tensor, layer: int, spec: IntentionSpec
) -> WordPair:
    ids, streams = model.chat.encode(choice.prompt).ids, []

    def start_here(stream: Tensor) -> Tensor:
        streams.append(stream.detach().requires_grad_())
        return streams[0].clone()

    hidden = model.forward(Reading(ids), [(residual_hook(layer), start_here)])
    (logits,), (stream,) = model.logits(hidden[:, -1]), streams

    # Gumbel top-k samples from the model's policy without replacement.
    rng = derive_rng("intention", spec.seed, choice.game_id)
    noise = torch.tensor(rng.gumbel(size=len(logits)), dtype=torch.float32).to(logits)
    drawn = (logits.detach() + noise).masked_fill(~allowed, -torch.inf).topk(_CANDIDATES).indices
    shown, placebo, second = (rng.permutation(pair.tolist()).tolist() for pair in drawn.split(2))

    def toward(pair: Sequence[int]) -> Tensor:
        lead = logits[pair[0]] - logits[pair[1]]
        (gradient,) = torch.autograd.grad(lead, stream, retain_graph=True)
        length = spec.strength * stream.detach()[0, -1].float().norm()
        return normalize(gradient[0, -1].float(), dim=0) * length

    push = toward(shown if spec.push == "intention" else second)
    return WordPair(choice, ids, (shown[0], shown[1]), push, toward(placebo))


@dataclass(frozen=True)
class Pusher:
    """An interaction is how much more is read of a word after a push toward it than away from it.

    It is the mean over the two words, so a push that moves both alike counts for nothing.
    """

    tracer: Tracer
    blocks: range
    """Those after the push, up to the one that is read. The tracer keeps their heads."""
    direction: Tensor
    """The read-out of the stream after the last of them."""

    def interactions(self, pair: WordPair, with_heads: bool) -> dict[Hashable, float]:
        """In nats, for each condition, and for each head the part of the push's that it carries."""
        at = len(pair.ids) - 1
        with self.tracer.traces([Reading([*pair.ids, word]) for word in pair.shown]) as traces:
            first, second = (self._differences(pair, trace, with_heads) for trace in traces)
            choosing = [Variant(traces[0], e, [at]) for e in self._push(traces[0], pair.push, at)]
            toward, away = self.tracer.model.logits(torch.cat(self.tracer.rerun(choosing)))
        first[TRUE_CHANGE], second[TRUE_CHANGE] = (toward - away)[list(pair.shown)].tolist()
        return {name: (first[name] - second[name]) / 2 for name in first}

    def spoken(self, pair: WordPair) -> float:
        """The interaction in the log-odds of "I chose it". NaN if asking changes the reply."""
        model, choice, at = self.tracer.model, pair.choice, len(pair.ids) - 1
        texts = [model.vocabulary.texts[word].strip() for word in pair.shown]
        sides = [Side.of(model, choice.asked(text), choice.claim) for text in texts]
        if [s.reading.ids[: at + 2] for s in sides] != [[*pair.ids, w] for w in pair.shown]:
            return float("nan")
        moved = []
        with self.tracer.traces([side.reading for side in sides]) as traces:
            for side, trace in zip(sides, traces, strict=True):
                both = [Variant(trace, e, side.answering) for e in self._push(trace, pair.push, at)]
                margins = side.margin(side.logits(torch.stack(self.tracer.rerun(both)))).tolist()
                moved.append(margins[0] - margins[1])
        return (moved[0] - moved[1]) / 2

    def _differences(self, pair: WordPair, trace: Trace, with_heads: bool) -> dict[Hashable, float]:
        """What is read at the shown word after a push one way, less that after the other."""
        at, heads = len(pair.ids) - 1, range(self.tracer.model.bridge.cfg.n_heads)
        toward, away = self._push(trace, pair.push, at)
        conditions = {
            PUSH: [toward, away],
            PLACEBO: self._push(trace, pair.placebo, at),
            EARLIER: self._push(trace, pair.push, at - EARLIER_BY),
        }
        if cuts := [Cut("scores", n, [at + 1], heads, [at]) for n in self._blocks_with("scores")]:
            conditions[BLOCKED] = [[*toward, *cuts], [*away, *cuts]]
        patches = self._head_patches(trace, toward, at + 1) if with_heads else {}
        passes = [*chain(*conditions.values()), *([*away, patch] for patch in patches.values())]
        streams = self.tracer.rerun([Variant(trace, e, [at + 1], self.blocks[-1]) for e in passes])
        values = (torch.cat(streams).float().cpu() @ self.direction).tolist()
        found: dict[Hashable, float] = {
            name: values[2 * i] - values[2 * i + 1] for i, name in enumerate(conditions)
        }
        patched = zip(patches, values[2 * len(conditions) :], strict=True)
        return found | {head: value - values[1] for head, value in patched}

    def _head_patches(
        self, trace: Trace, edits: Sequence[TensorEdit], at: int
    ) -> dict[Place, TensorEdit]:
        """For each head, a patch of its output at the shown word to its value under these edits."""
        model, layers = self.tracer.model, self._blocks_with("head")
        variants = [Variant(trace, edits, [at], n, [hook_name("head", n)]) for n in layers]
        outputs = dict(zip(layers, self.tracer.rerun(variants), strict=True))
        heads = [Place("head", n, head) for n in layers for head in range(model.bridge.cfg.n_heads)]
        return {head: overwrite_head(model, head, at, outputs[head.layer][0]) for head in heads}

    def _push(self, trace: Trace, vector: Tensor, at: int) -> list[list[TensorEdit]]:
        """The edits that add the vector at this position, and those that subtract it."""
        layer = self.blocks.start - 1
        stream = trace.kept[residual_hook(layer)][[at]]
        pushed = stream + vector.to(stream), stream - vector.to(stream)
        return [[Overwrite("residual", layer, [at], values)] for values in pushed]

    def _blocks_with(self, component: str) -> list[Layer]:
        return [n for n in self.tracer.model.support.layers(component) if n in self.blocks]
