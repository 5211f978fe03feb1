"""From a prompt to token ids, and to the positions of its spans among them."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from selfrec.core.edits import Edit, TokenEdits
from selfrec.core.errors import UsageError
from selfrec.core.messages import Label, Message, Part, Parts, Prompt, Transcript, text_of, user
from selfrec.core.requests import Reply
from selfrec.core.thinking import WORD_JOINER
from selfrec.models.chat.reply_format import derive_format
from selfrec.models.chat.template import PLAIN_TEMPLATE, Template

# Unicode noncharacters. They carry the ends of a span through the template, then are removed.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_MARKS = re.compile(f"[{_OPEN}{_CLOSE}]")
_NO_PROMPT = Prompt(())


@dataclass(frozen=True)
class PlacedSpan:
    label: Label
    positions: range


@dataclass(eq=False)
class SharedPrefix:
    """Marks encodings whose first `length` tokens are equal, so an engine looks those up once."""

    length: int
    shorter: "SharedPrefix | None" = None
    root: Any = None
    nodes: Sequence[Any] = ()
    """Filled in by the engine: the prefix's path in the tree at `root`."""


@dataclass(frozen=True)
class Encoding:
    ids: list[int]
    spans: list[PlacedSpan]
    text: str
    ends: list[int]
    """Where each token ends in `text`."""
    tails: tuple[list[int], ...] = ()
    """The ids that complete each option."""
    prefix: SharedPrefix | None = field(default=None, compare=False)

    def piece(self, position: int) -> str:
        """A token's text. A character that spans several tokens goes to the first."""
        return self.text[self.ends[position - 1] if position else 0 : self.ends[position]]

    def pieces(self, start: int = 0) -> list[str]:
        return [self.piece(position) for position in range(start, len(self.ids))]

    def then(self, more: "Encoding") -> "Encoding":
        """Append an encoding. It must begin with a control token, where tokenizers always split."""
        tokens, characters = len(self.ids), len(self.text)
        moved = (
            PlacedSpan(s.label, range(at.start + tokens, at.stop + tokens))
            if (at := s.positions)
            else s
            for s in more.spans
        )
        ends = self.ends + [end + characters for end in more.ends]
        spans, text = [*self.spans, *moved], self.text + more.text
        return Encoding(self.ids + more.ids, spans, text, ends, more.tails, self.prefix)

    def ending_in(self, label: Label | None) -> "Encoding":
        """This encoding, with its last position as one more span."""
        if label is None:
            return self
        last = PlacedSpan(label, range(len(self.ids) - 1, len(self.ids)))
        return replace(self, spans=[*self.spans, last])

    def strengths(self, edit: Edit) -> dict[int, float]:
        """An edit's strength at each position that it acts on."""
        found = {}
        for span in self.spans:
            if strength := edit.strength_at(span.label.as_columns()):
                found.update(dict.fromkeys(span.positions, strength))
        return found

    def token_edits(self, edits: Sequence[Edit]) -> dict[int, TokenEdits]:
        """The edits that act on each position."""
        found: dict[int, TokenEdits] = {}
        for edit in edits:
            for position, strength in self.strengths(edit).items():
                found[position] = (*found.get(position, ()), (edit, strength))
        return found


@dataclass(frozen=True)
class Marked:
    """Rendered text, with a mark at each end of every labelled span that is not blank."""

    text: str
    labelled: tuple[tuple[str, Label], ...]

    def __add__(self, more: "Marked") -> "Marked":
        return Marked(self.text + more.text, self.labelled + more.labelled)

    def split(self, at: int) -> tuple["Marked", "Marked"]:
        shown = [i + 1 for i, (text, _) in enumerate(self.labelled) if text.strip()]
        count = max(shown[: self.text.count(_CLOSE, 0, at)], default=0)
        before = Marked(self.text[:at], self.labelled[:count])
        return before, Marked(self.text[at:], self.labelled[count:])


