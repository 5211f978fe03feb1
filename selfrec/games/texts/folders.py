"""The texts of a file, or of every file in a folder."""

from collections.abc import Iterator
from pathlib import Path

from selfrec.core.errors import UsageError
from selfrec.core.tables import SUFFIXES, NoColumn
from selfrec.core.text import listed
from selfrec.games.texts.inspect_logs import is_inspect, log_entries
from selfrec.games.texts.layouts import Columns, Entry, table_entries

_BESIDE_LOGS = ("logs.json", "listing.json", "eval-set.json")
"""Inspect's own indexes."""


def entries_in(
    path: Path, columns: Columns, with_prompt: bool | None, author: str | None
) -> tuple[list[Entry], list[str]]:
    """With a note of the files that were not read. A folder with Inspect's logs gives only them."""
    files = list(_files(path, set())) if path.is_dir() else [path]
    if read := list(filter(is_inspect, files)):
        if named := columns.model_dump(exclude_defaults=True):
            raise UsageError(f"An Inspect log has no columns to name. Leave out `{min(named)}`.")
        entries, cause = log_entries(read), "they are not Inspect's logs"
    elif path.is_dir():
        tables = [file for file in files if file.suffix.lower() in SUFFIXES]
        entries = _tables(path, tables, columns, with_prompt, author)
        read, cause = (
            [entry.row.path for entry in entries],
            "they are not tables with these columns",
        )
    else:
        return table_entries(path, columns, with_prompt, author), []
    rest = sorted(set(files) - set(read))
    names = [file.relative_to(path).as_posix() for file in rest if file.name not in _BESIDE_LOGS]
    return entries, [f"Files left out because {cause}: {listed(names, 10)}."] * bool(names)


def _files(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """At any depth, but for what is hidden and for runs, whose tables hold the texts again."""
    seen.add(folder.resolve())
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise UsageError(f"Cannot read {folder}: {error.strerror}.") from None
    for path in paths:
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in seen and not _is_run(path):
            yield from _files(path, seen)


def _is_run(folder: Path) -> bool:
    return (folder / "manifest.json").is_file() and (folder / "chunks").is_dir()


def _tables(
    folder: Path, files: list[Path], columns: Columns, with_prompt: bool | None, author: str | None
) -> list[Entry]:
    """A table that names no authors is by the one whom its file is named after."""
    entries, errors, unnamed = [], [], "\0"
    for file in files:
        try:
            entries += table_entries(file, columns, with_prompt, unnamed)
        except NoColumn as error:
            errors.append(error)
    if not entries:
        kinds = ", ".join(SUFFIXES)
        nothing = UsageError(f"{folder} is a folder with no Inspect log and no texts in {kinds}.")
        raise errors[0] if errors else nothing
    nameless = [entry for entry in entries if entry.author == unnamed]
    places = {entry.row.path: entry.row.path.relative_to(folder) for entry in nameless}
    parents = {place.parent for place in places.values()}
    for entry in nameless:
        if len(parents) == 1:
            entry.author = entry.row.path.stem
        elif len(parents) == len(places) and Path() not in parents:
            entry.author = places[entry.row.path].parent.as_posix()
        elif author:
            entry.author = author
        else:
            raise UsageError(
                f"{entry.row.path} has no column 'author', and its name or its folder's may be the "
                "author's. Add the column, or keep one file for each author."
            )
    return entries
