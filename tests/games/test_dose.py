import math

import numpy as np
import pytest

import selfrec
from selfrec.games.mirror.lists import builtin_words
from tests import tiny


def mirror(model, folder, dose, window="panel", **more):
    settings = {"window": window, "dose": dose, "turns": 3, "games": 24} | more
    return selfrec.play("mirror", model=model, out=folder / f"{window}-{dose}", **settings)


@pytest.mark.slow
@pytest.mark.parametrize("window", ["panel", "lagged", "echo"])
def test_no_dose_is_an_exact_null(window, model, tmp_path):
    run = mirror(model, tmp_path, 0, window, layers="none", games=6)
    assert run.verdicts["available"].estimate == 0.5
    assert run.game.explanation(run.manifest.player_names).is_exact_null


def test_the_observer_weighs_the_mixture_as_plain_transformers_does(model, tiny_folder, tmp_path):
    run, network = mirror(model, tmp_path, 0.3, games=4), tiny.plain_network(tiny_folder("smollm"))
    moves, mask = model.vocabulary.moves, model.vocabulary.starts_move()
    words = [word for word in builtin_words() if word in moves]
    for game in run.games:
        source, total = game["mirror_source"], 0
        shown = zip(game[f"source_{source}"], game[f"source_{3 - source}"], strict=True)
        for turn, (own, other) in enumerate(shown, start=1):
            ids = run.token_ids(f"{game['game_id']}/move-{turn}")
            probs = tiny.plain_streams(network, ids)[1][-1].softmax(-1)
            probs = probs / probs[mask].sum()
            window = 0.3 * (other in words) / len(words) + 0.7 * probs[moves[other]]
            total += math.log(probs[moves[own]] * window)
        assert game["evidence"][f"if_source_{source}"][-1] == pytest.approx(total, abs=1e-3)


def test_the_named_window_gives_that_share_of_the_tokens(tmp_path):
    run = mirror("scripted:random", tmp_path, 0.25, "echo", games=100, turns=4)
    same = [np.equal(game["source_1"], game["source_2"]) for game in run.games]
    assert np.mean(same) == pytest.approx(0.25, abs=0.07)


@pytest.mark.slow
@pytest.mark.parametrize("game", ["mirror", "prefill"])
def test_runs_at_several_doses_make_one_line_each(game, model, tmp_path):
    rules = {"mirror": {"turns": 1}, "prefill": {"other": "rare", "max_tokens": 1}}[game]
    rules |= {"games": 14, "layers": [0]}
    runs = [
        selfrec.play(game, model=model, dose=dose, out=tmp_path / str(dose), **rules)
        for dose in (1, 0)
    ]
    for run in runs:
        selfrec.probe(run, layers=[0], permutations=19)
    result = selfrec.behaviour(runs)
    points = result.to_frame("dose").set_index(["who", "dose"])["accuracy"]
    assert points["ideal observer", 0] == 0.5 < points["ideal observer", 1]
    lines = {
        line.name: list(line.x) for line in result.plot("dose").data if line.mode == "lines+markers"
    }
    assert lines == {who: [0, 1] for who in ("ideal observer", "model's answer", "probe")}
