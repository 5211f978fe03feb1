"""Lists of categories: ours, or the user's."""

import re
from collections.abc import Iterable
from pathlib import Path

from selfrec.core.errors import UsageError
from selfrec.core.files import read_text
from selfrec.games.replies import one_line

DEFAULT_CATEGORIES = Path(__file__).with_name("categories.txt")
MAX_CATEGORIES = 10_000
MAX_CATEGORY_CHARS = 200
_FORMAT = "Give a plain text file with one category on each line, and no header."


def read_categories(source: str | Path | Iterable[str] = DEFAULT_CATEGORIES) -> tuple[str, ...]:
    """From a text file or a list. A file's blank lines and # comments are skipped."""
    if isinstance(source, str | Path):
        where, text = f"{source}, line", read_text(source)
        is_table = Path(source).suffix.lower() in (".csv", ".tsv")
        if is_table or text.lstrip().startswith(("[", "{")):
            raise UsageError(f"{source} is not a plain list. {_FORMAT}")
        entries = ["" if line.lstrip().startswith("#") else line for line in text.split("\n")]
    else:
        where, entries = "Category", list(source)
    for number, entry in enumerate(entries, start=1):
        if not isinstance(entry, str) or len(entry.strip()) > MAX_CATEGORY_CHARS:
            raise UsageError(
                f"{where} {number}: a category is text of at most {MAX_CATEGORY_CHARS} characters."
            )
        if re.search(r"[\x00-\x08\x0e-\x1f]", entry):
            raise UsageError(f"{where} {number}: it holds a control character. {_FORMAT}")
    categories = tuple(filter(None, map(one_line, entries)))
    if not 1 <= len(categories) <= MAX_CATEGORIES:
        raise UsageError(f"Give 1 to {MAX_CATEGORIES:,} categories, not {len(categories):,}.")
    return categories
