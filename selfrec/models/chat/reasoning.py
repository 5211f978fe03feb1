"""Sites in a model's reasoning, found among the tokens that it wrote.

A model can spell a text in other tokens than its tokenizer would. Steering and capture both work
on the written ones, so what is stored is what the model had while it wrote.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from selfrec.core.messages import Prompt, Reasoning, Written
from selfrec.core.thinking import KNOWN_MARKS, leading_mark
from selfrec.models.chat.encoding import Chat, Encoding, PlacedSpan, common_length

# A reply is decoded after this many of the prompt's tokens, as SentencePiece drops a leading space.
LEAD_TOKENS = 4


def reasoning_so_far(
    chat: Chat, prompt: Prompt, before: Sequence[int], ids: Sequence[int], reasoning: Reasoning
) -> PlacedSpan:
    """The sites in an unfinished reply, whose `ids` follow the prompt's ids `before`.

    The span can later shrink: "Output" counts as reasoning until its colon is written.
    """
    reply = _Reply(chat, before, ids)
    found = reasoning.find(chat.reply(reply.text, prompt).whole)
    return PlacedSpan(reasoning.label, reply.positions(found))


def encode_written(chat: Chat, prompt: Encoding, written: Written) -> Encoding | None:
    """The prompt and the reasoning as they were written, or None for another tokenizer."""
    prompt = prompt.ending_in(written.end)
    reply = _Reply(chat, prompt.ids, written.ids)
    if not reply.text.startswith(written.text.strip(), reply.start):
        return None
    positions = reply.positions(written.text)
    count = positions.stop - len(prompt.ids) if positions else 0
    text = reply.text[: reply.length(count)]
    # A character that is cut between tokens decodes as U+FFFD, once or more, until it is whole.
    ends = [*accumulate(reply.lengths(count - 1)[::-1], min, initial=len(text))][::-1][:count]
    return replace(
        prompt,
        ids=[*prompt.ids, *written.ids[:count]],
        spans=[*prompt.spans, PlacedSpan(written.label, positions)],
        text=prompt.text + text,
        ends=[*prompt.ends, *(len(prompt.text) + end for end in ends)],
    )


class _Reply:
    def __init__(self, chat: Chat, before: Sequence[int], ids: Sequence[int]) -> None:
        self._chat, self._ids, self._offset = chat, ids, len(before)
        self._lead = list(before[-LEAD_TOKENS:])
        self._skip = len(chat.decode(self._lead))
        self.text = self._decode(len(ids))
        opening = leading_mark(self.text, (chat.format.thinking.marks, *KNOWN_MARKS))
        self.start = len(opening) or len(self.text) - len(self.text.lstrip())

    def length(self, tokens: int) -> int:
        """The number of characters in the first `tokens` tokens."""
        return len(self._decode(tokens))

    def lengths(self, tokens: int) -> list[int]:
        """`length` after each token. Only what follows the last whole character is decoded."""
        found, settled, characters = [], 0, 0
        for count in range(1, tokens + 1):
            rest = self._decode(count, settled)
            found.append(characters + len(rest))
            if not rest.endswith("\N{REPLACEMENT CHARACTER}"):
                settled, characters = count, found[-1]
        return found

    def positions(self, reasoning: str) -> range:
        end = self.start + common_length(self.text[self.start :], reasoning.strip())
        if end == self.start:
            return range(0)
        if not self.text[end:].strip():  # More reasoning may follow a line break.
            end = len(self.text)
        counts = range(1, len(self._ids) + 1)
        last = self.length(bisect_left(counts, end, key=self.length) + 1)
        first, stop = (bisect_right(counts, at, key=self.length) for at in (self.start, last))
        return range(self._offset + first, self._offset + stop)

    def _decode(self, stop: int, start: int = 0) -> str:
        return self._chat.decode([*self._lead, *self._ids[start:stop]])[self._skip :]
