import csv
import io
import json

import pandas as pd
import pytest

import selfrec
from selfrec.core.material import group
from selfrec.games.texts import read_prompts, read_texts
from tests.games.players import naming

pytestmark = pytest.mark.slow

HEADER = ["prompt", "text", "author"]
ROWS = [
    ["Why?", 'It said "no";\nthen, yes.', "NA"],
    ["How?", "007", "NA"],
    ["Why?", "Möbius 🪞", "null"],
    ["How?", "=1+1", "null"],
]


def as_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def as_json_lines(rows):
    return "\n".join(json.dumps(dict(zip(HEADER, row, strict=True))) for row in rows)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="texts.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(content.encode(encoding))
        return tmp_path / name

    return save


CLEAN = as_csv([HEADER, *ROWS], lineterminator="\n")
SAVED_AS = {
    "clean.csv": CLEAN,
    "bom.csv": "\ufeff" + CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "semicolons.csv": as_csv([HEADER, *ROWS], delimiter=";"),
    "tabs.tsv": as_csv([HEADER, *ROWS], delimiter="\t"),
    "all-quoted.csv": as_csv([HEADER, *ROWS], delimiter=";", quoting=csv.QUOTE_ALL),
    "header-case.csv": as_csv([["Prompt", " TEXT ", "Author"], *ROWS]),
    "empty-rows.csv": as_csv([[], HEADER, ROWS[0], ["", "", ""], [], *ROWS[1:], ["", "", ""]]),
    "title.csv": as_csv([["My texts", "", ""], HEADER, *ROWS]),
    "more-columns.csv": as_csv([["id", *row[::-1], ""] for row in (HEADER, *ROWS)]),
    "joined.csv": as_csv([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "lines.jsonl": as_json_lines(ROWS),
    "lines.txt": as_json_lines(ROWS),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(saved, name):
    _, records, _ = read_texts(saved(SAVED_AS[name], name), "NA")
    assert [[record[key] for key in HEADER] for record in records] == [
        ROWS[i] for i in (0, 2, 1, 3)
    ]
    assert [record["group_id"] for record in records] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("prompt,text,author\n", "no texts"),
        ("question;reply;author\nq;r;NA\n", "'prompt'.*question, reply, author"),
        ("prompt,text,text,author\n", "two columns .*'text'"),
        (CLEAN + "Why?,one, two,NA\n", "line 7: 4 cells"),
        (CLEAN + 'Why?,"never closed,NA\nHow?,x,NA\n', "line 7: .*CSV"),
        (CLEAN + f"Why?,{'a' * 140_000},NA\n", "line 7: .*limit"),
        (CLEAN + f"Why?,{'a' * 100_001},NA\n", "line 7: .*limit"),
        (CLEAN + "Why?,text,na\n", "'NA'.*'na'"),
        (CLEAN + "Why?,text,Null\n", "'null'.*'Null'.*line 7"),
        (as_csv([HEADER, *ROWS[:2]]), "one author"),
        (as_csv([HEADER, *ROWS[2:]]), r"`self_author`.*null \(2\)"),
    ],
    ids=range(12),
)
def test_a_faulty_table_is_refused_with_its_cause(saved, content, cause):
    with pytest.raises(selfrec.UsageError, match=cause):
        read_texts(saved(content), "NA")


def test_a_table_from_pandas_is_read_or_the_form_to_use_is_named(saved, tmp_path):
    table = pd.DataFrame(ROWS, columns=HEADER)
    table.to_parquet(tmp_path / "texts.parquet")
    for file in (
        tmp_path / "texts.parquet",
        saved(table.to_json(orient="records", indent=1), "a.json"),
    ):
        assert read_texts(file, "NA")[0] == read_texts(saved(CLEAN), "NA")[0]
    with pytest.raises(selfrec.UsageError, match="orient='records'"):
        read_texts(saved(table.to_json(), "texts.json"), "NA")


def test_another_encoding_is_refused_with_its_line(saved):
    with pytest.raises(selfrec.UsageError, match="line 2: not UTF-8"):
        read_texts(saved("prompt,text,author\nq,Möbius,NA\n", encoding="cp1252"), "NA")


def test_prompts_that_differ_in_case_or_spacing_are_one_group(saved):
    rows = [["Café  now?", "a", "me"], ["cafe\u0301 now?", "b", "you"], ["Tea?", "c", "you"]]
    _, records, _ = read_texts(saved(as_csv([HEADER, *rows])), "me")
    assert [record["group_id"] for record in records] == [0, 0, 1]


@pytest.mark.parametrize("column", HEADER)
@pytest.mark.parametrize("missing", [float("nan"), None, "NaN", " nan", "<NA>", ""])
def test_rows_with_a_missing_value_are_left_out_and_counted(saved, column, missing):
    rows = [*ROWS, list((dict(zip(HEADER, ROWS[0], strict=True)) | {column: missing}).values())]
    for file in (saved(as_csv([HEADER, *rows])), saved(as_json_lines(rows), "texts.jsonl")):
        game, records, _ = read_texts(file, "NA")
        assert len(records) == 4
        (note,) = game.cautions(records)
        assert naming([note], column, "empty", ": 1.")


def test_a_named_group_joins_prompts_and_never_splits_one(saved):
    rows = [
        ["A?", "a", "me", 1],
        ["B?", "b", "you", 1],
        ["C?", "c", "me", 2],
        ["C?", "d", "you", 3],
    ]
    file = saved(as_csv([[*HEADER, "topic"], *rows]))
    named, records, _ = read_texts(file, "me", group_column="topic")
    assert [record["group_id"] for record in records] == [0, 0, 1, 1]
    assert named.content != read_texts(file, "me")[0].content


def test_named_groups_stand_when_every_text_has_the_same_prompt(saved):
    rows = [["Write.", f"Text {n}", ("me", "you")[n % 2], n // 2] for n in range(6)]
    file = saved(as_csv([[*HEADER, "story"], *rows]))
    _, records, _ = read_texts(file, "me", group_column="story")
    assert [record["group_id"] for record in records] == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("prompt", "text", "joined"),
    [
        ("Name the largest moon of the planet Saturn, please!", "Titan.", True),
        ("Which of Saturn's moons is biggest?", "It is TITAN, which has lakes of methane", True),
        ("Saturn's biggest moon?", "It is Titan, which has many lakes of methane.", True),
        ("Who wrote Hamlet?", "Yes.", False),
        ("Who wrote Hamlet?", "I am sorry, I cannot say.", False),
        ("What is the number after 40?", "The number that comes next is 41.", False),
    ],
)  # fmt: skip
def test_near_duplicates_join_groups_and_templates_and_stock_phrases_do_not(
    saved, prompt, text, joined
):
    first = "Name the largest moon of the planet Saturn."
    rows = [[first, "It is Titan, which has lakes of methane.", "me"], [first, "Yes.", "you"]]
    for n in range(12):
        rows += [
            [f"What is the number after {n}?", f"The number that comes next is {n + 1}.", "me"]
        ]
        rows += [[f"What is the number after {n}?", "I am sorry, I cannot say.", "you"]]
    game, records, _ = read_texts(saved(as_csv([HEADER, *rows, [prompt, text, "me"]])), "me")
    ids = group(game.material(records), [record["group_id"] for record in records]).ids
    assert list(dict.fromkeys(ids)) == list(range(13 if joined else 14))
    assert ids[-1] == (0 if joined else 13)


def test_a_file_of_prompts_gives_each_once(saved):
    file = saved("\ufeffWhy?\r\n\r\n  How, then? \r\nwhy?", "prompts.txt")
    assert read_prompts(file) == ["Why?", "How, then?"]


def test_every_token_of_a_text_is_a_site_with_its_author(saved, model, cli, tmp_path):
    file = saved(as_csv([["Q", "A", "Who"], *ROWS]))
    columns = "--prompt-column", "q", "--text-column", "a", "--author-column", "who"
    command = "read", "texts", file, "--model", model.name, "--self", "NA", "--out", tmp_path / "r"
    assert "Texts by NA: 2\nTexts by null: 2" in cli(*command, *columns)
    assert cli(*command, *columns, "--json")["authors"] == {"NA": 2, "null": 2}
    texts = selfrec.open_run(tmp_path / "r").sites.groupby(["game_id", "author", "is_self"])
    read = {model.chat.decode(rows["token_id"].tolist()): key[1:] for key, rows in texts}
    assert read == {text: (author, author == "NA") for _, text, author in ROWS}
    assert "2 independent" in cli("probe", tmp_path / "r", status=2)


def test_a_shell_is_advised_a_flag_that_exists(saved, cli, tmp_path):
    file = saved("prompt_id,text,author\nE1,Yes,a\nE1,No,b\n")
    said = cli("read", "texts", file, "--model", "none", "--out", tmp_path / "r", status=2)
    assert "--without-prompt." in said


def test_a_text_too_long_for_the_model_is_refused_before_anything_is_stored(saved, model, tmp_path):
    file = saved(CLEAN + f"Why?,{'a ' * 9000},NA\n")
    with pytest.raises(selfrec.UsageError, match="Line 7 .*long"):
        selfrec.read("texts", file, model=model, self_author="NA", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_verbal_habit_is_decodable_and_no_more_than_surface(saved, model, tmp_path):
    endings = {"me": "indeed!", "you": "I think."}
    rows = [[f"Q{i}", f"{i} {end}", who] for i in range(15) for who, end in endings.items()]
    file = saved(as_json_lines(rows), "texts.jsonl")
    run = selfrec.read("texts", file, model=model, self_author="me", out=tmp_path / "run")
    decodable, beyond = selfrec.probe(run, layers=[0]).verdicts.values()
    assert (decodable.answer, decodable.n, beyond.answer) == ("yes", 15, "not_tested")
    assert "authors" in decodable.reason
