"""Columns that were not read, and that may hold what only some authors were told."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import rel_entr

from selfrec.core.game import Record
from selfrec.core.tables import as_text, is_missing
from selfrec.core.text import folded, listed

_FALSE_ALARMS = 0.05
_CHARS_COMPARED = 2000


def unread_notes(rows: Sequence[Record], unread: Sequence[Mapping[str, Any]]) -> list[str]:
    """`unread` has each row's other cells."""
    authors, found = {row["author"] for row in rows}, []
    for column in dict.fromkeys(name for cells in unread for name in cells):
        written = [as_text(cells.get(column) or "")[:_CHARS_COMPARED] for cells in unread]
        text_of = {each: _text(each) for each in set(written)}
        texts = [text_of[each] for each in written]
        is_ones_own = any(_words(author) < _words(column) for author in authors if _words(author))
        if any(texts) and (is_ones_own or _follows_author(rows, texts)):
            found.append(repr(column.strip()))
    return [
        f"Columns that were not read, and whose text follows the author: {listed(found, 10)}. If "
        "one holds something that the authors were told, a probe may find that and not who wrote. "
        "Put it in the prompt."
    ] * bool(found)


def _text(cell: str) -> str:
    """Empty for a number, a date or a flag."""
    text = "" if is_missing(cell) else folded(cell)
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
    authors = [row["author"] for row in rows]
    for (author, text), n in Counter(zip(authors, texts, strict=True)).items():
        counts[author].update(words := dict.fromkeys(_words(text) | {text}, n))
        everyone.update(words)
    total = np.array(list(everyone.values()))
    enough = np.log(2 * len(everyone) * len(counts) / _FALSE_ALARMS)  # By Chernoff's bound.
    for author, own in Counter(authors).items():
        sizes = np.array([[own], [len(rows) - own]])
        if sizes.min() < 2:
            continue
        has = np.array([counts[author][word] for word in everyone])
        seen, expected = np.stack([has, total - has]), sizes * total / len(rows)
        surprise = rel_entr(seen, expected) + rel_entr(sizes - seen, sizes - expected)
        # In a small table nothing is surprising, so a word that splits the rows cleanly counts.
        if surprise.sum(axis=0).max() >= enough or np.ptp(seen / sizes, axis=0).max() == 1:
            return True
    return False