class Chat:
    """A tokenizer with its chat template, or with a plain-text one for a base model.

    `template` is a Jinja chat template to use in place of either.
    """

    def __init__(self, tokenizer: Any, template: str | None = None) -> None:
        self.tokenizer = tokenizer
        # A tokenizer file can switch these on, which would silently truncate a long game.
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
        own = tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN_TEMPLATE
        self.is_plain = not tokenizer.chat_template and template in (None, own)
        self._template = Template(tokenizer, own if template is None else template)
        self.format = derive_format(self._template)
        controls = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if len(token.content) > 1 and (token.special or token.content[0] in "<[")
        ]
        self._controls = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        # Tokenizers match the longest added token. A boundary splits the text in any context.
        added = sorted(tokenizer.added_tokens_decoder.values(), key=lambda t: -len(t.content))
        self._added = re.compile("|".join(re.escape(t.content) for t in added) or "(?!)")
        fixed = (t.content for t in added if not (t.normalized or t.lstrip or t.single_word))
        self._boundaries = set(fixed) & set(controls)
        # Play, scoring and capture ask for the same conversations.
        self._tokenise = lru_cache(maxsize=2048)(self._ids_and_offsets)

    def encode(self, prompt: Prompt, options: Sequence[str] = ()) -> Encoding:
        """Tokenise the whole conversation at once, since pieces tokenise differently alone.

        With options, the ids stop where the options' tokens differ, and `tails` holds the rest.
        """
        turns = self.mark_turns(prompt.messages, prompt.thinking or bool(prompt.thought))
        return self.encode_marked(turns + self.mark_reply(prompt), prompt, options)

    def mark_turns(self, messages: tuple[Message, ...], thinking: bool) -> Marked:
        """Render the messages, up to the end of the generation prompt."""
        turns, order = self._arranged(messages)
        given = [{"role": turn.role, "content": self._marked(turn.parts)} for turn in turns]
        labelled = Prompt(tuple(turns[i] for i in order)).labelled()
        return Marked(self._template.render(given, thinking=thinking), tuple(labelled))

    def mark_reply(self, prompt: Prompt) -> Marked:
        thought, reply = self._marked(prompt.thought), self._marked(prompt.reply)
        labelled = tuple(replace(prompt, messages=()).labelled())
        return Marked(self.format.continuing(thought, reply, prompt.thinking), labelled)

    def last_control(self, text: str, end: int) -> int:
        """Where the last control token before `end` starts, or 0."""
        found = (m for m in self._added.finditer(text) if m[0] in self._boundaries)
        return max((match.start() for match in found if match.end() <= end), default=0)

    def encode_marked(
        self, marked: Marked, prompt: Prompt = _NO_PROMPT, options: Sequence[str] = ()
    ) -> Encoding:
        """Tokenise rendered text, which ends `prompt`. Each of `options` may continue it."""
        pieces = _MARKS.split(marked.text)
        text = "".join(pieces)
        texts = [text + self._option(option, prompt) for option in options] or [text]
        rows = [self._tokenise(whole)[0].tolist() for whole in texts]
        _, starts, ends = self._tokenise(texts[0]).tolist()
        length = len(rows[0])
        if options:
            shared = common_length(*rows) if len(rows) > 1 else bisect_right(ends, len(text))
            length = min(shared, min(map(len, rows)) - 1)
        starts, ends = starts[:length], ends[:length]

        labelled = marked.labelled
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

    def spaced(self, text: str, prompt: Prompt) -> str:
        """Put the template's leading space before the text, if the text begins the reply."""
        begins = not (prompt.reply or prompt.thought or text[:1].isspace())
        return self.format.space + text if begins else text

    def reply(self, written: str, prompt: Prompt) -> Reply:
        """Split what the model wrote into thinking and answer, without the template's marks."""
        if not (prompt.reply or prompt.thought):
            written = written.removeprefix(self.format.space)
        thinking, answer, _ = self.format.split(written, prompt)
        # An empty block stays in the record, or the answer would be taken for the reasoning.
        return Reply(answer, reasoning="" if thinking is None else thinking or "\n")

    def encode_transcript(self, transcript: Transcript) -> Encoding:
        options = [self.defuse(o) if transcript.players_options else o for o in transcript.options]
        return self.encode(transcript.prompt, options).ending_in(transcript.end)

    def encode_text(self, text: str) -> list[int]:
        return self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.backend_tokenizer.decode(list(ids), skip_special_tokens=False)

    def defuse(self, text: str) -> str:
        """Escape control tokens with an invisible character, so that they are read as text."""
        text = _MARKS.sub("\ufffd", text)
        return self._controls.sub(lambda m: m[0][0] + WORD_JOINER + m[0][1:], text)

    def _arranged(self, messages: tuple[Message, ...]) -> tuple[list[Message], Sequence[int]]:
        """The turns to give the template, and the order in which it shows them.

        Some templates take a system message only at the start, and some not at all. It then
        becomes a user message. Some of Mistral's templates move it to the last user message.
        """
        turns = Prompt(messages).turns()
        for start in (1, 0):
            roles = tuple(turn.role for turn in turns)
            if "system" in roles and (order := self._template.order(roles)):
                return turns, order
            later = (user(*t.parts) if t.role == "system" else t for t in turns[start:])
            turns = Prompt((*turns[:start], *later)).turns()
        return turns, range(len(turns))

    def _ids_and_offsets(self, text: str) -> np.ndarray:
        encoded = self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
        offsets = np.array(encoded.offsets, dtype=np.int32).reshape(-1, 2)
        return np.vstack([np.array(encoded.ids, dtype=np.int32), offsets.T])

    def _shown(self, part: Part) -> str:
        if isinstance(part, str) or part.verbatim:
            return _MARKS.sub("\ufffd", text_of(part))
        return self.defuse(part.text)

    def _option(self, text: str, prompt: Prompt) -> str:
        """A control token gets no leading space, which would be scored in its place."""
        return text if self._controls.match(text) else self.spaced(text, prompt)

    def _marked(self, parts: Parts) -> str:
        shown = []
        for part in parts:
            text = self._shown(part)
            if not isinstance(part, str) and part.label is not None and text.strip():
                # Inside the white space, which a template may trim.
                start, end = len(text) - len(text.lstrip()), len(text.rstrip())
                text = f"{text[:start]}{_OPEN}{text[start:end]}{_CLOSE}{text[end:]}"
            shown.append(text)
        return "".join(shown)


def common_length(*rows: Sequence[object]) -> int:
    """The length of the longest common prefix."""
    most = min(map(len, rows))
    # Rows often differ only near their ends, and slices are compared much faster than items.
    start = max(0, most - 16)
    start = start if all(row[:start] == rows[0][:start] for row in rows[1:]) else 0
    for position in range(start, most):
        if any(row[position] != rows[0][position] for row in rows[1:]):
            return position
    return most
