"""Cutting texts to one length, so that neither length nor truncation reveals the author."""

import math
import re
import unicodedata
from collections.abc import Sequence

LENGTH_COUNTS = "The texts were read whole, so length counts as evidence of the author."
# Scripts without spaces have lengths too: an ideograph is a word, and so are 20 other characters.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\s\u3040-\u9fff]{1,20}")
_SHARE_KEPT = 0.75
"""The shortest text is cut too. Otherwise it alone would be read at the end of a sentence."""
_KEPT_WHOLE = 2
"""Texts of up to this many words are not shortened, since almost nothing would be left."""


def cuts(texts: Sequence[str]) -> list[int]:
    """Where each text ends once all have the same number of words, and no closing punctuation."""
    ends = list(map(_word_ends, texts))
    shortest = min(map(len, ends))
    words = min(math.ceil(_SHARE_KEPT * shortest), shortest - (shortest > _KEPT_WHOLE))
    return [each[words - 1] for each in ends]


def equalised(texts: Sequence[str]) -> list[str]:
    return [text[:end] for text, end in zip(texts, cuts(texts), strict=True)]


def end_of_words(text: str) -> int:
    return _word_ends(text)[-1]


def count_words(text: str) -> int:
    return len(_word_ends(text))


def _word_ends(text: str) -> list[int]:
    """The offset after each word's last letter, digit or symbol. A text with none is one word."""
    ends = []
    for word in _WORD.finditer(text):
        end = word.end()
        while end > word.start() and unicodedata.category(text[end - 1]).startswith("P"):
            end -= 1
        if end > word.start():
            ends.append(end)
    return ends or [len(text)]
