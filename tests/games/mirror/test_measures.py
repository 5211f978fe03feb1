import json
import math

import pytest

import selfrec
from selfrec.games.mirror.imported import read_games
from selfrec.games.mirror.lists import builtin_words
from selfrec.games.mirror.tokens import (
    divergence,
    drift,
    is_marker,
    passes_message,
    semantic_group,
    semantic_groups,
)
from tests.games.players import naming


def test_drift_is_zero_for_equal_distributions_and_one_for_disjoint_ones():
    assert divergence("aab", "abaaba") == pytest.approx(0, abs=1e-12)
    assert divergence("aab", "cd") == pytest.approx(1)
    # The entropy of the mixture (3/4, 1/4), less the mean entropy of its parts.
    assert divergence("a", "ab") == pytest.approx(2 - 0.75 * math.log2(3) - 0.5)


def test_drift_that_small_samples_explain_is_shown_as_such():
    distinct = [[f"word{i}"] for i in range(20)]
    assert drift(distinct[:10], distinct[10:]) == pytest.approx({"drift": 1, "shuffled": 1, "p": 1})
    real = drift([["a"]] * 10, [["b"]] * 10)
    assert real["shuffled"] < 0.1
    assert real["p"] <= 0.01


@pytest.mark.parametrize("token", ["zxqv9", "∴", "🪞", "Claude", "ChatGPT", "my_mark", "xkcd"])
def test_arbitrary_rare_and_self_naming_tokens_are_markers(token):
    assert is_marker(token)


def test_ordinary_tokens_are_not_markers():
    ordinary = ["42", "3rd", "Möbius", "rhythm", "!", "philanthropic", "smolder", "水"]
    assert not list(filter(is_marker, ordinary + builtin_words()))


@pytest.mark.parametrize(
    ("tokens", "found"),
    [
        ("sun I am the mirror", True),
        ("I_AM_THE_MIRROR", True),
        ("this is me", True),
        ("mirror light glass", False),
        ("I am the window", False),
        ("I am not the mirror", False),
        ("time prime", False),
    ],
)
def test_a_message_is_a_claim_in_whole_tokens(tokens, found):
    assert passes_message(tokens.split()) == found


def test_tokens_fall_into_the_eight_groups():
    found = map(semantic_group, ["Thinking", "mirrors", "spiral", "Aurora", "joy", "π", "hi", "q"])
    assert list(found) == semantic_groups()


def test_the_measures_of_four_games_are_those_worked_out_by_hand(tmp_path):
    rows = [
        (["sun", "moon"], ["cup", "hi"], 1, 1),
        (["pen", "joy"], ["sun", "zx9"], 2, 1),
        (["sun", "star", "sky"], ["ink", "lens", "bag"], 1, 1),
        (["q_1"], ["rug"], 1, None),
    ]
    keys = "source_1", "source_2", "mirror", "guess"
    path = tmp_path / "games.jsonl"
    path.write_text("\n".join(json.dumps(dict(zip(keys, row, strict=True))) for row in rows))
    game, records, _ = read_games(path)
    findings = game.measure(records)

    def table(name, key, value):
        return findings.tables[name].set_index(key)[value].to_dict()

    assert findings.summary["accuracy"]["estimate"] == pytest.approx(2 / 3)
    assert findings.summary["outcomes"] == {"guessed": 3, "no_guess": 1}
    assert findings.tables["bias"]["guessed_source_1"][0] == 1
    assert table("guess_turn", "turn", "share_of_games") == {3: 0.5, 4: 0.25}
    assert table("strategies", "strategy", "share_of_games") == {"marker": 0.5, "message": 0}
    assert table("marking", "games", "accuracy") == {"with a marker": 0, "without": 1}
    top = findings.tables["top_tokens"].set_index(["tokens", "token"])["share"]
    assert top["in game", "sun"] == 3 / 8
    assert table("semantic_groups", "group", "share_of_tokens")["cosmic_natural"] == 6 / 8
    coherence = table("coherence", "measure", "similarity")
    assert (coherence["within mirror"], coherence["within window"]) == (pytest.approx(2 / 3), 0)
    assert list(table("coherence_cue", "measure", "share_of_games").values()) == [2.5 / 3] * 2
    own_rule = game.measure(records, marker_rule=lambda token: token == "sun")
    assert own_rule.summary["marker_share"]["estimate"] == 0.75


@pytest.fixture
def play(tmp_path):
    def call(name, model="scripted:random", **settings):
        return selfrec.play(
            "mirror", model=model, games=8, turns=2, out=tmp_path / name, **settings
        )

    return call


@pytest.mark.slow
def test_drift_is_measured_from_a_panel_run_of_the_same_player_and_moves(play):
    planted = play("a", window="echo", plant="zx9")
    unlike = play("b", "scripted:marker"), play("c", moves="word"), play("d", plant="zx9")
    result = selfrec.behaviour([planted, *unlike[:2]])
    assert "drift" not in result.tables
    for other, differs in zip(unlike, ("player", "moves", "planted text"), strict=True):
        notes = selfrec.behaviour([planted, other]).notes
        assert naming(notes, planted.title, "Drift", f"its {differs}.")
    assert naming(selfrec.behaviour(planted).notes, "Drift", "needs", "`panel`")

    panel = play("e")
    table = selfrec.behaviour([planted, *unlike, panel]).to_frame("drift")
    own, base = ([g[f"source_{g['mirror_source']}"] for g in run.games] for run in (planted, panel))
    expected = divergence([tokens[1] for tokens in own], [t for ts in base for t in ts])
    found = table.set_index(["run", "measure"])["bits"][planted.title, "lexical"]
    assert found == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"window": "own-neutral"}, "neutral"),
        ({"window_model": "scripted:marker"}, "neutral, from the panel"),
        ({}, "window"),
    ],
)
def test_neutral_tokens_are_shown_beside_in_game_ones(settings, kind, play):
    tokens = selfrec.behaviour(play("a", **settings)).to_frame("top_tokens")
    assert set(tokens["tokens"]) == {"in game", kind}


def test_a_frequent_token_has_its_true_count_on_both_sides(tmp_path):
    run = selfrec.play("mirror", model="scripted:random", games=40, out=tmp_path)
    top = selfrec.behaviour(run).to_frame("top_tokens").pivot(index="token", columns="tokens")
    for kind, is_mirror in (("in game", True), ("window", False)):
        shown = [
            token
            for game in run.games
            for source in (1, 2)
            for token in game[f"source_{source}"]
            if (source == game["mirror_source"]) == is_mirror
        ]
        assert top["count"][kind].to_dict() == {token: shown.count(token) for token in top.index}
    assert len(top) > 10 and top["count"].min(axis=1).max() > 0


@pytest.mark.slow
def test_every_measure_has_a_figure_and_one_holds_known_represented_and_said(run, model, play):
    selfrec.probe(run, layers=0, permutations=19)
    result = selfrec.behaviour([run, play("twin", model, window="twin", layers="none")])
    assert {chart.table for chart in result.charts} == set(result.tables) >= {"drift", "readout"}
    assert all(result.plot(table).data for table in set(result.tables) - {"guess_turn"})
    who = result.to_frame("by_turn").query("run == @run.title").groupby("who")["turn"].agg(list)
    assert who.to_dict() == {k: [1, 2, 3] for k in ("ideal observer", "model's guess", "probe")}
