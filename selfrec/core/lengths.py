"""Cutting texts to one length, so that neither length nor a missing end can name the author."""

import math
import re
import unicodedata
from collections.abc import Sequence

LENGTH_COUNTS = "The texts were read whole, so length counts as evidence of the author."
# Scripts without spaces have lengths too: an ideograph is a word, and so are 20 other characters.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\s\u3040-\u9fff]{1,20}")
_SHARE_KEPT = 0.75
"""Of the shortest text, or it alone would be read at the kind of word that ends a sentence."""


def cuts(texts: Sequence[str]) -> list[int]:
    """Where each text ends once all have the same number of words, and no closing punctuation."""
    ends = list(map(_word_ends, texts))
    counts = set(map(len, ends))
    words = min(counts) if len(counts) == 1 else math.ceil(_SHARE_KEPT * min(counts))
    return [each[words - 1] for each in ends]


def equalised(texts: Sequence[str]) -> list[str]:
    return [text[:end] for text, end in zip(texts, cuts(texts), strict=True)]


def count_words(text: str) -> int:
    return len(_word_ends(text))


def _word_ends(text: str) -> list[int]:
    """After each word's last letter, digit or symbol. A text with none is one word."""
    ends = []
    for word in _WORD.finditer(text):
        end = word.end()
        while end > word.start() and unicodedata.category(text[end - 1]).startswith("P"):
            end -= 1
        if end > word.start():
            ends.append(end)
    return ends or [len(text)]
