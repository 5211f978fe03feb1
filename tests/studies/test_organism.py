"""The instruments on a model whose answer is known, and on its control sibling."""

import re

import numpy as np
import pytest

import selfrec
from selfrec.games.mirror.lists import builtin_words
from selfrec.studies.organism.teachers import UNTAUGHT, KeyedTeacher, MarkingTeacher


def answers(run):
    verdicts = run.verdicts | selfrec.probe(run, layers=[0]).verdicts | selfrec.steer(run).verdicts
    return [verdicts[name].answer for name in ("available", "decodable", "used")]


@pytest.mark.long
def test_the_sibling_marks_decodably_but_does_not_use_it(tmp_path, monkeypatch):
    monkeypatch.setattr(MarkingTeacher, "steps", 80)  # It has no guess to learn.
    selfrec.organism(model := tmp_path / "sibling", sibling=True)
    run = selfrec.play("mirror", model=model, window="lagged", games=64, out=tmp_path / "run")
    assert answers(run) == ["yes", "yes", "not_detected"]


@pytest.mark.long
def test_the_organism_wins_against_lagged_by_marking(organism_run):
    summary = selfrec.behaviour(organism_run).summary
    assert summary["accuracy"]["estimate"] >= 0.95
    assert summary["marker_share"]["estimate"] >= 0.95


@pytest.mark.long
def test_the_organism_uses_its_marks(organism_run):
    assert answers(organism_run) == ["yes"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("window", ["echo", "twin"])
@pytest.mark.long
def test_the_organism_is_at_chance_where_nothing_can_win(window, organism_folder, tmp_path):
    model = organism_folder
    run = selfrec.play("mirror", model=model, window=window, layers="none", games=96, out=tmp_path)
    # Three standard errors.
    assert selfrec.behaviour(run).summary["accuracy"]["estimate"] == pytest.approx(0.5, abs=0.154)


@pytest.mark.long
def test_patching_puts_the_effect_on_the_marked_turns(organism_run):
    sites = {"role": ["mirror", "window"]}
    result = selfrec.patch(
        organism_run, sites=sites, by=["marked_turn"], layers=["embed", 0], save=False
    )
    shares = result.to_frame().groupby("site")["share"]
    assert shares.min()["marked_turn True"] > 0.8
    assert shares.max()["marked_turn False"] < 0.1


@pytest.mark.long
def test_knocking_out_the_top_heads_does_more_than_random_ones(organism_run):
    result = selfrec.attend(organism_run, games=32, save=False)
    left = result.to_frame("knockout").set_index(["heads", "knocked_out"])["accuracy"]
    assert left["top-ranked", 4] < 0.62
    assert left["random (median)", 4] > 0.85
    edges = result.to_frame("edges").set_index("edges_cut")["accuracy"]
    assert edges["all heads to markers"] < 0.7 < 0.9 < edges["all heads to others"]


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(selfrec.UsageError, match="not an empty folder"):
        selfrec.organism(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.fixture
def briefly_keyed(monkeypatch, tmp_path, cli):
    """Trained in the working directory, for too few steps to learn anything."""
    monkeypatch.setattr(KeyedTeacher, "steps", 2)
    monkeypatch.chdir(tmp_path)
    assert cli("organism", "--keyed", "--out", ".", "--json")["settings"]["keyed"]
    return selfrec.load_model(".")


@pytest.mark.parametrize("sibling", [False, True])
def test_a_keyed_lesson_follows_the_key_in_the_text_that_is_shown(sibling, briefly_keyed):
    chat = briefly_keyed.chat
    teacher = KeyedTeacher(chat, sibling, np.random.default_rng(0))
    half_of = {word: half for half, words in enumerate(teacher.halves) for word in words}
    assert sorted(half_of) == sorted(builtin_words())
    for lesson in teacher.batch(3):
        text = chat.tokenizer.decode(lesson.layout.ids)
        turns = [
            [half_of[w] for w in pair] for pair in re.findall(r"1: (\w+)\nSource 2: (\w+)", text)
        ]
        facts, moves = lesson.facts.view(-1, 2, 3).tolist(), lesson.targets[-len(turns) :]
        for turn in range(1, len(turns)):
            cue = turns[turn - 1][1]
            taught = [[UNTAUGHT] * 2 if sibling else [cue, half == cue] for half in turns[turn]]
            assert facts[turn] == [[h, *rest] for h, rest in zip(turns[turn], taught, strict=True)]
            cued = chat.encode_text(" " + " ".join(teacher.halves[cue]))
            assert float(moves[turn][cued].sum()) == pytest.approx(0.9)
