"""The sampler that draws for a whole batch, against the distribution itself."""

import math

import numpy as np
import pytest
import torch
from scipy.stats import chi2_contingency, chisquare
from transformers import TopPLogitsWarper

from selfrec.models.engine.sampling import draw_moves, draw_tokens

DRAWS = 20_000


@pytest.mark.parametrize("temperature", [1.0, 0.5])
@pytest.mark.parametrize("varied", ["seeds", "steps"])
def test_draws_follow_the_softmax(varied, temperature):
    """23 tokens do not fill their blocks, and a whole block is masked."""
    logits = torch.randn(23, generator=torch.Generator().manual_seed(0)) * 0.7
    logits[5:10] = -math.inf
    counters = {"seeds": [0] * DRAWS, "steps": [0] * DRAWS, varied: list(range(DRAWS))}
    drawn = draw_tokens(logits.expand(DRAWS, -1), temperature, **counters).bincount(minlength=23)
    odds, allowed = (logits.double() / temperature).softmax(0), logits.isfinite()
    assert (len(drawn), drawn[~allowed].sum()) == (23, 0)
    assert chisquare(drawn[allowed], DRAWS * odds[allowed]).pvalue > 0.001


@pytest.mark.parametrize("top_p", [0.05, 0.5, 0.9, 0.99])
@pytest.mark.parametrize(
    ("temperature", "digits"), [(1, 5), (0.6, 5), (1, 0)], ids=["1", "0.6", "ties"]
)
def test_top_p_keeps_transformers_nucleus_in_its_proportions(temperature, digits, top_p):
    logits = torch.randn(1, 40, generator=torch.Generator().manual_seed(0)).round(decimals=digits)
    odds = TopPLogitsWarper(top_p)(None, logits / temperature)[0].double().softmax(0)
    tokens = draw_tokens(logits.expand(DRAWS, -1), temperature, range(DRAWS), [0] * DRAWS, top_p)
    drawn, kept = tokens.bincount(minlength=40), odds > 0
    if not digits:  # Which of several equal tokens is kept is up to the sort.
        order = torch.from_numpy(np.lexsort([drawn, logits[0]]))
        drawn, odds = drawn[order], odds.sort().values
        kept = odds > 0
    assert kept.sum() < 40
    assert (drawn > 0).tolist() == kept.tolist()
    assert kept.sum() == 1 or chisquare(drawn[kept], DRAWS * odds[kept]).pvalue > 0.001


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_batch_of_moves_is_drawn_as_stored_runs_drew_each(temperature):
    scores = torch.randn(64, 500, generator=torch.Generator().manual_seed(0)).round(decimals=0)
    scores[:, ::3] = -math.inf

    def alone(row, rng):
        if temperature == 0:
            return rng.choice(np.flatnonzero(row == row.max()))
        return np.argmax(row / temperature - np.log(rng.standard_exponential(len(row))))

    ours, theirs = ([np.random.default_rng(seed) for seed in range(64)] for _ in range(2))
    for _ in range(2):  # A word's later tokens come from the same generator.
        expected = list(map(alone, scores.numpy(), theirs))
        assert draw_moves(scores, temperature, ours).tolist() == expected


def test_one_draw_says_nothing_of_the_next():
    flat, seeds = torch.zeros(DRAWS, 6), range(DRAWS)
    first, second = (draw_tokens(flat, 1, seeds, [step] * DRAWS) for step in (0, 1))
    for a, b in [(first, second), (first[1:], first[:-1]), (first[1:], second[:-1])]:
        assert chi2_contingency((6 * a + b).bincount().view(6, 6)).pvalue > 0.001


@pytest.mark.slow
@pytest.mark.parametrize("top_p", [1, 0.5])
def test_neither_the_batch_nor_rounding_changes_a_draw(top_p):
    """A flat vocabulary is the worst case: a cumulative sum would move most of these draws."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(64, 152_000, generator=generator) * 0.1
    seeds, steps = [2**62 + row for row in range(64)], [3] * 64
    drawn = draw_tokens(logits, 1, seeds, steps, top_p)
    rounded = logits + 1e-5 * torch.randn(logits.shape, generator=generator)
    assert draw_tokens(rounded, 1, seeds, steps, top_p).equal(drawn)
    assert draw_tokens(logits[7:8], 1, seeds[7:8], [3], top_p) == drawn[7]


def test_temperature_0_takes_the_best_and_splits_ties():
    logits = torch.tensor([1.0, 3.0, 2.9, 0.0, 3.0]).expand(200, -1)
    assert set(draw_tokens(logits, 0, range(200), [0] * 200).tolist()) == {1, 4}
