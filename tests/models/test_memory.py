"""Keys and values stay within their budget, and running out of memory loses nothing."""

import json
from functools import cache, partial

import pandas as pd
import pytest
import torch

import selfrec
from selfrec.models.engine.backends import kv, plain
from tests import tiny
from tests.runner.helpers import assert_same_run


@pytest.fixture
def held(monkeypatch):
    """The bytes that the pool has allocated, after each of its uses."""
    sizes, tensor = [], kv.KVPool.tensor

    def watched(pool, *given):
        found = tensor(pool, *given)
        sizes.append(sum(part.nbytes for part in pool.tensors.values()))
        return found

    monkeypatch.setattr(kv.KVPool, "tensor", watched)
    return sizes


def test_long_texts_are_read_within_twice_the_budget(
    model, tiny_folder, held, tmp_path, monkeypatch
):
    words = sorted(model.vocabulary.alphabet)
    rows = [
        {"prompt": "Write.", "text": " ".join(words[i:][:150]), "author": "ab"[i % 2]}
        for i in range(8)
    ]
    (file := tmp_path / "texts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    budget = model.open_backend().cache_bytes(400, 0)
    monkeypatch.setattr(plain, "memory_budget", lambda _: budget)
    held.clear()
    run = selfrec.read("texts", file, model=model, self_author="a", out=tmp_path / "run")
    assert len(run.sites) >= 8 * 150
    assert 0 < max(held) <= 2 * budget
    assert tiny.worst_error(run, tiny.plain_network(tiny_folder("smollm"))) < 1e-4


def play(model, out, **options):
    settings = {"moves": "free", "reasoning": "prompted", "reasoning_sites": True, "max_tokens": 12}
    return selfrec.play("mirror", model=model, turns=1, games=6, out=out, **settings | options)


@pytest.fixture(scope="module")
def roomy(model, census_model, tmp_path_factory):
    """A model by family, and the run that it plays with memory to spare."""

    @cache
    def played(family):
        chosen = model if family == "smollm" else census_model(family)
        return chosen, play(chosen, tmp_path_factory.mktemp(family))

    return played


@pytest.mark.slow
def test_replies_under_a_tight_budget_are_the_same_and_are_not_read_again(
    model, held, tmp_path, monkeypatch
):
    expected, passes = play(model, tmp_path / "roomy"), len(held)
    budget = model.open_backend().cache_bytes(300, 0)
    monkeypatch.setattr(plain, "memory_budget", lambda _: budget)
    assert_same_run(expected, play(model, tmp_path / "tight", batch_size=6))
    assert len(held) < 8 * passes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("most_rows", "error"),
    [
        (2, torch.OutOfMemoryError),
        (2, RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GiB)")),
        (0, torch.OutOfMemoryError),
    ],
)
def test_running_out_of_memory_shrinks_the_batch(most_rows, error, roomy, tmp_path, monkeypatch):
    (model, expected), update = roomy("smollm"), kv.PassCache.update

    def cramped(cache, keys, values, layer, *_):
        if layer == 1 and len(keys) > most_rows:
            raise error
        return update(cache, keys, values, layer)

    monkeypatch.setattr(kv.PassCache, "update", cramped)
    if most_rows:
        assert_same_run(expected, play(model, tmp_path / "cramped"))
    else:
        with pytest.raises(selfrec.UsageError, match="ran out of memory for one sequence"):
            play(model, tmp_path / "cramped")


def test_another_error_is_not_taken_for_a_lack_of_memory(model, tmp_path, monkeypatch):
    def broken(*_):
        raise RuntimeError("The shapes differ.")

    monkeypatch.setattr(kv.PassCache, "update", broken)
    with pytest.raises(RuntimeError, match="The shapes differ"):
        play(model, tmp_path)


def limit_the_pool(monkeypatch, limit):
    """A device with this many bytes for keys and values. Gives the sizes that it refused."""
    refused, tensor = [], kv.KVPool.tensor

    def cramped(pool, key, like):
        before = dict(pool.tensors)
        found = tensor(pool, key, like)
        if (size := sum(part.nbytes for part in pool.tensors.values())) > limit:
            pool.tensors = before
            refused.append(size)
            raise torch.OutOfMemoryError
        return found

    monkeypatch.setattr(kv.KVPool, "tensor", cramped)
    return refused


@pytest.mark.slow
@pytest.mark.parametrize("family", ["smollm", "qwen3_5_text"])
@pytest.mark.parametrize("sequences", [1.2, 3])
def test_play_goes_on_when_the_pool_of_keys_runs_out(
    family, sequences, roomy, tmp_path, monkeypatch
):
    model, expected = roomy(family)
    longest = max(len(expected.token_ids(name)) for name in expected.transcripts.index)
    refused = limit_the_pool(monkeypatch, model.open_backend().cache_bytes(sequences * longest, 0))
    assert_same_run(expected, play(model, tmp_path / "cramped"))
    assert refused


def test_patching_does_too(model, run, monkeypatch):
    patch = partial(selfrec.patch, run, games=1, model=model, save=False)
    expected, tokens = patch().to_frame(), len(run.token_ids("0/main"))
    refused = limit_the_pool(monkeypatch, model.open_backend().cache_bytes(2.5 * tokens, 0))
    pd.testing.assert_frame_equal(patch().to_frame(), expected, atol=1e-4)
    assert refused
