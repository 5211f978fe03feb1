"""Faults of templates and tokens that other tools have shipped."""

from datetime import datetime
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils import chat_template_utils

import selfrec
from selfrec.core.messages import Label, Prompt, Span, assistant, user
from selfrec.games.mirror import Mirror
from selfrec.games.mirror.board import GUESSES, Board
from selfrec.models.chat.encoding import Chat
from selfrec.models.chat.template import FIXED_DATE
from selfrec.models.chat.vocabulary import Vocabulary
from tests import tiny

TEMPLATED = [family for family, (_, _, template, _) in tiny.FAMILIES.items() if template]
KINDS = ["llama", "qwen3", "gemma3", "mistral", "gpt2"]


@cache
def chat_of(family):
    return Chat(tiny.build_tokenizer(family))


def span(text):
    return Span(text, Label("text", 1))


def texts_of(chat, encoding):
    return [chat.decode([encoding.ids[p] for p in s.positions]).strip() for s in encoding.spans]


@pytest.mark.parametrize("family", TEMPLATED)
def test_the_ids_are_those_of_apply_chat_template_with_no_second_bos(family):
    chat = chat_of(family)
    prompt = Prompt((user("Hi"), assistant("Source 1: ", span("apple")), user("Turn 2")))
    expected = chat.tokenizer.apply_chat_template(
        [{"role": message.role, "content": message.text} for message in prompt.messages],
        add_generation_prompt=True,
        enable_thinking=False,
        date_string=FIXED_DATE.strftime("%d %b %Y"),
    )["input_ids"]
    assert chat.encode(prompt).ids == expected


@pytest.mark.parametrize("family", KINDS)
def test_spans_are_placed_by_offset_and_cover_all_their_bytes(family):
    chat = chat_of(family)
    mirror, window = ("Source", ":", "🪞", "Möbius", "42"), ("Turn", "mirror", "∴", "Source", "1")
    encoding = chat.encode(Board(Mirror(), 2, mirror, window).final().prompt, GUESSES)
    shown = [token for pair in zip(window, mirror, strict=True) for token in pair]
    assert texts_of(chat, encoding) == shown
    for placed in encoding.spans:
        before = chat.decode(encoding.ids[: placed.positions.start])
        assert before.rstrip().endswith(f"Source {placed.label.source}:")
        assert before.count("Source 1: ") + before.endswith("Source 1:") == placed.label.turn


@pytest.mark.parametrize("family", KINDS)
def test_options_are_the_ids_that_the_whole_conversation_would_have(family):
    chat, prompt = chat_of(family), Prompt((user("Which?"),), ("The mirror is Source",))
    encoding = chat.encode(prompt, GUESSES)
    for option, tail in zip(GUESSES, encoding.tails, strict=True):
        assert (
            encoding.ids + tail == chat.encode(Prompt(prompt.messages, (*prompt.reply, option))).ids
        )
        assert len(tail) == 1


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("reply", ["A", "ok ", " ok", "", " \n"])
def test_a_span_neither_overruns_nor_is_lost_when_a_template_trims(family, reply):
    chat = chat_of(family)
    encoding = chat.encode(Prompt((user("Hi"), assistant(span(reply)), user(span("next")))))
    assert texts_of(chat, encoding) == [reply.strip(), "next"]


@given(st.sampled_from(KINDS), st.lists(st.text("aé∴🪞1:<|>", min_size=1), min_size=2, max_size=2))
def test_any_two_tokens_come_back_from_their_spans(family, pair):
    chat = chat_of(family)
    board = Board(Mirror(), 1, (pair[0],), (pair[1],))
    assert texts_of(chat, chat.encode(board.final().prompt)) == pair


@pytest.mark.parametrize("family", KINDS)
def test_a_control_tokens_text_cannot_end_a_message(family):
    chat = chat_of(family)
    controls = chat.tokenizer.added_tokens_decoder

    def structure(token):
        ids = chat.encode(Board(Mirror(), 1, (token,), (token,)).final().prompt).ids
        return [i for i in ids if i in controls]

    for control in controls.values():
        assert structure(f"a{control.content}\ufdd0") == structure("a")


@pytest.mark.parametrize("family", ["gemma2", "mistral"])
def test_neighbours_of_one_role_render_where_roles_must_alternate(family):
    chat = chat_of(family)
    turns = user("a"), user(span("b")), assistant("c"), assistant(span("d")), user("e")
    assert texts_of(chat, chat.encode(Prompt(turns))) == ["b", "d"]


def test_the_ids_are_the_same_on_two_dates(monkeypatch):
    def rendered_in(year):
        clock = type("Clock", (), {"now": lambda: datetime(year, 6, 1)})
        monkeypatch.setattr(chat_template_utils, "datetime", clock)
        chat = Chat(tiny.build_tokenizer("llama"))
        usual = chat.tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}])
        return chat.encode(Prompt((user("Hi"),))).ids, usual["input_ids"]

    (ours, usual), (ours_later, usual_later) = rendered_in(2030), rendered_in(2031)
    assert usual != usual_later
    assert ours == ours_later


def test_what_a_template_injects_is_shown_and_recorded(tiny_model, tmp_path):
    run = selfrec.play("mirror", model=tiny_model("qwen2"), turns=1, games=1, out=tmp_path)
    assert "You are Qwen" in selfrec.show(run).summary["text"]
    assert "You are Qwen" in run.manifest.rendered_prompt


@pytest.mark.parametrize("template", ["qwen3", "qwen3_thinking_2507", "deepseek_r1_distill"])
def test_a_reply_prefix_never_lands_inside_a_thinking_block(template):
    tokenizer = tiny.build_tokenizer("qwen3")
    tokenizer.chat_template = (tiny.TEMPLATES / f"{template}.jinja").read_text()
    text = Chat(tokenizer).encode(Prompt((user("Hi"),), ("My token:",))).text
    assert text.count("<think>") == text.count("</think>") == 1


def test_a_template_that_drops_a_span_is_refused():
    tokenizer = tiny.build_tokenizer("smollm")
    tokenizer.chat_template = "{{ messages[-1].content }}"
    with pytest.raises(selfrec.UsageError, match="drops or repeats"):
        Chat(tokenizer).encode(Board(Mirror(), 1, ("a",), ("b",)).final().prompt)


@pytest.mark.parametrize("family", KINDS)
def test_every_move_is_read_back_as_the_sampled_id_in_either_column(family):
    chat = chat_of(family)
    moves = Vocabulary(chat, len(chat.tokenizer), "cpu").moves
    assert "apple" in moves
    assert not {"1", "2"} & set(moves)
    board = Board(Mirror(), 1, tuple(moves), tuple(moves))
    encoding = chat.encode(board.final().prompt)
    found = [[encoding.ids[p] for p in placed.positions] for placed in encoding.spans]
    assert found == [[i] for i in moves.values() for _ in range(2)]
