"""Drawing a token for every row of a batch at once, on the device.

A draw depends on its seed alone, never on the batch. Both samplers use the Gumbel-max trick, whose
result rounding almost never changes. Stored runs depend on exactly these draws.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

LEAST_TEMPERATURE = 1e-6
"""Logits are never divided by less, which could overflow."""

# SplitMix64's constants, as signed integers.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64
_UNIFORM_BITS = 23  # With more, float32 would round the largest up to 1.


def draw_moves(scores: Tensor, temperature: float, rngs: Sequence[np.random.Generator]) -> Tensor:
    """A token or an option for each row of `[row, choice]`, with noise from the row's generator."""
    if temperature == 0:  # Ties are drawn evenly.
        ties = (scores == scores.amax(-1, keepdim=True)).cumsum(-1, dtype=torch.int32)
        picks = [rng.integers(n) for rng, n in zip(rngs, ties[:, -1].tolist(), strict=True)]
        return (ties <= ties.new_tensor(picks)[:, None]).sum(-1)
    noise = np.empty(scores.shape, dtype=np.float32)
    for row, rng in zip(noise, rngs, strict=True):
        row[:] = rng.standard_exponential(len(row))
    tempered = scores / max(temperature, LEAST_TEMPERATURE)
    return (tempered - torch.from_numpy(noise).to(scores.device).log_()).argmax(-1)


def draw_tokens(
    logits: Tensor, temperature: float, seeds: Sequence[int], steps: Sequence[int], top_p: float = 1
) -> Tensor:
    """The next token of free text for each row of `[row, vocabulary]`, from its seed and step."""
    if temperature == 0:  # Ties are drawn evenly.
        logits = torch.where(logits == logits.amax(-1, keepdim=True), 0.0, -math.inf)
    elif temperature != 1:
        logits = logits / max(temperature, LEAST_TEMPERATURE)
    seed, step = torch.tensor([seeds, steps], device=logits.device)
    streams = _mixed(_mixed(seed) + step * _STEP)
    if top_p == 1:
        return _gumbel_max(logits, streams)
    return _from_nucleus(logits, logits.softmax(-1), streams, top_p)


def _from_nucleus(logits: Tensor, probs: Tensor, streams: Tensor, top_p: float) -> Tensor:
    """Rejection sampling, which needs no sort.

    A token is in the nucleus if those ranked above it have less than `top_p` in all. If a drawn
    token is not, nor is any below it, so the row draws again among those above.
    """
    tokens = _gumbel_max(logits, streams)
    drawn, ids = logits.gather(1, tokens[:, None]), torch.arange(len(probs.T), device=probs.device)
    # Equal tokens are ranked too, so the nucleus is as large as a sort would make it.
    above = (logits > drawn) | ((logits == drawn) & (ids > tokens[:, None]))
    mass = (probs * above).sum(-1)
    rows = ((mass >= top_p) & (mass > 0)).nonzero()[:, 0]
    if len(rows):
        narrowed = logits[rows].where(above[rows], -math.inf)
        tokens[rows] = _from_nucleus(narrowed, probs[rows], _mixed(streams[rows]), top_p)
    return tokens


def _gumbel_max(logits: Tensor, streams: Tensor) -> Tensor:
    """Draw a block of the vocabulary, and then a token in that block.

    That is the same distribution, and needs only twice the root of the vocabulary's size in noise.
    """
    width = math.isqrt(logits.shape[1] - 1) + 1
    padded = functional.pad(logits, (0, -logits.shape[1] % width), value=-math.inf)
    blocks = rearrange(padded, "row (block token) -> row block token", token=width)
    noise = _gumbel(streams, width + blocks.shape[1])
    block = (blocks.logsumexp(-1) + noise[:, width:]).argmax(-1)
    inside = blocks[torch.arange(len(blocks), device=logits.device), block]
    return block * width + (inside + noise[:, :width]).argmax(-1)


def _gumbel(streams: Tensor, count: int) -> Tensor:
    """Gumbel noise from an integer hash, which is the same on every device."""
    bits = _mixed(streams[:, None] + torch.arange(count, device=streams.device) * _STEP)
    uniform = (_shifted(bits, 64 - _UNIFORM_BITS).float() + 0.5) / 2**_UNIFORM_BITS
    return -(-uniform.log()).log()


def _mixed(bits: Tensor) -> Tensor:
    bits = bits + _STEP
    bits = (bits ^ _shifted(bits, 30)) * _MULTIPLIERS[0]
    bits = (bits ^ _shifted(bits, 27)) * _MULTIPLIERS[1]
    return bits ^ _shifted(bits, 31)


def _shifted(bits: Tensor, by: int) -> Tensor:
    """A logical shift to the right. Torch's own shift is arithmetic."""
    return (bits >> by) & (2 ** (64 - by) - 1)
