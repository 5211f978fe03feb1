"""Resuming, extending and refusing, and the messages that come before long work."""

import json
import shutil

import pytest

import selfrec
from selfrec import SelfrecWarning, UsageError
from selfrec.cli import main
from selfrec.core.game import Game
from selfrec.core.messages import Label, Prompt, Span, Transcript, user
from selfrec.core.requests import Generate, Request
from selfrec.store import space
from tests import tiny
from tests.runner.helpers import Watched, assert_same_run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def play(model):
    """The call that made the `run` fixture."""
    return lambda out, **changes: selfrec.play(
        "mirror", out=out, **{"model": model, "turns": 3, "games": 32} | changes
    )


def test_the_same_call_again_plays_and_changes_nothing(run, play, monkeypatch):
    before = contents(run.path)
    monkeypatch.setattr(
        "selfrec.runner.execute.drive", lambda *_: pytest.fail("A game was played.")
    )
    play(run.path)
    assert len(play(run.path, games=5).games) == 32
    assert contents(run.path) == before


@pytest.mark.slow
def test_a_run_that_was_extended_equals_one_played_at_once(run, play, tmp_path):
    for games in (3, 21, 32):
        extended = play(tmp_path / "extended", games=games)
        assert extended.game_ids == list(range(games))
    assert_same_run(extended, run)


def test_a_pool_grows_with_its_run(play, tmp_path):
    settings = {"model": "scripted:random", "window": "own-games"}
    play(tmp_path / "a", games=6, **settings)
    assert_same_run(play(tmp_path / "a", **settings), play(tmp_path / "b", **settings))


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"turns": 4}, "settings.turns: stored 3, asked for 4"),
        ({"seed": 1}, "seed: stored 0, asked for 1"),
        ({"window": "twin"}, "settings.window: stored 'panel', asked for 'twin'"),
        ({"layers": "1"}, r"reader.layers: stored \['embed', 0, 1, 2\], asked for \[1\]"),
        ({"prompts": {"turn": "Go"}}, "settings.prompts.turn"),
        ({"model": "scripted:random"}, "model of player: .* asked for 'scripted:random'"),
        ({"marker_rule": lambda token: True}, "marker_rule"),
    ],
)
def test_another_identity_is_refused_with_the_difference_named(change, difference, run, play):
    before = contents(run.path)
    with pytest.raises(UsageError, match=difference):
        play(run.path, games=64, **change)
    assert contents(run.path) == before


@pytest.mark.slow
def test_a_model_is_known_by_its_files_and_not_by_its_folder(run, play, tiny_folder, tmp_path):
    moved = shutil.copytree(tiny_folder("smollm"), tmp_path / "moved")
    assert play(run.path, model=moved, games=33).load_model().name == str(moved)
    with pytest.raises(UsageError, match="dtypes.player: stored 'float32'"):
        play(run.path, model=moved, dtype="bfloat16")
    tiny.build_model(moved, "smollm", seed=1)
    with pytest.raises(UsageError, match="players.player: stored"):
        play(run.path, model=moved)
    with pytest.raises(UsageError, match="for another model"):
        selfrec.open_run(run.path).load_model()


def test_a_list_is_known_by_its_content(play, tmp_path):
    def with_list(name, entries):
        (tmp_path / name).write_text(json.dumps({"m": [entries]}))
        play(tmp_path / "run", model="scripted:random", window_lists=tmp_path / name, games=1)

    with_list("a", ["x", "y", "z"])
    with_list("b", ["x", "y", "z"])
    with pytest.raises(UsageError, match="content.lists"):
        with_list("a", ["x", "y", "q"])


@pytest.mark.slow
def test_reading_a_run_with_its_own_model_gives_what_play_kept(run, model, tmp_path):
    for shard in ("1/2", "0/2"):
        read = selfrec.read("run", run, model=model, shard=shard, out=tmp_path / "read")
    assert read.reader_played
    assert_same_run(read, run)


@pytest.mark.slow
def test_another_model_reads_the_same_games(run, tiny_model, tiny_folder, tmp_path):
    read = selfrec.read("run", run, model=tiny_model("gpt2"), layers=1, out=tmp_path / "read")
    assert read.games == run.games
    assert not read.reader_played
    network = tiny.plain_network(tiny_folder("gpt2"))
    assert tiny.worst_error(read, network, {"17/main", "17/move-2"}) < 1e-4


def test_games_that_always_fail_do_not_hold_up_the_others(play, tmp_path):
    seeds = []
    play(tmp_path / "look", model=Watched(lambda request: seeds.append(request.seed)), games=1)
    settings = {"model": Watched(lambda request: request.seed == seeds[0]), "batch_size": 16}
    with pytest.warns(SelfrecWarning, match="1 games failed"):
        play(tmp_path / "run", games=16, **settings)
    with pytest.raises(UsageError, match="Every game of a batch failed"):
        play(tmp_path / "run", **settings)
    assert selfrec.open_run(tmp_path / "run").game_ids == list(range(1, 32))


