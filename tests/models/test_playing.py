"""Faults of sampling, hooks and caches that other tools have shipped, and loading."""

import json
import shutil
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

import selfrec
from selfrec import UsageError
from selfrec.core.messages import Prompt, user
from selfrec.core.places import residual_stream
from selfrec.core.requests import Generate, Request
from selfrec.models.engine.reading import Reading
from selfrec.models.players.local import HookedPlayer
from tests import tiny
from tests.runner.helpers import assert_same_run

PROMPT = Prompt((user("Say something."),))


def answers(model, ask, count=1):
    requests = [Request("player", PROMPT, ask, seed) for seed in range(count)]
    return HookedPlayer(model).answer(requests)


def play(model, out, **settings):
    return selfrec.play("mirror", model=model, out=out, **{"turns": 2, "games": 2} | settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"window": "live-both", "moves": "word"}),
        ("qwen3", {"window": "twin"}),
        ("gemma3", {"window": "lagged", "moves": "word"}),
    ],
)
def test_the_same_seed_gives_the_same_games_at_batch_sizes_1_and_32(
    family, settings, tiny_model, tmp_path
):
    """Learnt positions, a template that rewrites earlier turns, and a sliding window."""
    alone, batched = (
        play(tiny_model(family), tmp_path / str(size), games=4, batch_size=size, **settings)
        for size in (1, 32)
    )
    assert_same_run(alone, batched)
    assert len({str(game["source_1"]) for game in alone.games}) == 4


def test_generation_stops_on_an_end_of_turn_that_only_generation_config_knows(model):
    end = model.chat.tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert end != model.chat.tokenizer.eos_token_id
    script = iter([model.vocabulary.moves["apple"], end])

    def force(logits):
        return logits.index_fill(-1, torch.tensor(next(script)), 1e4)

    with model.hooks([("unembed.hook_out", force)]):
        (reply,) = answers(model, Generate(max_tokens=5))
    assert (reply.text, reply.cut_off) == (" apple", False)


def test_sampling_follows_the_recorded_settings_and_not_generation_config(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder("smollm"), tmp_path / "model")
    greedy = {"do_sample": True, "top_k": 1, "top_p": 0.1, "repetition_penalty": 9.0}
    (folder / "generation_config.json").write_text(json.dumps(greedy))
    model, words = selfrec.load_model(folder), ["apple", "river", "stone", "token"]
    ask = Generate("token", temperature=2.0, allowed=frozenset(words))
    drawn = Counter(reply.text for reply in answers(model, ask, 1000))
    _, logits = tiny.plain_streams(tiny.plain_network(folder), model.chat.encode(PROMPT).ids)
    odds = (logits[-1, [model.vocabulary.moves[word] for word in words]].double() / 2).softmax(0)
    assert chisquare([drawn[word] for word in words], 1000 * odds).pvalue > 0.001


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["blocks.1.hook_resid_post", "blocks.1.attn.hook_pattern", "blocks.1.attn.hook_v"]
)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_users_hook_acts_in_play_as_on_a_whole_pass(family, name, tiny_model, tmp_path):
    model = tiny_model(family)

    def stream(ids):
        with torch.no_grad():
            _, kept = model.bridge.run_with_cache(ids, names_filter="blocks.2.hook_out")
        return kept["blocks.2.hook_out"][0]

    with model.bridge.hooks(fwd_hooks=[(name, lambda value, hook: value * 0.5)]):
        run = play(model, tmp_path)
        ids = torch.tensor([run.token_ids("1/main")])
        seen = []
        with model.hooks([("blocks.2.hook_out", seen.append)]), torch.no_grad():
            model.bridge(ids)
    sites = run.sites[run.sites["transcript_id"] == "1/main"]
    stored, positions = run.activations(2)[sites.index.tolist()], sites["position"].tolist()
    torch.testing.assert_close(stored, seen[0][0, positions], atol=1e-3, rtol=1e-3)
    assert not torch.allclose(stored, stream(ids)[positions], atol=1e-2)


def test_an_unknown_hook_raises_and_none_outlives_an_exception(model, tmp_path):
    def count():
        return sum(
            len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.bridge.modules()
        )

    before = count()
    with (
        pytest.raises(UsageError, match="no hook point 'blocks.9.hook_out'"),
        model.hooks([("blocks.0.hook_out", print), ("blocks.9.hook_out", print)]),
    ):
        pass
    with pytest.raises(ZeroDivisionError), model.hooks([("blocks.1.hook_out", lambda _: 1 / 0)]):
        play(model, tmp_path)
    assert count() == before
    assert len(play(model, tmp_path).games) == 2


def test_kept_bytes_do_not_grow_with_the_transcript(model):
    def kept(length):
        engine = model.engine(residual_stream(model.layers))
        (path,) = engine.read([Reading(range(length), [length - 1])])
        return path[-1].kept.untyped_storage().nbytes()

    assert kept(5) == kept(500) == 4 * 32 * 4


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_70000_is_stored_finite_or_refused(dtype, tiny_folder, tmp_path):
    model = selfrec.load_model(tiny_folder("smollm"), dtype=dtype)
    large = torch.zeros(32).index_fill(0, torch.tensor(0), 70_000)
    with model.hooks([("blocks.2.hook_out", lambda x: (x + large).to(x.dtype))]):
        if dtype == "bfloat16":
            assert play(model, tmp_path).activations(2)[:, 0].min() > 69_000
            return
        with pytest.raises(UsageError, match="not finite in float16"):
            play(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_nan_that_no_logit_shows_is_not_stored_either(model, tmp_path):
    spoil = ("blocks.0.hook_out", lambda x: x * torch.nan)
    mend = ("blocks.1.hook_in", torch.nan_to_num)
    with model.hooks([spoil, mend]), pytest.raises(UsageError, match="not finite"):
        play(model, tmp_path)
    assert selfrec.open_run(tmp_path).game_ids == []
