"""Drawing tokens so that a draw depends on its seed alone, and never on the batch.

Both samplers use the Gumbel-max trick, whose result rounding almost never changes.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

# SplitMix64's constants, as signed integers.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64
_UNIFORM_BITS = 23  # With more, float32 would round the largest up to 1.


def draw_on_host(log_probs: Tensor, temperature: float, rng: np.random.Generator) -> int:
    """Draw one token or option on the CPU. Stored runs depend on exactly these draws."""
    scores = log_probs.cpu().numpy()
    if temperature == 0:
        return int(rng.choice(np.flatnonzero(scores == scores.max())))
    return int(np.argmax(scores / temperature - np.log(rng.standard_exponential(len(scores)))))


def draw_on_device(
    logits: Tensor, temperature: float, seeds: Sequence[int], steps: Sequence[int]
) -> Tensor:
    """A token for each row of `[row, vocabulary]`.

    It draws a block of the vocabulary, and then a token in that block. That is the same
    distribution, and needs only twice the root of the vocabulary's size in noise.
    """
    if temperature == 0:  # Ties are drawn evenly.
        logits = torch.where(logits == logits.amax(-1, keepdim=True), 0.0, -math.inf)
    elif temperature != 1:
        logits = logits / temperature
    width = math.isqrt(logits.shape[1] - 1) + 1
    padded = functional.pad(logits, (0, -logits.shape[1] % width), value=-math.inf)
    blocks = rearrange(padded, "row (block token) -> row block token", token=width)
    noise = _gumbel(seeds, steps, width + blocks.shape[1], logits.device)
    block = (blocks.logsumexp(-1) + noise[:, width:]).argmax(-1)
    inside = blocks[torch.arange(len(blocks), device=logits.device), block]
    return block * width + (inside + noise[:, :width]).argmax(-1)


def _gumbel(seeds: Sequence[int], steps: Sequence[int], count: int, device: torch.device) -> Tensor:
    """Gumbel noise from an integer hash, which is the same on every device."""
    seed, step = torch.tensor([seeds, steps], device=device)
    streams = _mixed(_mixed(seed) + step * _STEP)
    bits = _mixed(streams[:, None] + torch.arange(count, device=device) * _STEP)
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