def test_asking_for_fewer_gives_up_only_the_games_never_played(play, tmp_path):
    settings = {"model": "scripted:random", "out": tmp_path}
    assert "16 of 64" in play(games=64, shard="1/4", **settings).cautions()[0]
    run = play(games=16, **settings)
    assert (len(run.games), run.cautions()) == (32, [])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"games": 1_000_001}, "`games`"),
        ({"games": 0}, "`games`"),
        ({"turns": 201}, "`turns` .* 200"),
        ({"plant": "x" * 201}, "`plant` .* 200"),
        ({"batch_size": 0}, "`batch_size` must be"),
        ({"shard": "3/3"}, "I from 0 to N-1"),
        ({"dtype": "int8"}, "no dtype 'int8'"),
        ({"device": "toaster"}, "device 'toaster'"),
        ({"window": "own-games", "pool": "no-such-run"}, "not a run: it does not exist"),
        ({}, "neither a folder nor a model"),
    ],
)
def test_mistakes_and_sizes_past_the_limits_are_refused_at_once(change, cause, play, tmp_path):
    with pytest.raises(UsageError, match=cause):
        play(tmp_path / "run", model=tmp_path / "no-model", **change)
    assert not (tmp_path / "run").exists()


def test_a_game_longer_than_the_context_is_refused_before_any_work(play, tiny_model, tmp_path):
    long = play(tmp_path / "long", model="scripted:marker", turns=60, games=1)
    with pytest.raises(UsageError, match="reads at most 1,024"):
        play(tmp_path / "run", model=tiny_model("gpt2"), turns=60)
    with pytest.raises(UsageError, match="Game 0 is too long"):
        selfrec.read("run", long, model=tiny_model("gpt2"), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_folder_of_other_files_is_left_alone(play, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    for out, cause in ((tmp_path, "holds other files"), (tmp_path / "thesis.txt", "Cannot write")):
        with pytest.raises(UsageError, match=cause):
            play(out, model="scripted:random")
    assert contents(tmp_path) == {tmp_path / "thesis.txt": b"mine"}


@pytest.fixture
def free_bytes(monkeypatch):
    usage = shutil.disk_usage(".")
    return lambda free: monkeypatch.setattr(
        space.shutil, "disk_usage", lambda _: usage._replace(free=free)
    )


@pytest.mark.slow
def test_the_disk_need_is_estimated_before_a_run_starts(run, play, model, free_bytes, tmp_path):
    size = sum(path.stat().st_size for path in run.path.rglob("*.safetensors"))
    free_bytes(size * 0.9)
    for start in (play, lambda out: selfrec.read("run", run, model=model, out=out)):
        with pytest.raises(UsageError, match=r"needs about 0\.\d\d MB more.*fewer `layers`"):
            start(tmp_path / "new")
    assert not (tmp_path / "new").exists()
    with pytest.raises(UsageError, match="needs about"):
        play(run.path, games=64)
    assert "Incomplete" not in " ".join(play(run.path).cautions())
    free_bytes(size * 1.2)
    assert len(play(tmp_path / "new").games) == 32


def test_the_need_is_measured_again_after_the_first_batch(play, free_bytes, tmp_path):
    free_bytes(100_000)
    with pytest.raises(UsageError, match="needs about"):
        play(tmp_path, model="scripted:random", games=10_000)
    assert len(selfrec.open_run(tmp_path).games) == 32


@pytest.mark.slow
def test_the_command_prints_one_json_object_and_a_mistake_exits_2(model, cli, capsys, tmp_path):
    command = [
        "play",
        "mirror",
        "--model",
        model.name,
        "--games",
        "2",
        "--out",
        str(tmp_path / "a"),
    ]
    assert cli(*command, "--turns", "1", "--layers", "0,2", "--json")["layers"] == [0, 2]
    read = cli(
        "read", "run", tmp_path / "a", "--model", model.name, "--out", tmp_path / "b", "--json"
    )
    assert read["games"] == 2
    assert "it does not exist" in cli("show", tmp_path / "missing", status=2)
    with pytest.raises(SystemExit, match="2"):
        main([*command, "--json"])
    out, err = capsys.readouterr()
    assert "settings.turns: stored 1" in json.loads(out)["error"]
    assert "Traceback" not in err


class Whispers(Game):
    """Three seats. Each sees only the word of the seat before it."""

    name = "whispers"

    def play(self, deal):
        words = ["start"]
        for i, seat in enumerate("abc"):
            ask = Generate("token")
            (reply,) = yield [Request(seat, self.view(words[i]), ask, 3 * deal.game_id + i)]
            words.append(reply.text)
        return {"words": words}

    def view(self, word):
        return Prompt((user("You hear: ", Span(word, Label("heard", 1))),), ("I say:",))

    def viewers(self):
        return tuple("abc")

    def transcripts(self, record):
        heard = zip("abc", record["words"], strict=False)
        return [Transcript(seat, seat, self.view(word)) for seat, word in heard]


def test_a_game_of_ones_own_keeps_each_seats_private_view(model, tiny_model, tiny_folder, tmp_path):
    seats = {"a": model, "b": tiny_model("gpt2"), "c": model}
    selfrec.play(Whispers, seats=seats, games=3, out=tmp_path)
    run = selfrec.open_run(tmp_path)
    assert isinstance(run.game, Whispers)
    heard = run.sites.groupby("transcript_id")["text"].sum().str.strip().to_dict()
    assert heard == {
        f"{game['game_id']}/{seat}": game["words"][i]
        for game in run.games
        for i, seat in ((0, "a"), (2, "c"))
    }
    assert tiny.worst_error(run, tiny.plain_network(tiny_folder("smollm"))) < 1e-4
