"""Separating a reply's thinking from its answer."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# An invisible character. Inside a delimiter, it stops the text from being parsed as one.
WORD_JOINER = "\u2060"


@dataclass(frozen=True)
class Marks:
    """The opening and closing delimiters of one thinking format, longest spelling first."""

    opens: tuple[str, ...]
    closes: tuple[str, ...]

    @property
    def open(self) -> str:
        return self.opens[0]

    @property
    def close(self) -> str:
        return self.closes[0]


THINK = Marks(("<think>",), ("</think>",))
"""The commonest format. Records always use it, whatever the model's own format is."""
_FINAL_CHANNEL = "<|channel|>final<|message|>"
# For text whose template is unknown, and for templates that never print a reply's thinking.
KNOWN_MARKS = (
    THINK,
    Marks(("<thinking>",), ("</thinking>",)),
    Marks(("<thought>",), ("</thought>",)),
    Marks(("[THINK]",), ("[/THINK]",)),
    Marks(("<|channel>thought", "<|channel>"), ("<channel|>",)),
    Marks(("<|START_THINKING|>",), ("<|END_THINKING|>",)),
    Marks(
        ("<|channel|>analysis<|message|>",),
        (f"<|end|><|start|>assistant{_FINAL_CHANNEL}", _FINAL_CHANNEL),
    ),
)


class Split(NamedTuple):
    thinking: str | None
    """Without its marks. None if the reply had no thinking block."""
    answer: str
    unfinished: bool = False
    """The last block never closed."""


def split_thinking(
    reply: str, forms: Sequence[Marks] = KNOWN_MARKS, inside: Marks | None = None
) -> Split:
    """The answer follows the last closed block, and a block that never closes runs to the end.

    `inside` is a block that the prompt opened. A close with no open ends such a block too.
    """
    opened_by = {mark: form for form in reversed(forms) for mark in form.opens}
    any_mark = _any_of(mark for form in forms for mark in (*form.opens, *form.closes))
    thoughts: list[str] = []
    rest, before = reply, ""
    if inside:
        rest = re.sub(rf"\A\s*(?:{_any_of(inside.opens).pattern})", "", rest)
    while found := (_any_of(inside.closes) if inside else any_mark).search(rest):
        passed, rest = rest[: found.start()], rest[found.end() :]
        if inside is None and found[0] in opened_by:
            inside, before = opened_by[found[0]], passed if passed.strip() else ""
        else:
            thoughts.append(before + passed)
            inside, before = None, ""
    if inside:
        return Split("".join([*thoughts, rest]), before, unfinished=True)
    return Split("".join(thoughts) if thoughts else None, rest)


def without_thinking(reply: str) -> str:
    return split_thinking(reply).answer


def with_thinking(thinking: str, answer: str, cut_off: bool = False) -> str:
    """One text for a record, which `split_thinking` takes apart again."""
    if not thinking:
        return answer
    thinking = thinking.replace(THINK.close, THINK.close[0] + WORD_JOINER + THINK.close[1:])
    return THINK.open + thinking + ("" if cut_off and not answer else THINK.close + answer)


def leading_mark(reply: str, forms: Sequence[Marks] = KNOWN_MARKS) -> str:
    """The mark with which the reply opens a thinking block, if any, and the space around it."""
    opens = _any_of(mark for form in forms for mark in form.opens)
    found = re.match(rf"\s*(?:{opens.pattern})\s*", reply)
    return found[0] if found else ""


def _any_of(marks: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))))
