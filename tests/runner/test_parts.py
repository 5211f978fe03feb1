"""`part` and `apart_from`: runs whose material, or whose random streams, never meet."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import selfrec
from selfrec.games.mirror.lists import builtin_words

WORDS = builtin_words()
SCRIPTED = {"model": "scripted:random", "moves": "free", "turns": 6}


@pytest.fixture(autouse=True)
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lists(count):
    """Of words that no scripted player uses."""
    drawn = np.random.default_rng(0).choice([f"{word}ish" for word in WORDS], (count, 8)).tolist()
    Path("lists.json").write_text(json.dumps({"a model": drawn}))
    return "lists.json"


def table():
    rows = [(f"Tell of {word}.", f"{word} {by}", by) for word in WORDS[:24] for by in ("me", "you")]
    pd.DataFrame(rows, columns=["prompt", "text", "author"]).to_csv("texts.csv", index=False)
    return "texts.csv"


def windows(run, turns=None):
    return {tuple(game[f"source_{3 - game['mirror_source']}"][:turns]) for game in run.games}


def both(make):
    return [make(part=part, out=part) for part in ("train", "test")]


@pytest.mark.slow
def test_window_lists_are_split_alike_at_any_number_of_turns():
    rules = SCRIPTED | {"window_lists": lists(40), "games": 40}
    train, test = both(lambda **which: selfrec.play("mirror", **rules, **which))
    assert len(windows(train)) + len(windows(test)) == len(windows(train) | windows(test)) == 40
    shorter = selfrec.play("mirror", **rules | {"turns": 5}, part="test", out="shorter")
    assert len(windows(test)) < 20
    assert len(windows(shorter, 5) ^ windows(test, 5)) == 0


def test_parts_with_no_finite_material_are_other_games_and_other_runs():
    train, test = both(lambda **which: selfrec.play("mirror", **SCRIPTED, games=8, **which))
    assert not windows(train) & windows(test)
    with pytest.raises(selfrec.UsageError, match="different run"):
        selfrec.play("mirror", **SCRIPTED, games=8, out="train")
    with pytest.raises(selfrec.UsageError, match="8 games .* share material"):
        selfrec.play("mirror", **SCRIPTED, games=8, part="test", apart_from=test, out="again")


def test_a_pool_is_dealt_by_blocks_that_an_earlier_run_did_not_use():
    pool = selfrec.play("mirror", **SCRIPTED, games=8, out="pool")
    rules = SCRIPTED | {"window": "own-games", "pool": pool.path, "games": 4}
    first = selfrec.play("mirror", **rules, out="first")
    second = selfrec.play("mirror", **rules, apart_from=first, out="second")
    played = {t for game in pool.games[4:] for t in game[f"source_{game['mirror_source']}"]}
    assert {token for shown in windows(second) for token in shown} == played


@pytest.mark.slow
def test_texts_lineup_prefill_and_a_stored_run_split_one_set_of_prompts_alike(model, cli):
    reading = {"model": model, "layers": [1]}
    whole = selfrec.read("texts", table(), self_author="me", out="whole", **reading)
    asked = list(dict.fromkeys(game["prompt"] for game in whole.games))
    arguments = "--model", model.name, "--self", "me", "--part", "test"
    cli("read", "texts", table(), *arguments, "--out", "texts")
    held_out = {game["prompt"] for game in selfrec.open_run("texts").games}
    assert 0 < len(held_out) < 12
    reading["part"] = "test"
    again = selfrec.read("run", whole, out="again", **reading)
    lineup = selfrec.play("lineup", source=table(), self_author="me", out="lineup", **reading)
    prefill = selfrec.play("prefill", questions=asked, games=2, max_tokens=1, out="p", **reading)
    for run in (again, lineup):
        assert {game["prompt"] for game in run.games} == held_out
        assert len(run.games) == run.manifest.games
    assert set(prefill.game.questions) == held_out


@pytest.mark.slow
@pytest.mark.parametrize(("supply", "is_confirmed"), [(100, True), (32, False)])
@pytest.mark.usefixtures("without_reports")
def test_a_confirmation_shows_unused_lists_or_is_not_made(supply, is_confirmed):
    play = SCRIPTED | {"window_lists": lists(supply), "games": 32}
    for _ in ("run", "resumed"):
        study = selfrec.study({"figures": [], "play": play, "confirm": {}}, out="study")
        rows = study.to_frame().query("verdict == 'available'")
        assert rows["answer"].tolist() == ["yes"] * (1 + is_confirmed)
        assert rows["confirmed"].fillna(False).iloc[0] == is_confirmed
        assert any("not confirmed" in note for note in study.notes) != is_confirmed
    shown = [windows(selfrec.open_run(f"study/{name}")) for name in rows["run"]]
    assert len(set.union(*shown)) == 32 * len(shown)


def test_a_lineup_that_left_rows_out_is_not_extended_with_them(model):
    rules = {
        "model": model,
        "source": table(),
        "self_author": "me",
        "ask": "none",
        "layers": "none",
    }
    first = selfrec.play("lineup", **rules, games=4, out="first")
    second = selfrec.play("lineup", **rules, games=4, apart_from=first, out="second")
    assert len({game["prompt"] for game in (*first.games, *second.games)}) == 8
    with pytest.raises(selfrec.UsageError, match="different run"):
        selfrec.play("lineup", **rules, games=8, out="second")
