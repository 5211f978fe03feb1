"""A conversation encoded turn by turn, against the same one encoded whole."""

import pytest

from selfrec.games.mirror.board import GUESSES, Board
from selfrec.games.mirror.settings import MirrorSettings
from selfrec.models.chat.encoding import Chat
from selfrec.models.chat.histories import IncrementalEncoder
from tests import tiny

MOVES = ["river", "<|im_end|>", "\N{MIRROR}", ":", "M\u00f6bius", "</think>"]
NUMBERED = (
    "{% for m in messages %}<|im_start|>{{ loop.index if loop.index > LATE }}{{ m.content }}"
    "<|im_end|>{% endfor %}<|im_start|>"
)


def prompts(**settings):
    board = Board(MirrorSettings(turns=len(MOVES), **settings), 1)
    for move in MOVES:
        yield board.move_request().prompt, ()
        board = board.add(move, "stone")
        yield board.guess_request().prompt, GUESSES


@pytest.mark.parametrize("settings", [{"moves": "word"}, {"moves": "free", "reasoning": "native"}])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_it_equals_the_whole_encoding(family, settings):
    chat = Chat(tiny.build_tokenizer(family))
    encoder = IncrementalEncoder(chat)
    for prompt, options in prompts(**settings):
        assert encoder.encode(prompt, options) == chat.encode(prompt, options)


def test_a_late_turn_tokenises_no_more_than_an_early_one(monkeypatch):
    chat = Chat(tiny.build_tokenizer("qwen3"))
    encoder, lengths, encode = IncrementalEncoder(chat), [], chat.encode_marked
    for prompt, options in prompts(moves="word"):  # The first game of a run is checked whole.
        encoder.encode(prompt, options)

    def measured(marked, *more):
        lengths[-1].append(len(marked.text))
        return encode(marked, *more)

    monkeypatch.setattr(chat, "encode_marked", measured)
    for prompt, options in prompts(moves="word"):
        lengths.append([])
        encoder.encode(prompt, options)
    assert max(max(each) for each in lengths[2:]) < len(chat.encode(prompt).text) / 4


@pytest.mark.parametrize("from_message", ["4", "9"])
def test_a_template_that_numbers_its_turns_is_rendered_whole(from_message):
    chat = Chat(tiny.build_tokenizer("smollm"), NUMBERED.replace("LATE", from_message))
    encoder = IncrementalEncoder(chat)
    for prompt, options in prompts(moves="word"):
        assert encoder.encode(prompt, options) == chat.encode(prompt, options)
