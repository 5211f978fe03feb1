"""Several processes at once, and processes that are stopped."""

import errno
import os
import random
import resource
import shutil
import signal
import sys
from functools import partial

import pytest

import selfrec
from selfrec import UsageError
from selfrec.cli import main
from tests.runner.helpers import Watched, assert_same_run, exit_codes

pytestmark = pytest.mark.slow
SHORT = {"opening": "Play.", "turn": "Next", "last_turn": "Guess"}


@pytest.fixture
def play(model):
    settings = {"model": model, "window": "own-games", "turns": 1, "games": 40, "prompts": SHORT}
    return partial(selfrec.play, "mirror", batch_size=16, layers=1, **settings)


@pytest.fixture
def whole(play, made_once):
    return selfrec.open_run(made_once("uninterrupted", lambda folder: play(out=folder)))


def test_three_shards_at_once_equal_one_process(play, whole, tmp_path):
    assert exit_codes(*(partial(play, out=tmp_path, shard=f"{i}/3") for i in range(3))) == [0] * 3
    assert_same_run(selfrec.open_run(tmp_path), whole)


def test_shards_together_ask_for_each_move_once_the_pools_included(play, tmp_path):
    def logged(name, shard=None):
        with (tmp_path / f"{name}.log").open("a", buffering=1) as log:
            player = Watched(lambda request: print(request.seed, file=log))
            play(model=player, layers=None, out=tmp_path / name, shard=shard)

    logged("one")
    assert exit_codes(*(partial(logged, "three", (i, 3)) for i in range(3))) == [0] * 3
    one, three = (sorted((tmp_path / f"{n}.log").read_text().split()) for n in ("one", "three"))
    assert one == three
    assert len(one) == len(set(one)) == 40 * 3  # A move in the pool, a move and a guess.


def test_two_processes_on_one_shard_cannot_corrupt_the_run(play, whole, tmp_path):
    assert exit_codes(*[partial(play, out=tmp_path)] * 2) == [0, 0]
    assert_same_run(selfrec.open_run(tmp_path), whole)


def test_a_process_that_lost_a_race_for_part_of_a_chunk_plays_the_rest(play, tmp_path):
    scripted = partial(play, window="echo", layers=None, out=tmp_path)
    rivals = [partial(scripted, model=Watched(), games=5)]
    slow = Watched(lambda _: rivals and rivals.pop()() is None)
    assert scripted(model=slow, games=16).game_ids == list(range(16))


def stored_ids(folder):
    """Reads everything, so that a damaged chunk would raise."""
    if not (folder / "manifest.json").exists():
        return set()
    run = selfrec.open_run(folder)
    if run.game_ids:
        assert len(run.activations(1)) == len(run.sites)
    return {game["game_id"] for game in run.games}


@pytest.mark.long
def test_kills_at_20_random_moments_lose_nothing_stored(play, whole, tmp_path):
    """Each kill comes just before a seeded one of the process's operations on files."""
    folder, rng, kills, kept = tmp_path / "run", random.Random(0), 0, set()

    def doomed(countdown):
        def watch(event, arguments):
            nonlocal countdown
            if event in ("open", "os.mkdir", "os.rename") and str(folder) in str(arguments[0]):
                countdown -= 1
            if countdown == 0:
                countdown = -1  # The kill is an event too.
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(watch)
        play(out=folder)

    sizes = set()
    while kills < 20:
        (code,) = exit_codes(partial(doomed, rng.randint(1, 130)))
        assert kept <= (kept := stored_ids(folder))
        if code == 0:
            assert_same_run(selfrec.open_run(folder), whole)
            shutil.rmtree(folder)
            kept = set()
        else:
            assert code == -signal.SIGKILL
            kills += 1
            sizes.add(len(kept))
    assert sizes >= {0, 16, 32}
    assert_same_run(play(out=folder), whole)
    assert not list(folder.rglob(".draft*"))


def test_ctrl_c_ends_the_command_quietly_and_loses_only_the_chunk_in_flight(tmp_path, capfd):
    command = "play mirror --model scripted:marker --games 48 --turns 2 --batch-size 16 --out"

    def interrupted():
        def watch(event, arguments):
            if event == "os.rename" and str(arguments[1]).endswith("0000016"):
                signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(watch)
        main([*command.split(), str(tmp_path / "run")])

    assert exit_codes(interrupted) == [130]
    assert "Traceback" not in capfd.readouterr().err
    assert selfrec.open_run(tmp_path / "run").game_ids == list(range(16))
    play = partial(selfrec.play, "mirror", model="scripted:marker", games=48, turns=2)
    assert_same_run(play(out=tmp_path / "run"), play(out=tmp_path / "whole"))


def test_a_full_disk_loses_only_the_chunk_in_flight(play, whole, tmp_path, monkeypatch):
    def fsync(_):
        if (tmp_path / "chunks" / "0000000").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(UsageError, match="No space left on device. Nothing already stored"):
            play(out=tmp_path)
    assert stored_ids(tmp_path) == set(range(16))
    assert not list(tmp_path.rglob(".draft*"))
    assert_same_run(play(out=tmp_path), whole)


def test_a_write_that_the_system_cuts_short_leaves_the_manifest_whole(run, model):
    def extend():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        with pytest.raises(UsageError, match="Cannot write to .*manifest.json"):
            selfrec.play("mirror", model=model, turns=3, games=64, out=run.path)

    assert exit_codes(extend) == [0]
    assert selfrec.open_run(run.path).manifest == run.manifest
