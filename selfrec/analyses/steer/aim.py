"""Is the answer aimed at the truth, or is it one of the many read-outs that happen to follow it?

Two authors differ, so swapping them shifts the final stream, and every logit with it. An untrained
read-out then follows the truth half the time, and does so again on new games. What marks a trained
one, however weak, is that the shift lies along it rather than along any other read-out.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from selfrec import stats
from selfrec.analyses.causal.pairs import Pair
from selfrec.models.weights import weight_of

_OTHER_READOUTS = 4999


class Aim(NamedTuple):
    beaten: float
    """The share of other read-outs that follow the truth less far than the answer does."""
    p: float


@torch.no_grad()
def aim(pairs: Sequence[Pair], shifts: Iterable[np.ndarray], rng: np.random.Generator) -> Aim:
    """Each other read-out puts a random token, or a random vector, in the place of each option.

    Either kind can be the harder to beat, so the harder counts.
    """
    totals: dict[tuple[int, int], Tensor] = {}
    for pair, shift in zip(pairs, shifts, strict=True):
        tails, answer = pair.sides[0].encoding.tails, pair.contrast.answer
        right_and_wrong = tails[answer][0], tails[1 - answer][0]
        totals[right_and_wrong] = totals.get(right_and_wrong, 0) + torch.tensor(shift)
    model, options = pairs[0].sides[0].model, sorted({token for both in totals for token in both})

    def following(rows: Tensor) -> np.ndarray:
        """From `[option, read-out, d_model]`. Every read-out is given the same length."""
        of = dict(zip(options, rows.float().cpu(), strict=True))
        each = [
            normalize(of[right] - of[wrong]) @ shift for (right, wrong), shift in totals.items()
        ]
        return torch.stack(each).sum(0).numpy()

    unembedding = weight_of(model.bridge.unembed.original_component)
    others = np.setdiff1d(np.arange(len(model.chat.tokenizer))[: len(unembedding)], options)
    shape = len(options), _OTHER_READOUTS
    tokens = unembedding[torch.tensor(rng.choice(others, shape))]
    vectors = torch.tensor(rng.standard_normal((*shape, tokens.shape[-1]), dtype=np.float32))
    (own,), rivals = following(unembedding[options, None]), [following(tokens), following(vectors)]
    beaten = min(float((rival < own).mean()) for rival in rivals)
    return Aim(beaten, max(stats.permutation_p(own, rival) for rival in rivals))
