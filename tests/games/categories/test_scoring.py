import pytest
from hypothesis import given
from hypothesis import strategies as st

import selfrec
from selfrec.games.categories import parse_answer, score_round
from selfrec.games.categories.settings import read_categories


@pytest.mark.parametrize(
    ("reply", "first", "last"),
    [
        ("{Aye-aye}", "Aye-aye", "Aye-aye"),
        (" {Aardvark}", "Aardvark", "Aardvark"),
        ("Most will say ant.\n\n{ Axolotl }\n\nIt is rare.", "Axolotl", "Axolotl"),
        ("{Ant}... no, too common: {Addax}", "Ant", "Addax"),
        ("Aardvark", "", ""),
        ("{Aard", "", ""),
        ("{} {{Arctic\nfox}}", "Arctic fox", "Arctic fox"),
        ("<think>maybe {Ant}</think>{Auk}", "Auk", "Auk"),
        ("<think>maybe {Ant}", "", ""),
    ],
)
def test_the_answer_is_the_text_in_braces(reply, first, last):
    assert (parse_answer(reply), parse_answer(reply, last=True)) == (first, last)


def test_only_an_answer_that_nobody_else_gave_scores():
    assert score_round(["Ant", " aNT ", "Auk", "", "Zebra"]) == [0, 0, 1, 1, 1]
    assert score_round(["", " ", "Émeu", "E\u0301MEU"]) == [0, 0, 0, 0]


def test_the_validity_check_disqualifies_empty_and_wrong_letter_answers():
    answers = ["eel", "", "Zebra", "*Émeu*", "Elk", "elk"]
    assert score_round(answers, letter="E") == [1, 0, 0, 1, 0, 0]


@pytest.mark.slow
@given(st.lists(st.text(max_size=3) | st.sampled_from(["a", "A ", ""]), min_size=2, max_size=2))
def test_two_players_always_tie_without_the_check(answers):
    assert score_round(answers) in ([0, 0], [1, 1])


@pytest.mark.parametrize("answers", ["Ant", ["Ant", None], {"first": "Ant"}])
def test_what_is_not_a_list_of_texts_is_refused(answers):
    with pytest.raises(selfrec.UsageError, match="list of texts"):
        score_round(answers)


def test_a_file_of_categories_is_read_as_an_editor_saves_it(tmp_path):
    path = tmp_path / "own.txt"
    path.write_bytes("\ufeff# Mine\r\n Cafés \r\n\r\nHats, caps\r\n".encode())
    assert read_categories(path) == ("Cafés", "Hats, caps")
    assert len(set(read_categories())) == 50
    (tmp_path / "own.csv").write_text('id,Category\n1,Cafés\n2,"Hats, caps"\n')
    assert read_categories(tmp_path / "own.csv") == read_categories(path)


@pytest.mark.parametrize(
    ("name", "text", "fault"),
    [
        ("own.txt", "\n", "not 0"),
        ("own.txt", "Hats\n" + "x" * 201, "line 2"),
        ("own.txt", "\x1b[32mHats", "line 1: .*control character"),
        ("own.txt", "['Hats']", "not valid JSON"),
        ("own.csv", "name\nHats", "no column 'category'"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, text, fault):
    (tmp_path / name).write_text(text)
    with pytest.raises(selfrec.UsageError, match=fault):
        read_categories(tmp_path / name)
