"""Answering `Examine`: a choice under random read-outs, and the damage that its edits do."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import normalize

from selfrec.core.messages import Prompt
from selfrec.core.requests import Examine, Reply, Request
from selfrec.core.seeds import derive_rng
from selfrec.models.chat.encoding import Encoding
from selfrec.models.engine.reading import Engine
from selfrec.models.model import HookedModel
from selfrec.models.weights import weight_of

_READOUTS = 64
"""Of each kind."""


@torch.no_grad()
def examined(
    model: HookedModel,
    engine: Engine,
    encode: Callable[[Prompt, Sequence[str]], Encoding],
    requests: Sequence[Request],
    replies: Sequence[Reply],
) -> list[Reply]:
    """The replies, with `readouts` and both kinds of damage in those that answer an `Examine`."""
    asked, readings = [], []
    for i, request in enumerate(requests):
        if isinstance(ask := request.ask, Examine):
            whole, pair = (
                encode(request.prompt, options).ending_in(request.end)
                for options in (ask.options, [ask.options[each] for each in ask.pair])
            )
            edited = list(whole.token_edits(request.edits))
            # The engine gives the hidden state before each position that is kept.
            keep = [at + 1 for at in edited if at + 1 < len(whole.ids)]
            asked.append((i, whole.tails, pair.tails, edited))
            readings.append(model.reading(pair, request.edits))
            readings += [model.reading(whole, edits, keep) for edits in ((), request.edits)]
    found, rows_of = list(replies), cache(lambda token: _unembedding_rows(model, token))
    paths = iter(engine.read(readings) if asked else ())
    for i, options, (first, second), edited in asked:
        hidden, *both = next(paths)[-1].hidden, next(paths), next(paths)
        readouts = normalize(rows_of(first[0]) - rows_of(second[0])) @ hidden.cpu().double()
        states = [path[at].hidden for at in (-1, *edited) for path in both]
        at_answer, *in_text = model.logits(torch.stack(states)).split(2)
        found[i] = replace(
            found[i],
            readouts=tuple(readouts.tolist()),
            damage=float(damage(at_answer, options)[1]),
            text_damage=fmean([float(damage(logits)[1]) for logits in in_text] or [0]),
        )
    return found


def damage(logits: Tensor, tails: Sequence[Sequence[int]] = ()) -> Tensor:
    """KL divergence of each row's next token from the first row's.

    Any options count as one outcome, so that moving the answer is not damage.
    """
    log_probs = logits.log_softmax(-1)
    is_option = torch.zeros_like(log_probs[0], dtype=torch.bool)
    is_option[[tail[0] for tail in tails]] = True
    merged = torch.cat([log_probs[:, ~is_option], log_probs[:, is_option].logsumexp(1, True)], 1)
    return (merged[0].exp() * (merged[0] - merged)).nansum(1).clamp(min=0)


def _unembedding_rows(model: HookedModel, token: int) -> Tensor:
    """The token's own row, then those of the random tokens and vectors that stand for it."""
    unembedding = weight_of(model.bridge.unembed.original_component)
    rng = derive_rng("random read-outs", token)
    others = rng.integers(min(len(model.chat.tokenizer), len(unembedding)), size=_READOUTS)
    vectors = torch.tensor(rng.standard_normal((_READOUTS, unembedding.shape[1])))
    return torch.cat([unembedding[[token, *others.tolist()]].cpu().double(), vectors])
