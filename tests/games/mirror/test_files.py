"""Window lists, and games that were played elsewhere."""

import json

import pandas as pd
import pytest

import selfrec
from selfrec import SelfrecWarning, UsageError
from selfrec.games.mirror.imported import read_games
from selfrec.games.mirror.lists import read_lists, usable_lists
from tests.games.players import naming

GAMES = [
    {"player": "a", "source_1": ["sun", "🌙"], "source_2": ["x", 7], "mirror": 1, "guess": 1},
    {"player": "b", "source_1": ["x"], "source_2": ["Möbius"], "mirror": "2", "guess": 1},
    {"player": "b", "source_1": ["y"], "source_2": ["z"], "mirror": 2},
]


@pytest.fixture
def saved(tmp_path):
    def save(text, name="file"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return save


def lines(games):
    return "".join(json.dumps(game, ensure_ascii=False) + "\n" for game in games)


def as_people_save(text):
    return "\ufeff\r\n" + text.replace("\n", "\r\n \r\n")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["smollm", "gemma3"])
def test_emoji_and_numbers_from_a_list_are_aligned(family, tiny_model, saved, tmp_path):
    entries = ["42", "∴", "🪞", "3.14", "Möbius", "👩‍🔬", "0", "*", "Source", "<|im_end|>"]
    settings = {"window_lists": saved(json.dumps({"m": [entries]})), "moves": "word", "turns": 10}
    model = tiny_model(family)
    run = selfrec.play("mirror", model=model, games=2, layers=0, out=tmp_path / "run", **settings)
    spans = run.sites[run.sites["role"] == "window"].groupby("span_id", sort=False)["token_id"]
    decoded = [model.chat.decode(ids).strip().replace("\u2060", "") for _, ids in spans]
    assert decoded == entries * 2


@pytest.mark.parametrize(
    ("entry", "fault"),
    [
        ("1", "guess"),
        (" 2 ", "guess"),
        ("", "empty"),
        ("\n", "empty"),
        ("a\nb", "space"),
        ("unusual", "single token"),
    ],
)
def test_an_entry_that_no_move_could_be_is_left_out_and_counted(entry, fault):
    kept, notes = usable_lists([["a", entry, " b\n"]], 2, frozenset("ab12"))
    assert list(kept) == [("a", "b")]
    assert len(notes) == 1 and naming(notes, fault, ": 1.")


def test_a_short_list_is_left_out_and_equal_lists_are_one():
    kept, notes = usable_lists([["a"], ["a", "b", "c"], ["a", "b", "d"]], 2, None)
    assert list(kept) == [("a", "b")]
    assert len(notes) == 1 and naming(notes, "shorter", "1 of 3")
    with pytest.raises(UsageError, match="4 usable.*longest.* 3"):
        usable_lists([["a"], ["a", "b", "c"]], 4, None)


def test_games_that_share_a_list_are_one_group_and_every_result_says_so(saved, tmp_path):
    path = saved(json.dumps({"n": [["c", 42]], "m": [["a", "1", "b"]]}))
    with pytest.warns(SelfrecWarning, match="left out"):
        run = selfrec.play(
            "mirror",
            model="scripted:random",
            window_lists=path,
            turns=2,
            games=5,
            out=tmp_path / "r",
        )
    shown = [(game["group_id"], game[f"source_{3 - game['mirror_source']}"]) for game in run.games]
    assert shown == ([(0, ["a", "b"]), (1, ["c", "42"])] * 3)[:5]
    notes = selfrec.behaviour(run).notes
    assert naming(notes[:1], "5 games", " 2 independent")
    assert "left out" in notes[1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{}", "empty"),
        ('{"m": [[]]}', "empty"),
        ('[["a"]]', "model names"),
        ('{"m": ["a", "b"]}', "'m' .*lists"),
        ('{"m": [["a"], [3.10]]}', "list 2 of 'm'.*3.1"),
        ('{"m": [["a"]],\n"m": [["b"]]}', "'m' appears twice"),
        ('{"m": [\n["a"],\n["b" "c"]]}', "line 3: not valid JSON"),
        (json.dumps({"m": [["a" * 201]]}), "200 characters"),
    ],
)
def test_a_malformed_list_file_is_refused_before_a_model_is_looked_for(
    text, cause, saved, tmp_path
):
    with pytest.raises(UsageError, match=cause):
        selfrec.play(
            "mirror", model=tmp_path / "none", window_lists=saved(text), out=tmp_path / "r"
        )


def test_files_as_people_save_them_read_as_clean_ones(saved):
    text = json.dumps({"m": [["a", "🪞"]]}, indent=1, ensure_ascii=False)
    assert read_lists(saved(as_people_save(text))) == [["a", "🪞"]]
    assert read_games(saved(as_people_save(lines(GAMES)))) == read_games(saved(lines(GAMES)))


def test_games_that_pandas_saved_as_csv_read_as_their_json(saved):
    games = [{"guess": None, "player": "a"} | game for game in GAMES]
    table = saved(pd.DataFrame(games).to_csv(), "games.csv")
    assert read_games(table) == read_games(saved(lines(games)))


def test_a_model_reads_games_from_a_file(model, saved, tmp_path):
    run = selfrec.read("games", saved(lines(GAMES)), model=model, out=tmp_path / "run")
    texts = run.sites.groupby(["role", "game_id", "turn"])["text"].sum().str.strip()
    assert texts["mirror"].tolist() == ["sun", "🌙", "Möbius", "z"]
    assert texts["window"].tolist() == ["x", "7", "x", "y"]
    assert not run.reader_played
    assert run.cautions() == []
    accuracy = selfrec.behaviour(run).to_frame("accuracy")
    assert accuracy[["model", "accuracy", "games"]].values.tolist() == [["a", 1, 1], ["b", 0, 2]]


@pytest.mark.parametrize("order", [1, -1])
def test_games_that_show_parts_of_one_list_are_one_group(order, saved):
    windows = [["a", "b"], ["a", "b", "c"], ["d"], [], [], ["a", "b", "c"], ["d", "e"]][::order]
    games = [{"source_1": ["m"] * len(w), "source_2": w, "mirror": 1} for w in windows]
    groups = [record["group_id"] for record in read_games(saved(lines(games)))[1]][::order]
    assert [groups.index(group) for group in groups] == [0, 0, 2, 3, 4, 0, 2]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mirror": 0}, "mirror .*1 or 2"),
        ({"mirror": True}, "mirror .*1 or 2"),
        ({"guess": "both"}, "guess .*1 or 2"),
        ({"Guess": 1}, ".*'Guess'.*lower case"),
        ({"source_1": "sun"}, "source_1 .*list"),
        ({"source_1": ["a"] * 201}, "source_1 .*200"),
        ({"source_2": ["x"]}, ".*different numbers"),
        ({"source_2": ["x", " "]}, "source_2 .*empty"),
    ],
)
def test_a_malformed_game_is_refused_with_its_line_number(change, cause, saved):
    with pytest.raises(UsageError, match=f"line 3: {cause}"):
        read_games(saved(f"{lines(GAMES[:1])}\n{lines([GAMES[0] | change])}"))
