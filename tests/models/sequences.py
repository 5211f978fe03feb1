"""Sequences with shared prefixes, and decoding them on an engine without a sampler."""

import numpy as np
import torch

from selfrec.models.engine.reading import Reading
from tests import tiny


def tokens(count, seed):
    return [10 + seed, *np.random.default_rng(seed).integers(10, 999, count - 1).tolist()]


def nested_prompts():
    """Seven ragged rows: six under one opening, in two groups, and one that shares nothing."""
    opening, rows = tokens(70, 0), [tokens(90, 1)]
    for group, length in ((2, 40), (3, 75)):
        middle = tokens(length, group)
        rows += [[*opening, *middle, *tokens(14 + 3 * i, 4 + i)] for i in range(3)]
    return rows


def decode(engine, rows, steps):
    """Add tokens to these lists, a step at a time, and return the nodes at their ends."""
    ends = [path[-1] for path in engine.read([Reading(list(row), grows=True) for row in rows])]
    for _ in range(steps):
        for i, row in enumerate(rows):
            row.append(10 + (i + 7 * len(row)) % 900)
        added = [(end, row[-1]) for end, row in zip(ends, rows, strict=True)]
        ends = engine.advance(added, keep=False) or decode(engine, rows, 0)
    return ends


def assert_plain(engine, rows, ends, network):
    expected = torch.stack([tiny.plain_streams(network, row)[1][-1] for row in rows])
    torch.testing.assert_close(next(engine.logits(ends)).cpu(), expected, atol=2e-4, rtol=1e-4)
