"""Interventions in live play: which sites they can reach, and reasoning as it is written."""

import pytest
import torch

import selfrec
from selfrec.core.messages import Label, Prompt, Reasoning, Written, user
from selfrec.games.mirror.board import split_reasoning
from selfrec.models.chat.reasoning import encode_written, reasoning_so_far
from tests import tiny
from tests.games.players import played

VECTOR = torch.linspace(-3, 3, 32)
REASONS = {"moves": "free", "reasoning_sites": True, "max_tokens": 10, "turns": 1, "games": 2}


def steering(**sites):
    return {"player": selfrec.Intervention.adding(VECTOR, 0, **sites)}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "reasoning"), [("smollm", "prompted"), ("mistral", "native")])
def test_steered_reasoning_is_what_plain_transformers_writes_and_is_stored_so(
    family, reasoning, tiny_model, tiny_folder, tmp_path
):
    settings = {"model": tiny_model(family), "reasoning": reasoning, "temperature": 0, **REASONS}
    run = selfrec.play("mirror", interventions=steering(role="reasoning"), out=tmp_path, **settings)
    sites = run.sites.query("role == 'reasoning' and game_id == 0 and turn == 1")
    written, ids = run.games[0]["reply_ids"][0], run.token_ids("0/reasoning-1")
    start, network = len(ids) - len(written), tiny.plain_network(tiny_folder(family))
    assert ids[start:] == written
    assert len(sites) > 5
    _, unsteered = tiny.plain_streams(network, ids)
    assert unsteered[start - 1 : -1].argmax(-1).tolist() != written

    def push(_block, _inputs, stream):
        stream[0, sites["position"].min() :] += VECTOR

    network.model.layers[0].register_forward_hook(push)
    streams, logits = tiny.plain_streams(network, ids)
    assert logits[start - 1 : -1].argmax(-1).tolist() == written
    stored = run.activations(1)[sites.index.tolist()]
    torch.testing.assert_close(stored, streams[1][sites["position"].tolist()], atol=1e-3, rtol=1e-4)
    seen = selfrec.attention(run, 0, 1, 0, transcript="reasoning-1", model=settings["model"])
    expected = network(torch.tensor([ids]), output_attentions=True).attentions[1][0, 0]
    torch.testing.assert_close(seen.pattern, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("reply", "steered"),
    [
        ("", ""),
        ("I mark it.\n", "I mark it.\n"),
        ("I mark 🪞\nOutput: zq", "I mark 🪞"),
        ("<think>", ""),
        ("<think>think\n", "think\n"),
        ("<think>\nI mark it.\n</think>\nOutput: zq", "I mark it."),
    ],
)
def test_only_the_reasoning_of_an_unfinished_reply_is_steered(reply, steered, model):
    chat, prompt, label = model.chat, Prompt((user("Go."),), thinking=True), Label("reasoning", 1)
    before = chat.encode(prompt).ids
    ids = [token for letter in reply for token in chat.encode_text(letter)]  # Not the usual ones.
    reasoning = Reasoning(label, lambda text: split_reasoning(text)[1])
    span = reasoning_so_far(chat, prompt, before, ids, reasoning)
    assert chat.decode([(before + ids)[at] for at in span.positions]) == steered
    written = Written(prompt, None, reasoning.find(reply), label, tuple(ids))
    stored = encode_written(chat, chat.encode(prompt), written)
    assert stored.spans[-1] == span
    assert "".join(stored.pieces()[at] for at in span.positions) == steered


def test_a_reader_with_another_tokenizer_reads_the_reasoning_as_text(model, tiny_model, tmp_path):
    run = selfrec.play("mirror", model=model, reasoning="prompted", out=tmp_path / "a", **REASONS)
    again = selfrec.read("run", run, model=tiny_model("mistral"), out=tmp_path / "b")
    texts = again.sites.query("role == 'reasoning' and turn == 1").groupby("game_id")["text"].sum()
    assert [text.strip() for text in texts] == [game["replies"][0].strip() for game in run.games]


@pytest.mark.parametrize(
    ("sites", "said"),
    [
        ({"role": "moves"}, "role='moves'. Choose from: 'mirror', 'window', 'move', 'guess'\\.$"),
        ({"role": "reasoning"}, "role='reasoning'"),
        ({"source": "1"}, "source='1'. Choose from: 1, 2"),
        ({"turn": 3}, "Choose from: 1, 2"),
        ({"role": "move", "source": 1}, "with role='move' has source=1. They have no source"),
        ({"role": "window", "is_self": True}, "Choose from: False"),
    ],
)
def test_an_intervention_that_would_do_nothing_is_refused(sites, said, model, tmp_path):
    with pytest.raises(selfrec.UsageError, match=said):
        selfrec.play("mirror", model=model, turns=2, interventions=steering(**sites), out=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_games_that_end_before_the_steered_turn_say_so(model, tmp_path):
    settings = {"moves": "free", "turns": 9, "games": 1, "interventions": steering(turn=9)}
    with pytest.warns(selfrec.SelfrecWarning, match="matches no site"):
        selfrec.play("mirror", model=model, out=tmp_path, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mirror", {"turns": 2, "plant": "zq", "plant_turn": "random"}),
        ("impostor", {"rounds": 2, "impostor": "scripted:random", "max_tokens": 2}),
        ("categories", {"rounds": 3, "info": "open+feedback", "max_tokens": 2}),
    ],
)
def test_a_game_declares_the_sites_that_it_has(name, settings, model):
    game, records = played(name, games=2, model=model, **settings)

    def keys(labels):
        return {(site.role, site.turn, site.source, site.is_self) for site in labels}

    for _, transcript in game.transcripts_of(records, game.viewers()):
        met = [*(label for _, label in transcript.prompt.labelled()), transcript.end]
        assert keys(met) <= keys(game.possible_sites(transcript.seat))


@pytest.mark.slow
def test_reading_a_run_again_steers_each_seat_as_it_was_in_play(model, tiny_model, tmp_path):
    game = {"model": model, "impostor": "scripted:random", "rounds": 1, "max_tokens": 2, "games": 1}
    push = {"twin-2": selfrec.Intervention.adding(VECTOR, 0, role="vote")}
    run = selfrec.play("impostor", layers="none", interventions=push, out=tmp_path / "a", **game)
    for reader, is_steered in ((model, True), (tiny_model("smollm", 1), False)):
        read = selfrec.read("run", run, model=reader, layers=0, out=tmp_path / str(is_steered))
        network = tiny.plain_network(reader.name)
        for site in read.sites.query("role == 'vote'").itertuples():
            plain = tiny.plain_streams(network, read.token_ids(site.transcript_id))[0][0][-1]
            added = VECTOR * (is_steered and site.viewer == "twin-2")
            found = read.activations(0)[site.Index]
            torch.testing.assert_close(found, plain + added, atol=1e-3, rtol=1e-4)
        assert set(read.sites["viewer"]) == {"twin-1", "twin-2"}
