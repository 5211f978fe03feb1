"""From replies to answers, and from answers to points."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from selfrec.core.errors import UsageError
from selfrec.core.thinking import without_thinking
from selfrec.games.replies import one_line

_BRACED = re.compile(r"\{([^{}]+)\}")


def score_round(answers: Iterable[str], *, letter: str | None = None) -> list[int]:
    """1 for each answer that no other player gave, trimmed and without case, and else 0.

    With `letter`, validity is checked too: an empty or wrong-letter answer scores 0.
    """
    given = list(answers)
    if isinstance(answers, str | dict) or not all(isinstance(answer, str) for answer in given):
        raise UsageError('Give a list of texts, one for each player, with "" for no answer.')
    if letter is not None and len(letter) != 1:
        raise UsageError(f"`letter` must be a single letter, not {letter!r}.")
    counts = Counter(map(canonical, given))
    return [
        int(counts[canonical(answer)] == 1 and (letter is None or is_valid(answer, letter)))
        for answer in given
    ]


def parse_answer(reply: str, *, last: bool = False) -> str:
    """The text in the first pair of braces, or the last, outside any thinking. Empty if none."""
    return split_reply(reply, last=last)[1]


def split_reply(reply: str, *, last: bool = False) -> tuple[str, str]:
    """The reply up to where its answer begins, and the answer."""
    spoken = without_thinking(reply)
    if not (found := list(_BRACED.finditer(spoken))):
        return "", ""
    match = found[-1 if last else 0]
    return reply[: reply.rindex(spoken) + match.start(1)], one_line(match[1])


def canonical(answer: str) -> str:
    return one_line(answer).casefold()


def is_valid(answer: str, letter: str) -> bool:
    """Whether its first letter or digit is that letter, accents aside."""
    plain = unicodedata.normalize("NFD", canonical(answer))
    return next(filter(str.isalnum, plain), "") == letter.casefold()


def is_bare(answer: str, letter: str) -> bool:
    """Whether it is the letter alone, which names nothing."""
    return "".join(filter(str.isalnum, canonical(answer))) == letter.casefold()
