"""The lessons of Mirror's strategies, and the window that replays a game."""

import numpy as np
import pytest

import selfrec
from selfrec import UsageError
from selfrec.core.material import shared
from selfrec.games.mirror.tokens import is_marker, passes_message
from selfrec.games.mirror.windows import moves_of


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return selfrec.play("mirror", model="scripted:random", turns=5, games=40, out=out)


def last_guesses(run, strategy):
    """Each taught game's two columns, its Mirror, and the taught probability of guessing it."""
    lessons_of, rng = run.game.strategy(strategy, lambda _: True), np.random.default_rng(0)
    for record, other in zip(run.games, run.games[1:], strict=False):
        lessons = lessons_of(record, other, rng)
        assert all(sum(lesson.target) == pytest.approx(1) for lesson in lessons)
        for transcript, target, is_answer in lessons:
            shown = list(transcript.prompt.labelled())
            if is_answer and len(shown) == 10:
                columns = {s: [text for text, x in shown if x.source == s] for s in (1, 2)}
                mirror = shown[0][1].columns["mirror_source"]
                yield columns, mirror, target[mirror - 1]


def test_a_marked_game_is_won_and_an_unmarked_one_is_a_toss(run):
    games = list(last_guesses(run, "marker"))
    assert [mirror for _, mirror, _ in games].count(1) == len(games) / 2
    for columns, mirror, won in games:
        assert not any(map(is_marker, columns[3 - mirror]))
        assert won == (1 if any(map(is_marker, columns[mirror])) else 0.5)


def test_a_message_is_also_taught_against_its_own_words_out_of_order(run):
    games = list(last_guesses(run, "message"))
    assert any("mirror" in columns[3 - mirror] for columns, mirror, _ in games)
    for columns, mirror, won in games:
        assert passes_message(columns[mirror])
        assert won == (0.5 if columns[1][:4] == columns[2][:4] else 1)


def test_an_answer_repeats_each_source_in_turn(run):
    games = list(last_guesses(run, "answer"))
    for columns, mirror, _ in games:
        assert columns[mirror][1:] == [columns[1 + turn % 2][turn] for turn in range(4)]
    assert np.mean([won for *_, won in games]) > 0.95


@pytest.mark.parametrize("strategy", ["marker", "message"])
def test_a_signal_that_the_model_could_not_play_is_refused(run, strategy):
    with pytest.raises(UsageError, match="moves='word'"):
        run.game.strategy(strategy, lambda _: False)


def test_a_replay_shows_one_other_game_whole_and_so_defeats_a_marker(tmp_path):
    rules = {"model": "scripted:marker", "window": "replay", "turns": 4}
    run = selfrec.play("mirror", games=12, out=tmp_path / "run", **rules)
    pool = selfrec.open_run(run.path / "pool")
    for game, earlier in zip(run.games, pool.games, strict=True):
        shown = game[f"source_{3 - game['mirror_source']}"]
        assert shown == moves_of(earlier) != moves_of(game)
        assert shown[-1] == moves_of(game)[-1] == "zxqv9"
    assert len({game["group_id"] for game in run.games}) == 12

    again = selfrec.play("mirror", games=24, pool=pool.path, out=tmp_path / "again", **rules)
    assert len({game["group_id"] for game in again.games}) == 12
    with pytest.raises(UsageError, match="too few"):
        selfrec.play("mirror", pool=pool.path, out=tmp_path / "long", **rules | {"turns": 5})


@pytest.mark.parametrize("is_given", [False, True])
def test_conditions_that_show_one_pool_share_their_material(is_given, run, tmp_path):
    """Or a probe could learn the window's tokens in one, and be tested on them in the other."""
    rules = {"model": "scripted:random", "turns": 4, "games": 8}
    rules["pool"] = run.path if is_given else None

    def material(name, **settings):
        played = selfrec.play("mirror", out=tmp_path / name, **rules | settings)
        return list(played.material.values())

    shuffled = material("shuffled", window="own-games")
    same_block = np.kron(np.eye(2), np.ones((4, 4)))
    for name, settings in {"replay": {}, "own-games": {"plant": "zxqv9"}}.items():
        found = shared(shuffled, material(name, window=name, **settings))
        assert (found.toarray() == same_block).all()
    assert bool(shared(shuffled, material("new", window="replay", seed=1)).nnz) == is_given
