import json

import numpy as np
import pytest

from selfrec.core.errors import UsageError
from selfrec.core.tables import open_table, read_list, written_list

NAMES = ("prompt", "text", "author")
ROWS = [["Why?", "So.", "a"], ["How?", "Thus.", "b"]]
OBJECTS = [dict(zip(NAMES, row, strict=True)) for row in ROWS]
HEADER = "prompt,text,author"


@pytest.fixture
def saved(tmp_path):
    def save(text, name="table.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return save


def cells(path):
    return [[row[name] for name in NAMES] for row in open_table(path, [[n] for n in NAMES]).rows]


SAME = {
    "joined": f'{HEADER}\nWhy?,So.,a\n\ufeff"Author","text",id,prompt\nb,Thus.,2,How?\n',
    "ends in commas": f"{HEADER}\nWhy?,So.,a,\nHow?,Thus.,b,\n",
    "last cells left off": f"{HEADER},note\nWhy?,So.,a\nHow?,Thus.,b,fine\n",
    "spaced": "prompt, text, author, note\nWhy?, So., a\nHow?, Thus., b, fine\n",
    "fenced": f"```csv\n{HEADER}\nWhy?,So.,a\nHow?,Thus.,b\n```\n",
    "JSON Lines": "\n\ufeff".join(map(json.dumps, OBJECTS)),
    "wrapped": json.dumps({"version": 1, "tags": ["x"], "data": OBJECTS}),
    "by id": json.dumps(dict(enumerate(OBJECTS))),
}


@pytest.mark.parametrize("form", SAME)
def test_a_table_gives_its_rows_whatever_its_form_and_suffix(form, saved):
    assert cells(saved(SAME[form], "table.txt")) == ROWS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{HEADER},note\nWhy?,So.,a,\nHow?,Thus,then,b,\n", "line 3: 5 cells"),
        (f"{HEADER},note\nWhy?,So.,a\nHow?,Thus, then,b\n", "line 3: 4 cells"),
        (f"{HEADER},\nWhy?,So.,a,\nHow?,Thus, then,b\n", "line 3: 4 cells"),
        (f"{HEADER}\nWhy?,So.,a\nprompt,reply,author\nHow?,Thus.,b\n", "line 3: .*second header"),
        (f'{HEADER}\nWhy?,So.,a\nHow?,"Thus,a\nAnd?,5",b\n', "line 3: .*quote opens"),
        (f"q,reply,by\nWhy?,So.,a\n{HEADER}\nHow?,Thus.,b\n", "line 1: .*above"),
        (" \n,,\n", "is empty"),
        ('{"a": 1}\n\n[1]', "line 3: .*JSON object"),
    ],
    ids=range(8),
)
def test_a_row_that_may_be_cut_wrongly_is_refused_with_its_line(text, cause, saved):
    with pytest.raises(UsageError, match=cause):
        cells(saved(text))


def test_a_text_whose_lines_only_have_a_rows_commas_is_one_cell(saved):
    text = "Well, first\nthen, yes"
    assert cells(saved(f'{HEADER}\nWhy?,"{text}",a\n')) == [["Why?", text, "a"]]


@pytest.mark.parametrize("texts", [('"Hello', "and", 'bye"'), ('"Hi," I said', "and", "bye")])
def test_quotes_are_text_in_a_tsv_that_does_not_quote(texts, saved):
    rows = [[f"Q{n}", text, f"a{n}"] for n, text in enumerate(texts)]
    assert cells(saved("\n".join(map("\t".join, [NAMES, *rows])), "table.tsv")) == rows


def test_one_of_several_lists_is_not_read_as_the_whole(saved):
    table = open_table(saved(json.dumps({"a": OBJECTS, "b": OBJECTS}), "a.json"), [["text"]])
    assert not table.has("text")


def test_ids_are_not_called_columns(saved):
    table = open_table(saved(json.dumps({700 + n: "x" for n in range(5)}), "a.json"), [["text"]])
    assert "maps ids" in str(table.no_column("text", ""))


@pytest.mark.parametrize("write", [json.dumps, str, lambda items: str(np.array(items))])
def test_a_list_in_a_cell_is_read_whoever_wrote_it(write):
    items = ["It's", 'a "b"', "c\nd \\ é", "[e]" * 40]
    assert written_list(write(items)) == items
    assert written_list("[no reason]") is None


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "Why, then?\nHow?"),
        ("a.txt", "id\tquestion\n1\tWhy, then?\n2\tHow?"),
        ("a.txt", '{"question": "Why, then?"}\n{"question": "How?"}'),
        ("a.csv", 'Question\n"Why, then?"\nHow?'),
        ("a.csv", "question\nWhy, then?\nHow?"),
        ("a.csv", '"Why, then?"\nHow?'),
        ("a.json", '["Why, then?", "How?"]'),
    ],
)
def test_a_list_comes_from_lines_or_a_column(name, text, saved):
    assert [each for _, each in read_list(saved(text, name), "question")] == ["Why, then?", "How?"]


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", "query\nWhy?"), ("a.csv", "1,Why?\n2,How?"), ("a.txt", "id\tquery\n1\tWhy?")],
)
def test_a_table_is_never_read_as_lines(name, text, saved):
    with pytest.raises(UsageError, match="no column 'question'"):
        read_list(saved(text, name), "question")
