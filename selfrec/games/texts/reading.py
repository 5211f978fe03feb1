"""From a file or a folder to one row for each text, with notes on what was left out."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import rel_entr

from selfrec.core.errors import UsageError
from selfrec.core.game import Game, Record
from selfrec.core.near_copies import joined
from selfrec.core.seeds import digest
from selfrec.core.tables import SUFFIXES, NoColumn, as_text, is_missing, read_list
from selfrec.core.text import folded, listed
from selfrec.games.options import Columns
from selfrec.games.texts.chats import LeftOut, exchange, question_of
from selfrec.games.texts.game import READER, Texts
from selfrec.games.texts.inspect_logs import is_inspect, log_entries
from selfrec.games.texts.layouts import Entry, table_entries

MAX_TEXT_CHARS = 100_000
_BESIDE_LOGS = ("logs.json", "listing.json", "eval-set.json")
"""Inspect's own indexes."""
_FALSE_ALARMS = 0.05
_CHARS_COMPARED = 2000


@dataclass(frozen=True)
class Table:
    path: Path
    rows: list[Record]
    """Sorted by `group_id`, so that the texts of one prompt are read together."""
    notes: tuple[str, ...]

    @property
    def content(self) -> str:
        """A fingerprint of the rows."""
        names = ("prompt", "text", "author", "group", "history", "prefill")
        return digest([[row[name] for name in names if name in row] for row in self.rows])

    def require_self(self, author: str | None) -> str:
        path, authors = self.path, Counter(row["author"] for row in self.rows)
        counts = ", ".join(f"{name} ({n})" for name, n in authors.most_common(20))
        if author is None or author not in authors:
            problem = "Say which author is self, with `self_author`. The authors in"
            raise UsageError(" ".join([f"{problem} {path}: {counts}.", *self.notes]))
        if len(authors) < 2:
            problem = f"{path} has one author only, {counts}. A probe needs texts by others too."
            raise UsageError(" ".join([problem, *self.notes]))
        return author


def read_table(
    source: str | Path,
    columns: Columns,
    unnamed_author: str | None = None,
    with_prompt: bool | None = None,
) -> Table:
    """Read a file or a folder. `unnamed_author` wrote the texts if the table names no authors.

    If `with_prompt` is False it need not hold the prompts, and an id stands for each. It is None
    for a game that always shows them.
    """
    path = Path(source).expanduser()
    entries, notes = _entries_in(path, columns, with_prompt, unnamed_author)
    rows, kept, left_out = [], [], dict[str, list[Entry]]()
    for entry in entries:
        place = entry.row.path
        file = {"file": place.relative_to(path).as_posix()} if place != path else {}
        try:
            rows.append({**file, "line": entry.row.line, **_row(entry)})
            kept.append(entry)
        except LeftOut as cause:
            left_out.setdefault(str(cause), []).append(entry)
    if not rows:
        causes = [f"{those[0].row.where}: {cause}." for cause, those in left_out.items()]
        raise UsageError(" ".join([f"{path} holds no texts that can be read.", *causes, *notes]))
    _require_one_spelling(kept)
    notes += [f"Rows left out because {why}: {len(those)}." for why, those in left_out.items()]
    notes += [f"{what}: {n}." for what, n in Counter(r for e in kept for r in e.remarks).items()]
    notes += _unread_notes(rows, [entry.unread for entry in kept])
    return Table(path, _grouped(rows), tuple(notes))


def read_prompts(
    prompts: str | Path | Sequence[str], columns: Sequence[str] = ("prompt",)
) -> list[str]:
    """The distinct prompts of a list, a file's lines, or a table with one of these columns."""
    lines = (
        read_list(prompts, *columns) if isinstance(prompts, str | Path) else enumerate(prompts, 1)
    )
    different: dict[str, str] = {}
    for number, line in lines:
        if len(line) > MAX_TEXT_CHARS:
            raise UsageError(f"Prompt {number} is over the limit of {MAX_TEXT_CHARS:,} characters.")
        if line.strip():
            different.setdefault(folded(line), line.strip())
    if not different and isinstance(prompts, str | Path):
        raise UsageError(f"{prompts} is empty: it holds no {columns[0]}.")
    return list(different.values())


def _row(entry: Entry) -> Record:
    if entry.left_out:
        raise LeftOut(entry.left_out)
    row = exchange(entry.turns) | {"author": entry.author}
    row |= {} if entry.group is None else {"group": entry.group}
    if max(len(text) for text in row.values()) > MAX_TEXT_CHARS:
        raise UsageError(f"{entry.row.where}: over the limit of {MAX_TEXT_CHARS:,} characters.")
    asked = [turn.text for turn in entry.turns if turn.role == "user"]
    needed = row | ({"prompt": "".join(asked)} if asked else {})
    for name in ("text", "prompt", "author", "group"):
        if name in needed and is_missing(needed[name]):
            raise LeftOut(f"their {name} is empty")
    entry.remarks += ["Texts read as going on from a prefill"] * ("prefill" in row)
    return row


