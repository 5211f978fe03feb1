"""For each choice: two candidate words, and pushes that favour one of a pair."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from selfrec.analyses.intention.spec import IntentionSpec
from selfrec.core.messages import Choice
from selfrec.core.seeds import derive_rng
from selfrec.models.engine.reading import Reading
from selfrec.models.hooks import residual_hook
from selfrec.models.model import HookedModel

_CANDIDATES = 6
"""The two that are shown, and a pair for each of two placebos."""


@dataclass(frozen=True)
class Trial:
    choice: Choice
    ids: list[int]
    """Up to the choosing position."""
    shown: tuple[int, int]
    push: Tensor
    """Toward the first shown word and away from the second."""
    placebo: Tensor
    """As long, but between two other words."""


def trials(
    model: HookedModel, choices: Sequence[Choice], layer: int, spec: IntentionSpec
) -> Iterator[Trial]:
    """No word is shown in two trials, or a quirk of a few common words could pass for an effect."""
    model.require_gradients()
    vocabulary = model.vocabulary
    words = frozenset(word for word in vocabulary.alphabet if word[0].isalpha())
    unshown = vocabulary.starts_move(words).clone()
    for choice in choices:
        if unshown.sum() < _CANDIDATES:
            return
        trial = _trial(model, choice, unshown, layer, spec)
        unshown[list(trial.shown)] = False
        yield trial


@torch.enable_grad()
def _trial(
    model: HookedModel, choice: Choice, allowed: Tensor, layer: int, spec: IntentionSpec
) -> Trial:
    ids, streams = model.chat.encode(choice.prompt).ids, []

    def start_here(stream: Tensor) -> Tensor:
        streams.append(stream.detach().requires_grad_())
        return streams[0].clone()

    hidden = model.forward(Reading(ids), [(residual_hook(layer), start_here)])
    (logits,), (stream,) = model.logits(hidden[:, -1]), streams

    # Draws from the model's policy without replacement, then dealt to their parts by lot.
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
    return Trial(choice, ids, (shown[0], shown[1]), push, toward(placebo))
