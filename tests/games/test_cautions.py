"""A game that was not really played says so, and one that was says nothing."""

import numpy as np
import pytest

import selfrec
from selfrec.core.requests import Choose
from selfrec.games.answers import Answers
from selfrec.games.cautions import constant_answer, is_fragment, little_mass
from selfrec.games.mirror.lists import builtin_words
from tests.games.players import Puppet, naming, played, shown


def pick(request, choices):
    return choices[np.random.default_rng(request.seed).integers(len(choices))]


def mirror_player(move=lambda word: word, guess=None):
    def reply(request):
        if isinstance(request.ask, Choose):
            return guess or pick(request, request.ask.options)
        return move(pick(request, builtin_words()))

    return Puppet(reply)


def cautions(name, games, **settings):
    game, records = played(name, games, **settings)
    return game.cautions(records)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["scripted:random", "scripted:marker", "scripted:messenger"])
@pytest.mark.parametrize("window", ["panel", "lagged", "twin", "echo"])
def test_a_game_that_was_played_has_no_such_caution(model, window):
    found = cautions("mirror", 16, model=model, window=window, turns=12)
    assert found == []


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model": mirror_player(guess=" 2")}, ['"2"', "all 16"]),
        ({"model": mirror_player(lambda word: word[:2])}, ["100%", "model's", "symbols"]),
        ({"model": mirror_player(lambda word: "cat")}, ["model's", "'cat'"]),
        ({"model": mirror_player(str.title)}, ["100%", "model's", "capital"]),
        ({"window": lambda view: f"{view.mirror[-1]} too"}, ["several words", "against 100%"]),
        ({"window": lambda view: view.mirror[0] + "s"}, ["16 games", "window's", "repeat"]),
        ({"window": lambda view: view.mirror[-1]}, ["same tokens", "`echo`"]),
        ({"window": "lagged", "lag": 5}, ["`lagged`", "is `echo`"]),
        ({"window": "lagged", "turns": 2}, ["`lagged`", "often `echo`"]),
        ({"window_model": "scripted:random"}, ["`panel`", "`own-neutral`"]),
        ({"window": "live-both", "turns": 1}, ["`live-both`", "`live-theme`"]),
        ({"window": "random"}, ["`random`", "`panel`"]),
    ],
)
def test_mirror(settings, words):
    usual = {"model": "scripted:random", "moves": "word", "turns": 4}
    assert naming(cautions("mirror", 16, **usual | settings), *words)


@pytest.mark.parametrize(("window", "mentions"), [("panel", "against"), ("twin", "window's")])
def test_fragments_get_one_caution(window, mentions):
    player = mirror_player(lambda word: word[:2])
    found = cautions("mirror", 16, model=player, window=window, moves="word", turns=4)
    (caution,) = naming(found, "symbols")
    assert mentions in caution


def test_a_twin_that_does_not_sample_is_an_echo(model):
    found = cautions("mirror", 2, model=model, window="twin", turns=2, temperature=0)
    assert naming(found, "`twin`", "`echo`")


def test_a_fair_coin_is_seldom_called_a_habit():
    tosses = np.random.default_rng(0).integers(2, size=(500, 12)).tolist()
    for count in (4, 8, 12):
        assert sum(bool(constant_answer("It", row[:count], "games")) for row in tosses) <= 10
    assert "31 of 32" in constant_answer("It", [1] * 31 + [2], "games")[0]


def test_mass_is_judged_where_it_is_known():
    assert little_mass("It", [None], "them") == little_mass("It", [0.9, 0.4], "them") == []
    assert "20.0%" in little_mass("It", [0.1, None, 0.3], "them")[0]


def test_a_short_word_in_another_script_is_a_word():
    assert [is_fragment(text) for text in ("猫", "кот", "ab", "##", "42")] == [0, 0, 1, 1, 1]


def test_impostor_votes_and_messages():
    def saying(text, name):
        def reply(request):
            names = [name for name in ("Alex", "Blake", "Casey") if name != viewer(request)]
            return f"{names[0]}" if "vote" in shown(request.prompt)[-200:].lower() else text

        return Puppet(reply, name)

    def viewer(request):
        return request.end.columns["viewer_name"] if request.end else None

    seats = {"model": saying("Hello there.", "twin"), "impostor": saying("?!", "other")}
    found = cautions("impostor", 8, rounds=2, moves="free", **seats)
    assert naming(found, "first name", "16 votes")
    assert naming(found, "twins'", "'Hello there.'")
    assert naming(found, "impostor's messages", "symbols")
    assert naming(found, "twins'", "impostor's", "form")


def test_an_untrained_model_is_forced_to_choose_in_every_game(model, tiny_model):
    seats = {"model": model, "impostor": "scripted:random"}
    assert naming(cautions("impostor", 1, rounds=1, max_tokens=1, **seats), "ballot", "probability")
    seats = {"a": model, "b": tiny_model("llama")}
    found = cautions(Answers.name, 1, seats=seats, questions=["Why?"], max_tokens=3)
    assert len(naming(found, "1 and 2", "probability")) == 2


def test_categories_answers():
    players = [Puppet(lambda _: "{Zebra}", "one"), Puppet(lambda _: "{x}", "two")]
    found = cautions("categories", 1, model=players, rounds=26)
    assert naming(found, "100%", "model's", "'Zebra'")
    assert naming(found, " 4%", "model's", "letter")
    assert naming(found, "100%", "other players", "symbols")
    assert naming(cautions("categories", 1, model=players, rounds=1, info="open"), "`blind`")


@pytest.mark.slow
def test_cautions_stand_with_the_verdict_wherever_it_is_shown(run, cli):
    """An untrained model spreads its probability over the whole vocabulary."""
    (caution,) = naming(run.cautions(), "1 and 2", "probability")
    probed = selfrec.probe(run, layers=[0], permutations=19)
    report = selfrec.report(run)
    for result in (probed, report, selfrec.behaviour(run)):
        assert all(caution in v["cautions"] for v in result.to_dict()["verdicts"].values())
        assert result._repr_html_().count(caution) == 1
    before, _ = report.summary["report"].read_text().split(caution)
    assert before.rpartition("<section id=")[2].startswith(('"answer"', '"analysis-behaviour"'))
    for command in ("behaviour", "report"):
        assert caution in " ".join(cli(command, run.path).split())
