"""However sequences share passes, each is read as it would be alone."""

import numpy as np
import pytest
import torch

import selfrec
from experiments.census.families import build
from selfrec.core.places import residual_stream
from selfrec.models.backends.fast import FastBackend
from selfrec.models.engine.reading import Engine, Reading
from selfrec.models.support import read_values
from tests import tiny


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
    family, budget, tiny_model, passes, tmp_path
):
    """They grow past Gemma's window, and later rounds want tokens that were read before."""
    is_tiny = family in tiny.FAMILIES
    model = tiny_model(family) if is_tiny else selfrec.load_model(build(family, tmp_path))
    engine, sequences = Engine(model, residual_stream(model.layers)), [[5, 6]]
    rng = np.random.default_rng(budget or 0)
    if budget:
        engine.backend.budget = model.support.cache_bytes(budget, 2)
    passes.clear()
    for _ in range(8):
        for _ in range(5):
            trunk = sequences[rng.integers(max(0, len(sequences) - 3), len(sequences))]
            cut = rng.integers(max(1, len(trunk) - 3), len(trunk) + 1)
            sequences.append([*trunk[:cut], *rng.integers(10, 99, rng.integers(1, 6)).tolist()])
        readings = [Reading(ids, rng.integers(len(ids), size=2).tolist()) for ids in sequences[-7:]]
        expected = read_values(engine.plain(), readings)
        torch.testing.assert_close(read_values(engine, readings), expected, atol=1e-4, rtol=1e-4)
    assert max(map(len, sequences)) > 24
    assert any(row.forks for rows in passes for row in rows) == (is_tiny and family != "gpt2")


def test_a_turn_with_its_move_and_its_guess_takes_one_pass(model, passes, tmp_path):
    counts = []
    for turns in (1, 3, 6):  # The first warms up.
        passes.clear()
        selfrec.play("mirror", model=model, turns=turns, games=1, out=tmp_path / str(turns))
        counts.append(sum(len(rows[0].past) > 20 for rows in passes))
    assert counts[2] - counts[1] == 3


def test_a_written_token_costs_no_walk_over_its_prefix(model, tmp_path, monkeypatch):
    walks, walk = [], Engine._walk
    monkeypatch.setattr(Engine, "_walk", lambda *given: walks.append(1) or walk(*given))
    options = {"moves": "free", "reasoning": "prompted", "turns": 1, "layers": "none"}
    run = selfrec.play("mirror", model=model, games=4, max_tokens=40, out=tmp_path, **options)
    assert sum(len(game["replies"][0]) for game in run.games) > 200
    assert len(walks) < 40