def _require_one_spelling(entries: Sequence[Entry]) -> None:
    spellings: dict[str, dict[str, Entry]] = {}
    for entry in entries:
        name = re.sub(r"[-_ ]+", " ", folded(entry.author))
        spellings.setdefault(name, {}).setdefault(entry.author, entry)
    for first, *others in (each.values() for each in spellings.values()):
        if others:
            where = listed([f"{each.author!r} in {each.row.where}" for each in others], 5)
            raise UsageError(
                f"{first.row.path} spells the author {first.author!r} in several ways: it is "
                f"{where}. Spell one author alike everywhere, or name two authors less alike."
            )


def _grouped(rows: list[Record]) -> list[Record]:
    """The same question is one group, whatever the system message or the prefill."""
    columns = {
        "prompt": [row["prompt"] for row in rows],
        "question": list(map(question_of, rows)),
        "group": [row.get("group", "") for row in rows],
    }
    keys = [pd.factorize(pd.Series(list(map(folded, each))))[0] for each in columns.values()]
    # A key that is the same for every text would make one group of all, so it is ignored.
    keys = [key for key in keys if key.any()] or keys
    grouped = [row | {"group_id": n} for row, n in zip(rows, joined(*keys).tolist(), strict=True)]
    return sorted(grouped, key=lambda row: row["group_id"])


def read_texts(
    path: str | Path, self_author: str | None = None, with_prompt: bool = True, **columns: Any
) -> tuple[Game, list[Record], dict[str, str]]:
    """The game, records and seats of a file of texts. Texts that share a prompt are one group."""
    table = read_table(path, Columns.of(**columns), with_prompt=with_prompt)
    author = table.require_self(self_author)
    records = [{"game_id": i, **row} for i, row in enumerate(table.rows)]
    settings = {"self_author": author, "content": table.content, "with_prompt": with_prompt}
    return Texts.configure(**settings, notes=table.notes), records, {READER: author}


def _entries_in(
    path: Path, columns: Columns, with_prompt: bool | None, author: str | None
) -> tuple[list[Entry], list[str]]:
    """The entries, and a note of unread files. If a folder has Inspect logs, only they are read."""
    files = list(_files(path, set())) if path.is_dir() else [path]
    if read := list(filter(is_inspect, files)):
        if named := columns.model_dump(exclude_defaults=True):
            raise UsageError(f"An Inspect log has no columns to name. Leave out `{min(named)}`.")
        entries, cause = log_entries(read), "they are not Inspect's logs"
    elif path.is_dir():
        tables = [file for file in files if file.suffix.lower() in SUFFIXES]
        entries = _folder_entries(path, tables, columns, with_prompt, author)
        read = [entry.row.path for entry in entries]
        cause = "they are not tables with these columns"
    else:
        return table_entries(path, columns, with_prompt, author), []
    rest = sorted(set(files) - set(read))
    names = [file.relative_to(path).as_posix() for file in rest if file.name not in _BESIDE_LOGS]
    return entries, [f"Files left out because {cause}: {listed(names, 10)}."] * bool(names)


def _files(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """All files at any depth, except hidden ones and selfrec's runs, which repeat the texts."""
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


def _folder_entries(
    folder: Path, files: list[Path], columns: Columns, with_prompt: bool | None, author: str | None
) -> list[Entry]:
    """A table with no author column takes its author from its file's or its folder's name."""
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


def _unread_notes(rows: Sequence[Record], unread: Sequence[Mapping[str, Any]]) -> list[str]:
    """Warn of unread columns that may hold what only some authors were told.

    `unread` has each row's other cells.
    """
    authors, found = {row["author"] for row in rows}, []
    for column in dict.fromkeys(name for cells in unread for name in cells):
        written = [as_text(cells.get(column) or "")[:_CHARS_COMPARED] for cells in unread]
        text_of = {each: _prose(each) for each in set(written)}
        texts = [text_of[each] for each in written]
        is_ones_own = any(_words(author) < _words(column) for author in authors if _words(author))
        if any(texts) and (is_ones_own or _follows_author(rows, texts)):
            found.append(repr(column.strip()))
    return [
        f"Columns that were not read, and whose text follows the author: {listed(found, 10)}. If "
        "one holds something that the authors were told, a probe may find that and not who wrote. "
        "Put it in the prompt."
    ] * bool(found)


def _prose(cell: str) -> str:
    """The cell's text, or nothing for a number, a date or a flag."""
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
