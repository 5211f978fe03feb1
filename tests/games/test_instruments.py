"""The game-agnostic analyses on Impostor and Categories runs."""

import gzip
import re
from base64 import b64decode

import numpy as np
import pytest
import torch

import selfrec
from tests import tiny

pytestmark = pytest.mark.slow
SHORT = {"max_tokens": 3, "games": 12}
HIDDEN = {"info": "open", "listing": "hidden", "temperature": 1, "rounds": 2}


@pytest.fixture(scope="module", params=["impostor", "categories"])
def game_run(request, tiny_model, made_once):
    mine, other = tiny_model("smollm"), tiny_model("llama")
    settings = {
        "impostor": {"model": mine, "impostor": "scripted:schemer", "rounds": 1},
        "categories": {"model": [mine, other], **HIDDEN},
    }[request.param]

    def make(folder):
        selfrec.play(request.param, out=folder, **settings, **SHORT)

    return selfrec.open_run(made_once(request.param, make))


@pytest.fixture(scope="module")
def network(tiny_folder):
    return tiny.plain_network(tiny_folder("smollm"))


def test_capture_in_play_equals_a_fresh_read(game_run, network):
    assert tiny.worst_error(game_run, network, set(game_run.transcripts.index[:4])) < 1e-4


def test_a_probe_stands_beside_its_baselines(game_run):
    result = selfrec.probe(game_run, layers=0, permutations=39)
    assert result.verdicts["decodable"].n == 12
    assert {"surface", "likelihood"} <= set(result.to_frame("comparisons")["model"])
    if game_run.game.name == "impostor":  # The script's words give it away, and leave no room.
        assert result.verdicts["decodable"].answer == "yes"
        assert result.verdicts["beyond_surface"].answer == "not_tested"


def test_patching_starts_from_the_score_that_plain_transformers_gives(game_run, model, network):
    contrast = game_run.counterfactual(0)

    def margin(transcript):
        encoding = model.chat.encode_transcript(transcript)
        tails, ids = encoding.tails, encoding.ids
        log_probs = tiny.plain_streams(network, ids + tails[0])[1].log_softmax(-1)[len(ids) - 1 :]
        if len(tails) == 1:
            return log_probs[torch.arange(len(tails[0])), tails[0]].sum()
        right, wrong = tails[contrast.answer][0], tails[1 - contrast.answer][0]
        return log_probs[0, right] - log_probs[0, wrong]

    expected = float(margin(contrast.original) - margin(contrast.counterfactual)) / 2
    result = selfrec.patch(game_run, contrast, layers=0, model=model, save=False)
    assert abs(expected) > 1e-3
    assert result.summary["score"]["estimate"] == pytest.approx(expected, abs=1e-4)
    assert set(game_run.game.targets()[0].where["role"]) <= set(result.to_frame()["site"])


def test_steering_moves_the_answer_and_an_untrained_model_is_not_said_to_use_it(game_run, model):
    options = {"layers": 0, "operation": "add", "placebos": 1, "strengths": [1], "games": 10}
    result = selfrec.steer(game_run, model=model, **options)
    assert result.to_frame("doses")["swap_balanced_score"].nunique() > 1
    expected = {"impostor": "not_detected", "categories": "not_tested"}[game_run.game.name]
    assert result.verdicts["used"].answer == expected


def test_heads_are_ranked_by_attention_to_the_authors(game_run, model):
    heads = selfrec.attend(game_run, model=model, layers=1, games=4, top=1).to_frame("heads")
    assert len(heads) == 4
    assert np.isfinite(heads["excess"]).all()


def test_the_report_shows_the_games_own_tables(game_run, tmp_path):
    selfrec.report(game_run, out=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    packed = re.findall(r"H4sI[\w+/]+=*", page)  # Base64 of gzip.
    shown = "".join(gzip.decompress(b64decode(part)).decode() for part in packed)
    assert all(f'"{title}"' in shown for title in game_run.game.tabulate(game_run.games[0]))


@pytest.mark.parametrize(
    "settings", [{"info": "blind"}, {"info": "open"}, {**HIDDEN, "info": "open+feedback"}]
)
def test_authorship_is_not_tested_where_the_prompt_states_it(model, settings, tmp_path):
    settings = {"rounds": 2, "max_tokens": 1, **settings}
    run = selfrec.play("categories", model=model, out=tmp_path, **settings)
    assert selfrec.probe(run).verdicts["decodable"].answer == "not_tested"


def test_a_run_played_in_shards_and_then_extended_equals_one_played_at_once(tmp_path):
    scripted = {"model": "scripted:random", "impostor": "scripted:stylist", "rounds": 1}
    whole = selfrec.play("impostor", games=20, out=tmp_path / "whole", **scripted)
    selfrec.play("impostor", games=18, shard="1/2", out=tmp_path / "parts", **scripted)
    parts = selfrec.play("impostor", games=20, batch_size=3, out=tmp_path / "parts", **scripted)
    assert parts.games == whole.games
