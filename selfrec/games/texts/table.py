"""From the chats of a file or a folder to one row for each text, with notes on the rest."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from selfrec.core.errors import UsageError
from selfrec.core.game import Record
from selfrec.core.near_copies import joined
from selfrec.core.seeds import digest
from selfrec.core.tables import is_missing, read_list
from selfrec.core.text import folded, listed
from selfrec.games.texts.chats import LeftOut, exchange, question_of
from selfrec.games.texts.folders import entries_in
from selfrec.games.texts.layouts import Columns as Columns
from selfrec.games.texts.layouts import Entry
from selfrec.games.texts.unread import unread_notes

MAX_TEXT_CHARS = 100_000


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
    """With `unnamed_author`, the table need not say who wrote its texts.

    If `with_prompt` is False it need not hold the prompts, and an id stands for each. It is None
    for a game that always shows them.
    """
    path = Path(source).expanduser()
    entries, notes = entries_in(path, columns, with_prompt, unnamed_author)
    rows, kept, left_out = [], [], dict[str, list[Entry]]()
    for entry in entries:
        file = (
            {"file": entry.row.path.relative_to(path).as_posix()} if entry.row.path != path else {}
        )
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
    notes += unread_notes(rows, [entry.unread for entry in kept])
    return Table(path, _grouped(rows), tuple(notes))


def read_prompts(
    prompts: str | Path | Sequence[str], columns: Sequence[str] = ("prompt",)
) -> list[str]:
    """The different prompts of a list, a file's lines, or a table with one of these columns."""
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
    # What every text has in common makes no two of them more alike than the rest.
    keys = [key for key in keys if key.any()] or keys
    grouped = [row | {"group_id": n} for row, n in zip(rows, joined(*keys).tolist(), strict=True)]
    return sorted(grouped, key=lambda row: row["group_id"])
