"""Does the answer follow the truth further than random read-outs do?

Two authors differ, so swapping them shifts the final stream, and every logit with it. An untrained
read-out then follows the truth half the time, and does so again on new games. A trained one,
however weak, is aligned with that shift more closely than random directions are.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from selfrec import stats
from selfrec.analyses.causal.pairs import Pair
from selfrec.models.weights import weight_of
from selfrec.stats.verdicts import ReadoutRank

RANDOM_READOUTS = 4999


@torch.no_grad()
def rank_among_random_readouts(
    pairs: Sequence[Pair], shifts: Iterable[np.ndarray], rng: np.random.Generator
) -> ReadoutRank:
    """Rank the options' logit difference among read-outs with random rows of the unembedding.

    Args:
        pairs: Games with two options, each beside its counterfactual.
        shifts: For each pair, `[d_model]`: the `shift` of `score_conditions(...)[UNCHANGED]`.
        rng: Draws a random token, and a random vector, to stand for each option. Of these two
            kinds of read-out, the one that is harder to beat counts.
    """
    totals: dict[tuple[int, int], Tensor] = {}
    for pair, shift in zip(pairs, shifts, strict=True):
        tails, answer = pair.sides[0].encoding.tails, pair.contrast.answer
        right_and_wrong = tails[answer][0], tails[1 - answer][0]
        totals[right_and_wrong] = totals.get(right_and_wrong, 0) + torch.tensor(shift)
    model, options = pairs[0].sides[0].model, sorted({token for both in totals for token in both})

    def scores(rows: Tensor) -> np.ndarray:
        """From `[option, read-out, d_model]`. Each read-out is scaled to unit length."""
        of = dict(zip(options, rows.float().cpu(), strict=True))
        each = [
            normalize(of[right] - of[wrong]) @ shift for (right, wrong), shift in totals.items()
        ]
        return torch.stack(each).sum(0).numpy()

    unembedding = weight_of(model.bridge.unembed.original_component)
    others = np.setdiff1d(np.arange(len(model.chat.tokenizer))[: len(unembedding)], options)
    shape = len(options), RANDOM_READOUTS
    tokens = unembedding[torch.tensor(rng.choice(others, shape))]
    vectors = torch.tensor(rng.standard_normal((*shape, tokens.shape[-1]), dtype=np.float32))
    (own,), nulls = scores(unembedding[options, None]), [scores(tokens), scores(vectors)]
    beaten = min(float((null < own).mean()) for null in nulls)
    return ReadoutRank(beaten, max(stats.permutation_p(own, null) for null in nulls))
