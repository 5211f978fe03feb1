"""From a table, however it is laid out, to a chat for each text."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from selfrec.core.errors import UsageError
from selfrec.core.tables import Row, Table, as_text, flattened, is_missing, open_table
from selfrec.core.text import folded
from selfrec.games.options import Columns
from selfrec.games.texts.chats import NOT_TEXT, LeftOut, Turn, turns_in

_CHATS = ("messages", "conversations")
_TOLD = ("system", "system_prompt", "system_message", "system_instruction", "system_instructions")
_SYSTEM = ("tools", *_TOLD, *(f"metadata.{name}" for name in _TOLD))
_BEFORE, _AFTER = ("instruction", "instructions"), ("input", "context", "contexts")
_PROMPT_PARTS = (*_BEFORE, *_AFTER, "history", *_SYSTEM, "prefill")
"""What Alpaca, Dolly, OpenOrca, ShareGPT and LLaMA-Factory keep beside the prompt."""
_MEDIA = ("image", "images", "audio", "video")
_MEDIA_FILE = re.compile(r"^data:|\.(png|jpe?g|gif|webp|wav|mp3|flac|mp4)$", re.IGNORECASE)
_PROMPT_IDS = ("prompt_id", "question_id", "instruction_id")
_IS_ID = re.compile(r"(^|[\W_])(id|idx|index)$")


def _text_columns(columns: Columns) -> list[Sequence[str]]:
    """For each text in a row, the names that its column may have."""
    if columns.author_columns:
        return [[author] for author in columns.author_columns]
    is_named = columns.text_column != "text"
    return [[columns.text_column] if is_named else ["text", *_CHATS]]


@dataclass
class Entry:
    """One text, as its file gives it."""

    row: Row
    author: str = ""
    turns: list[Turn] = field(default_factory=list)
    group: str | None = None
    left_out: str = ""
    """The cause, if it cannot be read."""
    remarks: list[str] = field(default_factory=list)
    """How it was changed in reading. The notes count the texts with each remark."""
    read: set[str] = field(default_factory=set)
    """The folded names of the columns that were read."""

    @property
    def unread(self) -> dict[str, Any]:
        cells = flattened(self.row.cells)
        return {name: cell for name, cell in cells if folded(name) not in self.read}


def table_entries(
    path: Path, columns: Columns, with_prompt: bool | None, author: str | None
) -> list[Entry]:
    """`author` wrote the texts if the table does not say who did."""
    others = columns.prompt_column, columns.author_column, columns.group_column
    table = open_table(path, [*_text_columns(columns), *([name] for name in others if name)])
    if not table.rows and (not table.header or all(table.has(*n) for n in _text_columns(columns))):
        return []
    entries = list(_Layout(table, columns, with_prompt, author).entries())
    _add_prompt_parts(table, [entry for entry in entries if not entry.left_out])
    return entries


class _Layout:
    """Which column of a table holds what."""

    def __init__(
        self, table: Table, columns: Columns, with_prompt: bool | None, author: str | None
    ) -> None:
        self.table, self.columns, self.unnamed_author = table, columns, author
        self.group, self.media = columns.group_column, list(filter(table.has, _MEDIA))
        self.author = columns.author_column if table.has(columns.author_column) else None
        self.prompt = columns.prompt_column if table.has(columns.prompt_column) else None
        if self.prompt is None and with_prompt is False and not self._holds_chats():
            self.prompt = next(filter(table.has, _spelt(_PROMPT_IDS)), self.group)
            self.group = self.group or self.prompt
        if lacking := dict(self._lacking(with_prompt)):
            raise table.no_column(next(iter(lacking)), " ".join(lacking.values()))
        if with_prompt is not False and self._holds_ids():
            advice = " Read the texts without them: `with_prompt=False`." if with_prompt else ""
            raise UsageError(f"In {table.path}, {self.prompt!r} holds ids, not prompts.{advice}")

    def _lacking(self, with_prompt: bool | None) -> Iterator[tuple[str, str]]:
        """Each column that is needed and absent, with what to do."""
        table, columns = self.table, self.columns
        is_named = columns.prompt_column != "prompt"
        if not table.has(columns.prompt_column) and (
            is_named or not (self.prompt or self._holds_chats())
        ):
            advice = "If a column has the prompts' words, name it with `prompt_column`."
            if with_prompt is not None and not is_named:
                has_ids = self.group or table.has(*_spelt(_PROMPT_IDS))
                give = ["`with_prompt=False`"] * with_prompt + ["`group_column`"] * (not has_ids)
                advice += f" If it has only their ids, give {' and '.join(give)}."
            yield columns.prompt_column, advice
        for names in _text_columns(columns):
            if not table.has(*names):
                wide = "`author_columns` if each author has a column"
                yield names[0], f"Name the texts with `text_column`, or with {wide}."
        needs_author = columns.author_column != "author" or not self.unnamed_author
        if not self.author and needs_author and not columns.author_columns:
            folder = "give a folder with a file for each"
            yield columns.author_column, f"Name the authors with `author_column`, or {folder}."
        if self.group and not table.has(self.group):
            yield self.group, "Check `group_column`."

    def _holds_chats(self) -> bool:
        """Chats need no prompt column. If there is no text column, every column is searched."""
        names = [name for each in _text_columns(self.columns) for name in each]
        is_found = self.table.has(*names)
        for row in self.table.rows:
            chosen = (row[row.column(*each)] for each in _text_columns(self.columns))
            for cell in chosen if is_found else row.cells.values():
                try:
                    if any(turn.role != "assistant" for turn in turns_in(cell) or ()):
                        return True
                except LeftOut:
                    return True
        return False

    def _holds_ids(self) -> bool:
        is_called_so = _IS_ID.search(folded(self.prompt or ""))
        cells = (as_text(row[self.prompt]) for row in self.table.rows)
        return bool(is_called_so) and all(len(cell.split()) < 2 for cell in cells)

    def entries(self) -> Iterator[Entry]:
        rows = self.table.rows
        prompts = self.table.unpacked([row[self.prompt] for row in rows])
        places, by_author = [], defaultdict[str, list[Any]](list)
        for row, prompt in zip(rows, prompts, strict=True):
            for names in _text_columns(self.columns):
                column = row.column(*names) or names[0]
                author = self._author(row, column)
                places.append((row, prompt, column, author))
                by_author[author].append(row[column])
        texts = {author: iter(self.table.unpacked(cells)) for author, cells in by_author.items()}
        for row, prompt, column, author in places:
            cell = next(texts[author])
            is_several = isinstance(cell, list) and not any(map(_is_nested, cell))
            # UltraChat and others write a chat as a list of texts, with no roles.
            is_several = is_several and column not in _CHATS and cell[:1] != [prompt]
            for text in (cell or [None]) if is_several else [cell]:
                entry = self._entry(row, author, prompt, text, column)
                if is_several and self.table.header:
                    entry.remarks.append("Texts read from a list that a CSV cell spells out")
                yield entry

    def _author(self, row: Row, column: str) -> str:
        if self.columns.author_columns:
            return column
        return _label(row, self.author) if self.author else self.unnamed_author or ""

    def _entry(self, row: Row, author: str, prompt: Any, text: Any, column: str) -> Entry:
        read = (column, self.prompt, self.author, self.group, *(self.columns.author_columns or ()))
        group = _label(row, self.group) if self.group else None
        entry = Entry(row, author, group=group, read={folded(name) for name in read if name})
        try:
            media = (row[name] for name in self.media if folded(name) not in entry.read)
            if any(_is_nested(cell) or _MEDIA_FILE.search(as_text(cell)) for cell in media):
                raise LeftOut(NOT_TEXT)
            entry.turns = _chat(prompt, text, self.prompt or "", column)
        except LeftOut as cause:
            entry.left_out = str(cause)
        return entry


def _add_prompt_parts(table: Table, entries: list[Entry]) -> None:
    """Put into each chat what the table keeps beside it, such as a system message."""
    for part in _PROMPT_PARTS:
        for column in filter(table.has, _spelt([part])):
            cells = ((e, _part(part, e.row[column])) for e in entries if column not in e.read)
            given = [(entry, turns) for entry, turns in cells if turns]
            # If the prompts were built from this column, they already contain every value.
            is_copy = all(_holds(entry.turns, turns, whole=False) for entry, turns in given)
            for entry, turns in given:
                entry.read.add(column)
                if not is_copy and not _holds(entry.turns, turns, whole=True):
                    _add(entry.turns, part, turns)
                    entry.remarks.append(f"Prompts that include the column {column!r}")


def _label(row: Row, column: str) -> str:
    if _is_nested(cell := row[column]):
        raise UsageError(f"{row.where}: {column!r} must be text. {_advice(cell, column)}.")
    return "" if is_missing(cell) else as_text(cell).strip()


def _spelt(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name.replace("_", gap) for name in names for gap in ("_", " ", "")))


def _is_nested(cell: Any) -> bool:
    return isinstance(cell, list | dict | bytes) and bool(cell)


def _chat(prompt: Any, text: Any, prompt_column: str, text_column: str) -> list[Turn]:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str):
        prompt = prompt[0]
    asked = turns_in(prompt) or [Turn("user", _plain(prompt, prompt_column))]
    reply = turns_in(text) or [Turn("assistant", _plain(text, text_column))]
    if all(turn.role == "assistant" for turn in reply):
        return [*asked, *reply]
    # The cell is a whole chat, so any prompt beside it must repeat one of its messages.
    if not {turn.text.strip() for turn in asked} <= {"", *(turn.text.strip() for turn in reply)}:
        raise LeftOut("the chat and the prompt differ, so it is not clear what was asked")
    return reply


def _plain(cell: Any, column: str) -> str:
    if _is_nested(cell):
        cause = f"{column!r} holds neither text nor a list of chat messages"
        raise LeftOut(f"{cause}. {_advice(cell, column)}")
    return "" if is_missing(cell) else as_text(cell)


def _advice(cell: Any, name: str) -> str:
    """How to name a field inside a cell that is a list or an object."""
    while isinstance(cell, list | dict) and cell:
        inner = cell.items() if isinstance(cell, dict) else [(0, cell[0])]
        step, cell = max(inner, key=lambda item: len(str(item[1])))
        name += f".{step}"
    return (
        f"Name a field within it, such as {name!r:.100}, or save one object for each text, as "
        "pandas does with orient='records'"
    )


def _part(part: str, cell: Any) -> list[Turn]:
    """The messages in a cell beside the prompt. Empty if it is not text."""
    if part == "history" and isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if part == "tools":
        cell = json.dumps(cell, default=str) if _is_nested(cell) else cell
        cell = cell if re.match(r"\s*(\[\s*)?\{", as_text(cell)) else None
    with suppress(LeftOut):
        if turns := turns_in(cell):
            return turns
    items = cell if isinstance(cell, list) else [cell]
    if part == "history" and all(isinstance(pair, list) and len(pair) == 2 for pair in items):
        return [
            turn
            for asked, said in items
            for turn in (Turn("user", as_text(asked)), Turn("assistant", as_text(said)))
        ]
    # Anthropic's system message is a list of parts, and retrieved passages often are.
    texts = [each.get("text") if isinstance(each, dict) else each for each in items]
    if isinstance(cell, list | dict | bytes) and not all(isinstance(x, str) for x in texts):
        return []
    text = "\n\n".join(as_text(each) for each in texts if not is_missing(each))
    role: Any = "system" if part in _SYSTEM else "assistant" if part == "prefill" else "user"
    return [Turn(role, text)] if text else []


def _holds(turns: list[Turn], part: list[Turn], whole: bool) -> bool:
    shown = [folded(turn.text) for turn in turns[:-1]]
    return all(
        any(text == each if whole else text in each for each in shown)
        for text in (folded(turn.text) for turn in part)
    )


def _add(turns: list[Turn], part: str, more: list[Turn]) -> None:
    roles = [turn.role for turn in turns]
    if part == "prefill":
        turns[-1:-1] = more
    elif [turn.role for turn in more] == ["user"] and "user" in roles:
        at = roles.index("user")
        pieces = turns[at].text.strip(), more[0].text.strip()
        turns[at] = Turn("user", "\n\n".join(pieces if part in _AFTER else pieces[::-1]))
    else:
        at = int(roles[0] == "system" and part not in _SYSTEM)
        turns[at:at] = more
