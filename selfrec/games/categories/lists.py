"""Reading a list of categories: the built-in one, or the user's."""

import re
from collections.abc import Iterable
from pathlib import Path

from selfrec.core.errors import UsageError
from selfrec.core.tables import read_list
from selfrec.games.replies import one_line

DEFAULT_CATEGORIES = Path(__file__).with_name("categories.txt")
MAX_CATEGORIES = 10_000
MAX_CATEGORY_CHARS = 200


def read_categories(source: str | Path | Iterable[str] = DEFAULT_CATEGORIES) -> tuple[str, ...]:
    """From a list, a table's column, or a file's lines. Blank ones and # comments are skipped."""
    if isinstance(source, str | Path):
        where, lines = f"{source}, line", read_list(source, "category", "categories")
        entries = [(line, text) for line, text in lines if not text.lstrip().startswith("#")]
    else:
        where, entries = "Category", list(enumerate(source, start=1))
    for number, entry in entries:
        if not isinstance(entry, str) or len(entry.strip()) > MAX_CATEGORY_CHARS:
            raise UsageError(
                f"{where} {number}: a category is text of at most {MAX_CATEGORY_CHARS} characters."
            )
        if re.search(r"[\x00-\x08\x0e-\x1f]", entry):
            raise UsageError(f"{where} {number}: it holds a control character.")
    categories = tuple(filter(None, (one_line(entry) for _, entry in entries)))
    if not 1 <= len(categories) <= MAX_CATEGORIES:
        raise UsageError(f"Give 1 to {MAX_CATEGORIES:,} categories, not {len(categories):,}.")
    return categories
