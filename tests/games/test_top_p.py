"""`top_p` reaches all free text and nothing else, or it is refused."""

import pandas as pd
import pytest

import selfrec
from selfrec import UsageError
from selfrec.core.game import find_game
from selfrec.core.requests import Generate, Score
from selfrec.models.players.local import HookedPlayer
from tests.games.players import played


@pytest.fixture
def games(model, tmp_path):
    pd.DataFrame([{"prompt": "Hi?", "text": "Yes."}]).to_csv(table := tmp_path / "texts.csv")
    short = {"model": model, "max_tokens": 2}
    return {
        "mirror": {"model": model, "moves": "free", "turns": 1},
        "impostor": {**short, "impostor": model, "rounds": 1},
        "categories": {**short, "rounds": 1, "temperature": 1},
        "prefill": short,
        "lineup": {**short, "source": table},
        "answers": {"seats": {"a": model, "b": model}, "questions": ["Hi?"], "max_tokens": 2},
    }


@pytest.mark.parametrize(
    "name", ["mirror", "impostor", "categories", "prefill", "lineup", "answers"]
)
def test_every_free_text_of_a_game_is_drawn_with_it(name, games, monkeypatch):
    asks, answer = [], HookedPlayer.answer

    def watched(player, requests):
        asks.extend(r.ask for r in requests if isinstance(r.ask, Generate))
        return answer(player, requests)

    monkeypatch.setattr(HookedPlayer, "answer", watched)
    game, _ = played(name, top_p=0.8, **games[name])
    assert {ask.top_p for ask in asks if ask.unit == "text"} == {0.8}
    assert game.model_dump()["top_p"] == 0.8


@pytest.mark.parametrize("name", ["mirror", "impostor", "categories", "prefill", "lineup"])
def test_its_default_is_no_part_of_a_runs_identity(name):
    assert "top_p" not in find_game(name)(top_p=1).model_dump(mode="json")


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("mirror", {"moves": "token"}, "moves='free'"),
        ("mirror", {"moves": "word"}, "moves='free'"),
        ("mirror", {"model": "scripted:random"}, "scripted"),
        ("categories", {"temperature": 0}, "temperature 0"),
        ("lineup", {"self_author": "me"}, "writes no text"),
        ("prefill", {"top_p": 0}, "greater than 0"),
    ],
)
def test_it_is_refused_where_it_would_do_nothing(name, settings, cause, games, tmp_path):
    with pytest.raises(UsageError, match=f"`top_p`.*{cause}"):
        selfrec.play(name, out=tmp_path / "run", **games[name] | {"top_p": 0.9} | settings)
    assert not (tmp_path / "run").exists()


def test_a_game_of_ones_own_cannot_give_it_to_a_move_or_to_an_observer():
    with pytest.raises(UsageError, match="free text"):
        Generate("word", top_p=0.9)
    with pytest.raises(UsageError, match="scored"):
        Score(("apple",), Generate(top_p=0.9))
