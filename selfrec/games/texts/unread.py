"""Columns that were not read, and that may hold what only some authors were told."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from math import log, sqrt
from typing import Any

from selfrec.core.game import Record
from selfrec.core.tables import as_text, is_missing
from selfrec.core.text import folded, listed

_FALSE_ALARMS = 0.01
_CHARS_COMPARED = 2000


def unread_notes(rows: Sequence[Record], unread: Sequence[Mapping[str, Any]]) -> list[str]:
    """`unread` has each row's other cells."""
    authors, found = {row["author"] for row in rows}, []
    for column in dict.fromkeys(name for cells in unread for name in cells):
        texts = [_text(cells.get(column)) for cells in unread]
        is_ones_own = any(_words(author) < _words(column) for author in authors if _words(author))
        if any(texts) and (is_ones_own or _follows_author(rows, texts)):
            found.append(repr(column.strip()))
    return [
        f"Columns that were not read, and whose text follows the author: {listed(found, 10)}. If "
        "one holds something that the authors were told, a probe may find that and not who wrote. "
        "Put it in the prompt."
    ] * bool(found)


def _text(cell: Any) -> str:
    """Empty for a number, a date or a flag."""
    text = "" if is_missing(cell) else folded(as_text(cell)[:_CHARS_COMPARED])
    is_text = re.search(r"[^\W\d_]{2}|(?<!\w)[^\W\d_](?!\w)", text)
    return text if is_text and text not in ("true", "false") else ""


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", folded(text)))


def _follows_author(rows: Sequence[Record], texts: Sequence[str]) -> bool:
    """Whether one author has a word in a share of rows that chance does not explain."""
    pairs = {(row["prompt"], text) for row, text in zip(rows, texts, strict=True)}
    if len(pairs) == len({prompt for prompt, _ in pairs}):
        return False  # It goes with the prompt, and authors are compared on equal prompts.
    counts, everyone = defaultdict[str, Counter[str]](Counter), Counter[str]()
    for row, text in zip(rows, texts, strict=True):
        counts[row["author"]].update(words := _words(text) | {text})
        everyone.update(words)
    tests = len(everyone) * len(counts)
    for author, own in Counter(row["author"] for row in rows).items():
        if min(own, rest := len(rows) - own) < 2:
            continue
        # Hoeffding's bound. In a small table, only a word that splits the rows cleanly counts.
        margin = min(1, sqrt(log(2 * tests / _FALSE_ALARMS) * (1 / own + 1 / rest) / 2))
        has = counts[author]
        if any(abs(has[w] / own - (n - has[w]) / rest) >= margin for w, n in everyone.items()):
            return True
    return False
