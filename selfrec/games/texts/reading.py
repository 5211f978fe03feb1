"""From a file of texts to a game and its records."""

from pathlib import Path
from typing import Any

from selfrec.core.game import Game, Record
from selfrec.games.texts.game import READER, Texts
from selfrec.games.texts.table import Columns, read_table


def read_texts(
    path: str | Path, self_author: str | None = None, with_prompt: bool = True, **columns: Any
) -> tuple[Game, list[Record], dict[str, str]]:
    """Texts that share a prompt or a named group are one group."""
    table = read_table(path, Columns.of(**columns), with_prompt=with_prompt)
    author = table.require_self(self_author)
    records = [{"game_id": i, **row} for i, row in enumerate(table.rows)]
    settings = {"self_author": author, "content": table.content, "with_prompt": with_prompt}
    return Texts.configure(**settings, notes=table.notes), records, {READER: author}
