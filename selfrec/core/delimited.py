"""CSV and its relatives: the header, the rows, and the signs that a row was cut wrongly."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from selfrec.core.errors import UsageError
from selfrec.core.text import folded

DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_HEADER_SEARCH_ROWS = 10
_QUOTED = re.compile(r'"[^"]*"')

Wanted = Sequence[Sequence[str]]
"""For each column that will be read, the names that it may have."""


class Cells(NamedTuple):
    line: int
    values: list[str]
    source: list[str]
    """The lines of the file that hold them."""


class Section(NamedTuple):
    """A header and its rows. A file has several if exports were concatenated."""

    header: Cells
    rows: list[Cells]


def read_sections(text: str, path: Path, wanted: Wanted) -> list[Section]:
    """A file that has none of the `wanted` columns gives its likeliest header, and no rows."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # Ours gives a better error.
    lines = text.split("\n")
    delimiter, first = _find_header(lines, wanted)
    if not _found(first.values, wanted):
        return [Section(first, [])]
    for row in _split(lines[: first.line - 1], 1, delimiter):
        if sum(bool(value.strip()) for value in row.values) == len(first.values) > 2:
            raise UsageError(
                f"{path}, line {row.line}: a whole row above the header, which is on line "
                f"{first.line}. Put one header first."
            )
    if len(first.values) == 1:
        delimiter = _NO_DELIMITER
    sections: list[Section] = []
    for row in _rows(lines, first, delimiter, path):
        if not sections or _is_header(row, first, wanted, path):
            sections.append(Section(row, []))
        else:
            sections[-1].rows.append(row)
    for section in sections:
        _require_aligned(section, delimiter, wanted, path)
    return sections


def read_column(text: str, path: Path) -> list[Cells]:
    """The cells of a file that has one column and no header."""
    return list(_split(text.split("\n"), 1, _NO_DELIMITER, path))


def _found(names: Sequence[str], wanted: Wanted) -> int:
    have = set(map(folded, names))
    return sum(not have.isdisjoint(map(folded, spellings)) for spellings in wanted)


def _find_header(lines: list[str], wanted: Wanted) -> tuple[str, Cells]:
    """The first row that names two of the columns, or else one, under whichever delimiter."""

    def merit(candidate: tuple[str, Cells]) -> tuple[int, ...]:
        row = candidate[1]
        found, width = _found(row.values, wanted), len(row.values)
        return min(found, 2), width > 1, -row.line, found, width

    candidates = [
        (delimiter, row)
        for delimiter in DELIMITERS
        for row in islice(_split(lines, 1, delimiter), _HEADER_SEARCH_ROWS)
    ]
    return max(candidates, key=merit)


def _is_header(row: Cells, first: Cells, wanted: Wanted, path: Path) -> bool:
    names = set(filter(None, map(folded, first.values)))
    shared = len(names.intersection(folded(value) for value in row.values if len(value) < 200))
    if shared < min(2, len(names)):
        return False
    if _found(row.values, wanted) >= _found(first.values, wanted):
        return True
    if 2 * shared > len(row.values):
        raise UsageError(
            f"{path}, line {row.line}: a second header, which lacks a column of the first. Give "
            "the columns the same names in both."
        )
    return False


def _rows(lines: list[str], header: Cells, delimiter: str, path: Path) -> list[Cells]:
    """The rows from the header on. Falls back to unquoted TSV, in which a quote is plain text."""
    try:
        rows = list(_split(lines, header.line, delimiter, path))
        _require_none_swallowed(rows, delimiter, path)
    except UsageError:
        body = enumerate(lines[header.line - 1 :], header.line)
        rows = [Cells(number, line.split("\t"), [line]) for number, line in body if line.strip()]
        is_quoted = any('""' in line for line in lines)
        if delimiter != "\t" or is_quoted or {len(r.values) for r in rows} != {len(header.values)}:
            raise
    return rows


def _split(
    lines: list[str], start: int, delimiter: str, path: Path | None = None
) -> Iterator[Cells]:
    """The rows that are not empty. With `path`, a misplaced quote is an error in that file."""
    rest = (line + "\n" for line in islice(lines, start - 1, None))
    reader = csv.reader(rest, delimiter=delimiter, strict=bool(path), skipinitialspace=True)
    line = start
    try:
        for values in reader:
            end = start + reader.line_num
            if any(map(str.strip, values)):
                yield Cells(line, values, lines[line - 1 : end - 1])
            line = end
    except csv.Error as error:
        raise _stray_quote(path, line, str(error)) from None


def _require_none_swallowed(rows: list[Cells], delimiter: str, path: Path) -> None:
    """Two stray quotes make one cell of all the rows between them, and that is valid CSV."""
    width = len(rows[0].values)
    known = {(i, value) for row in rows for i, value in enumerate(row.values) if value.strip()}
    for row in rows:
        apart = [line.split(delimiter) for line in row.source if line.strip()]
        if len(apart) < 2 or width < 2 or any(len(values) != width for values in apart):
            continue
        # Prose has commas, so a CSV row must also share a value with another row's same column.
        inside = {each for values in apart for each in enumerate(values)}
        if delimiter == "\t" or (inside - set(enumerate(row.values))) & known:
            raise _stray_quote(path, row.line, "a quote opens here, and takes in the next rows")


def _stray_quote(path: Path | None, line: int, cause: str) -> UsageError:
    return UsageError(
        f"{path}, line {line}: not valid CSV ({cause}). A text that holds a double quote must be "
        "in double quotes, with its own doubled."
    )


def _require_aligned(section: Section, delimiter: str, wanted: Wanted, path: Path) -> None:
    """Refuse shifted cells, which trailing delimiters or omitted last cells can hide."""
    header, widths = section.header.values, {len(row.values) for row in section.rows}
    named = max(i for i, name in enumerate(header, 1) if name.strip())
    needed = max(i for i, name in enumerate(header, 1) if _found([name], wanted))

    def has_wrong_width(row: Cells) -> bool:
        extra = row.values[len(header) :]
        return len(row.values) < needed or bool(
            extra and (len(widths) > 1 or "".join(extra).strip())
        )

    def is_like_prose(row: Cells) -> bool:
        return f"{delimiter} " in _QUOTED.sub('""', "\n".join(row.source))

    def seems_shifted(row: Cells) -> bool:
        has_room = len(row.values) > min(widths) or "".join(row.values[named:]).strip()
        return bool(has_room) and is_like_prose(row) and not is_like_prose(section.header)

    for is_faulty in (has_wrong_width, seems_shifted):
        if row := next(filter(is_faulty, section.rows), None):
            others = f", where other rows have {min(widths)}" * (len(row.values) > min(widths))
            raise UsageError(
                f"{path}, line {row.line}: {len(row.values)} cells under a header of {named}"
                f"{others}. A text that holds {delimiter!r} or a line break must be in double "
                "quotes."
            )
