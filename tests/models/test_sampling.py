"""The sampler that draws for a whole batch, against the distribution itself."""

import math

import pytest
import torch
from scipy.stats import chi2_contingency, chisquare

from selfrec.models.engine.writing import draw_on_device

DRAWS = 20_000


@pytest.mark.parametrize("temperature", [1.0, 0.5])
@pytest.mark.parametrize("varied", ["seeds", "steps"])
def test_draws_follow_the_softmax(varied, temperature):
    """23 tokens do not fill their blocks, and a whole block is masked."""
    logits = torch.randn(23, generator=torch.Generator().manual_seed(0)) * 0.7
    logits[5:10] = -math.inf
    counters = {"seeds": [0] * DRAWS, "steps": [0] * DRAWS, varied: list(range(DRAWS))}
    drawn = draw_on_device(logits.expand(DRAWS, -1), temperature, **counters).bincount(minlength=23)
    odds, allowed = (logits.double() / temperature).softmax(0), logits.isfinite()
    assert (len(drawn), drawn[~allowed].sum()) == (23, 0)
    assert chisquare(drawn[allowed], DRAWS * odds[allowed]).pvalue > 0.001


def test_one_draw_says_nothing_of_the_next():
    flat, seeds = torch.zeros(DRAWS, 6), range(DRAWS)
    first, second = (draw_on_device(flat, 1, seeds, [step] * DRAWS) for step in (0, 1))
    for a, b in [(first, second), (first[1:], first[:-1]), (first[1:], second[:-1])]:
        assert chi2_contingency((6 * a + b).bincount().view(6, 6)).pvalue > 0.001


@pytest.mark.slow
def test_neither_the_batch_nor_rounding_changes_a_draw():
    """A flat vocabulary is the worst case: a cumulative sum would move most of these draws."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(64, 152_000, generator=generator) * 0.1
    seeds, steps = [2**62 + row for row in range(64)], [3] * 64
    drawn = draw_on_device(logits, 1, seeds, steps)
    rounded = logits + 1e-5 * torch.randn(logits.shape, generator=generator)
    assert draw_on_device(rounded, 1, seeds, steps).equal(drawn)
    assert draw_on_device(logits[7:8], 1, seeds[7:8], [3]) == drawn[7]


def test_temperature_0_takes_the_best_and_splits_ties():
    logits = torch.tensor([1.0, 3.0, 2.9, 0.0, 3.0]).expand(200, -1)
    assert set(draw_on_device(logits, 0, range(200), [0] * 200).tolist()) == {1, 4}
