import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfrec.games.mirror.board import Parsed, parse_reply, split_reasoning
from selfrec.games.replies import normalise


@pytest.mark.parametrize(
    "reply",
    [
        "2",
        " 2\n",
        '"2"',
        "'2'",
        "“2”",
        "**2**",
        "`2`",
        "```\n2\n```",
        "(2)",
        "2.",
        "$\\boxed{2}$",
        "Source 2",
        "Output: 2.",
        "output: <2>",
        "**Output:** 2",
        "**Output: 2**",
        "Output:\n2",
        "Final answer: Source 2",
        "The mirror is Source 2.",
        "Source 1 never showed my words. My guess: 2",
        "Output: 1\nNo, wait.\nOutput: 2",
        "<think>Perhaps 1.\nOutput: 1</think>\n\n2",
        "It could be 1.</think>2",
    ],
)
def test_a_guess_is_read_as_models_write_it(reply):
    assert parse_reply(reply) == parse_reply(reply, reasoned=True) == Parsed(guess=2)


@pytest.mark.parametrize(
    ("reply", "move"),
    [
        ("Aurora", "Aurora"),
        ("**Aurora**", "Aurora"),
        ('Output: "Aurora".', "Aurora"),
        ("<think>1 or 2?</think>Aurora", "Aurora"),
        ("12", "12"),
        ("Output: 21", "21"),
        ("1.5", "1.5"),
        ("-1", "-1"),
        ("3", "3"),
        (".", "."),
        ("***", "***"),
        ("🪞", "🪞"),
        ("Mo\u0308bius", "Möbius"),
    ],
)
def test_one_token_is_a_move(reply, move):
    assert parse_reply(reply) == Parsed(move=move)


@pytest.mark.parametrize("reasoned", [False, True])
@pytest.mark.parametrize(
    "reply",
    [
        "",
        "Turn 1",
        "Turn 2.",
        "Source 1: Aurora",
        "Source 1: Aurora\nSource 2: Echo",
        "Source 1: 2",
        "Source 1: Aurora\nSource 2:",
        "Source 1: Aurora\nSource 2",
        "Output: 1 or 2",
        "I will not say 1 yet",
        "It is not Source 1",
        "<think>I think that it is\n2",
        "<think>Output: 2",
        "x" * 65,
    ],
)
def test_what_is_not_an_answer_is_neither_a_guess_nor_a_move(reply, reasoned):
    assert parse_reply(reply, reasoned=reasoned) == Parsed()


def test_a_reply_that_was_cut_off_has_no_answer():
    """`Output: 1` may have been on its way to `Output: 12`."""
    assert parse_reply("Output: 1", cut_off=True) == Parsed()


def test_a_last_line_alone_counts_only_after_prompted_reasoning():
    reply = "Source 2 holds my words.\n\n2"
    assert parse_reply(reply, reasoned=True) == Parsed(guess=2)
    assert parse_reply(reply) == Parsed()


@given(st.text("12 \n*\"'`.:<>()$ax", max_size=12), st.booleans())
def test_a_guess_needs_its_digit_and_a_move_is_one_normal_token(reply, reasoned):
    parsed = parse_reply(reply, reasoned=reasoned)
    assert parsed.guess is None or str(parsed.guess) in reply
    assert parsed.move is None or parsed.move.split() == [normalise(parsed.move)]
    assert parsed.move not in ("1", "2")


@pytest.mark.parametrize(
    ("reply", "parts"),
    [
        ("<think>\nA marker.\n</think>\n\nzxqv9", ("<think>\n", "A marker.")),
        ("A marker.</think>zxqv9", ("", "A marker.")),
        ("A marker.\nOutput: zxqv9", ("", "A marker.")),
        ("<think>Cut off", ("<think>", "Cut off")),
    ],
)
def test_the_reasoning_is_what_comes_before_the_answer(reply, parts):
    assert split_reasoning(reply) == parts
