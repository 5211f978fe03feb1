"""However sequences share passes, each is read as it would be alone."""

import numpy as np
import pytest
import torch

import selfrec
from selfrec.core.edits import Edit
from selfrec.core.places import residual_stream
from selfrec.models.engine.backends.fast import FastBackend
from selfrec.models.engine.reading import Reading
from tests import tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def passes(monkeypatch):
    """The rows of each pass of the fast back end."""
    seen, forward = [], FastBackend.forward

    def watched(backend, rows, hooks=()):
        seen.append(rows)
        return forward(backend, rows, hooks)

    monkeypatch.setattr(FastBackend, "forward", watched)
    return seen


@pytest.mark.parametrize("family", ["llama", "gemma3", "neox", "gpt2", "qwen3_5_text"])
@pytest.mark.parametrize("budget", [None, 50], ids=["roomy", "50 tokens"])
def test_random_trees_of_sequences_equal_a_plain_reading(
    family, budget, tiny_model, census_model, passes
):
    """They grow past Gemma's window, and later rounds want tokens that were read before.

    Sequences with the same tokens are edited in different ways.
    """
    is_tiny = family in tiny.FAMILIES
    model = tiny_model(family) if is_tiny else census_model(family)
    engine, sequences = model.engine(residual_stream(model.layers)), [[5, 6]]
    rng = np.random.default_rng(budget or 0)
    if budget:
        engine.backend.budget = model.open_backend().cache_bytes(budget, 2)
    pushes = [Edit.adding(torch.linspace(-1, 1 + layer, 32), layer) for layer in (0, 1)]

    def edits_of(ids, count):
        return {
            position: tuple((push, token / 50) for push in pushes[:count])
            for position, token in enumerate(ids)
            if count and position > 8 and token % 3 == 0
        }

    passes.clear()
    for _ in range(8):
        for _ in range(5):
            trunk = sequences[rng.integers(max(0, len(sequences) - 3), len(sequences))]
            cut = rng.integers(max(1, len(trunk) - 3), len(trunk) + 1)
            sequences.append([*trunk[:cut], *rng.integers(10, 99, rng.integers(1, 6)).tolist()])
        readings = [
            Reading(ids, rng.integers(len(ids), size=2).tolist(), edits_of(ids, i % 3))
            for i, ids in enumerate(sequences[-7:])
        ]
        expected = engine.reference().values(readings)
        torch.testing.assert_close(engine.values(readings), expected, atol=1e-4, rtol=1e-4)
    assert max(map(len, sequences)) > 24
    assert any(row.forks for rows in passes for row in rows) == (is_tiny and family != "gpt2")


def test_a_turn_with_its_move_and_its_guess_takes_one_pass(model, passes, tmp_path):
    counts = []
    for turns in (1, 3, 6):  # The first warms up.
        passes.clear()
        selfrec.play("mirror", model=model, turns=turns, games=1, out=tmp_path / str(turns))
        counts.append(sum(len(rows[0].past) > 20 for rows in passes))
    assert counts[2] - counts[1] == 3


def test_a_decoding_step_computes_one_token_for_each_sequence_and_equals_a_reading(model):
    engine = model.engine()
    ends = [engine.read([Reading([5, 6, 7])])[0][-1]]
    before = engine.tokens_computed
    for token in range(10, 15):
        ends = engine.advance([(ends[0], token), (ends[-1], token + 5)], keep=False)
    assert engine.tokens_computed - before == 2 * 5
    reference = engine.reference()
    whole = reference.read([Reading([5, 6, 7, *range(start, start + 5)]) for start in (10, 15)])
    expected = next(reference.logits([path[-1] for path in whole]))
    torch.testing.assert_close(next(engine.logits(ends)), expected, atol=1e-4, rtol=1e-4)
