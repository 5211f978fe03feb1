"""From a prompt to token ids, and to the positions of its spans among them."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from jinja2 import TemplateError

from selfrec.core.errors import UsageError
from selfrec.core.messages import Label, Parts, Prompt, Transcript

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}"
    "{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}Assistant:"
)
PLAIN_END_OF_TURN = "\nUser:"
# What templates that print today's date are told, so that a run does not depend on the day.
FIXED_DATE = date(2025, 1, 1)
_ASKS_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# Unicode noncharacters. They carry the ends of a span through the template, then are removed.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_MARKS = re.compile(f"[{_OPEN}{_CLOSE}]")
_WORD_JOINER = "\u2060"


@dataclass(frozen=True)
class PlacedSpan:
    label: Label
    positions: range


@dataclass(frozen=True)
class Encoding:
    ids: list[int]
    spans: list[PlacedSpan]
    text: str
    ends: list[int]
    """Where each token ends in `text`."""
    tails: tuple[list[int], ...] = ()
    """The ids that complete each option."""

    def pieces(self) -> list[str]:
        """Each token's text. A character that spans several tokens goes to the first."""
        return [self.text[start:end] for start, end in pairwise([0, *self.ends])]

    def ending_in(self, label: Label | None) -> "Encoding":
        """With the last position as one more span."""
        if label is None:
            return self
        last = PlacedSpan(label, range(len(self.ids) - 1, len(self.ids)))
        return replace(self, spans=[*self.spans, last])


class Chat:
    """A tokenizer with its chat template, or with a plain-text one for a base model."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        # A tokenizer file can ask for these, and they would cut a long game without a word.
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
        self.is_plain = not tokenizer.chat_template
        self._template = _ASKS_DATE.sub(
            lambda call: repr(FIXED_DATE.strftime(call[2])),
            PLAIN_TEMPLATE if self.is_plain else tokenizer.get_chat_template(),
        )
        controls = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if len(token.content) > 1 and (token.special or token.content[0] in "<[")
        ]
        self._controls = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        # Play, scoring and capture ask for the same conversations.
        self._tokenise = lru_cache(maxsize=2048)(self._ids_and_offsets)

    def encode(self, prompt: Prompt, options: Sequence[str] = ()) -> Encoding:
        """Tokenise the whole conversation at once, since pieces tokenise differently alone.

        With options, the ids stop where the options part ways, and `tails` holds the rest.
        """
        pieces = _MARKS.split(self._render(prompt))
        text = "".join(pieces)
        texts = [text + self.defuse(option) for option in options] or [text]
        rows = [self._tokenise(whole)[0].tolist() for whole in texts]
        _, starts, ends = self._tokenise(texts[0]).tolist()
        length = len(rows[0])
        if options:
            shared = common_length(*rows) if len(rows) > 1 else bisect_right(ends, len(text))
            length = min(shared, min(map(len, rows)) - 1)
        starts, ends = starts[:length], ends[:length]

        labelled = list(prompt.labelled())
        if len(pieces) != 2 * sum(bool(shown.strip()) for shown, _ in labelled) + 1:
            raise UsageError("This model's chat template drops or repeats part of a message.")
        spans, lengths, cursor = [], iter(map(len, pieces)), 0
        for shown, label in labelled:
            positions = range(0)
            if shown.strip():
                start = cursor + next(lengths)
                cursor = start + next(lengths)
                positions = range(bisect_right(ends, start), bisect_left(starts, cursor))
            spans.append(PlacedSpan(label, positions))
        tails = tuple(row[length:] for row in rows) if options else ()
        return Encoding(rows[0][:length], spans, texts[0], ends, tails)

    def encode_transcript(self, transcript: Transcript) -> Encoding:
        return self.encode(transcript.prompt, transcript.options).ending_in(transcript.end)

    def encode_text(self, text: str) -> list[int]:
        return self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.backend_tokenizer.decode(list(ids), skip_special_tokens=False)

    def defuse(self, text: str) -> str:
        """Break up any control token's text with an invisible character, so that it stays text."""
        text = _MARKS.sub("\ufffd", text)
        return self._controls.sub(lambda m: m[0][0] + _WORD_JOINER + m[0][1:], text)

    def _ids_and_offsets(self, text: str) -> np.ndarray:
        encoded = self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
        return np.array([encoded.ids, *zip(*encoded.offsets, strict=True)], dtype=np.int32)

    def _render(self, prompt: Prompt) -> str:
        messages = [{"role": m.role, "content": self._marked(m.parts)} for m in prompt.turns()]
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                chat_template=self._template,
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=prompt.thinking,
            )
        except TemplateError as error:
            raise UsageError(f"This model's chat template refused the game: {error}") from None
        if not prompt.thinking and text.rstrip().endswith("<think>"):
            text += "\n</think>\n\n"  # Some templates always open a thinking block.
        reply = self._marked(prompt.reply)
        return text + (" " if self.is_plain and reply else "") + reply

    def _marked(self, parts: Parts) -> str:
        shown = []
        for part in parts:
            if isinstance(part, str):
                shown.append(_MARKS.sub("\ufffd", part))
                continue
            text = self.defuse(part.text)
            if part.label is not None and text.strip():
                # Inside the white space, which a template may trim.
                start, end = len(text) - len(text.lstrip()), len(text.rstrip())
                text = f"{text[:start]}{_OPEN}{text[start:end]}{_CLOSE}{text[end:]}"
            shown.append(text)
        return "".join(shown)


def common_length(*rows: Sequence[int]) -> int:
    """The length of the longest common prefix."""
    for position, column in enumerate(zip(*rows, strict=False)):
        if len(set(column)) > 1:
            return position
    return min(map(len, rows))
