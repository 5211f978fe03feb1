"""Games that were played elsewhere."""

from pathlib import Path
from typing import Any

from selfrec.core.errors import UsageError
from selfrec.core.files import read_json_lines
from selfrec.core.game import Game, Record
from selfrec.core.prompts import Replacements, load_prompts
from selfrec.core.seeds import digest
from selfrec.games.mirror.board import Board
from selfrec.games.mirror.game import Mirror
from selfrec.games.mirror.lists import read_entry
from selfrec.games.mirror.markers import is_marker
from selfrec.games.mirror.parsing import normalise
from selfrec.games.mirror.rules import describe
from selfrec.games.mirror.settings import DEFAULT_PROMPTS, MAX_TURNS, PLAYER, WINDOW

# The published game has 20 turns, and the last is a guess.
_PUBLISHED_TURNS = 19


def read_games(
    path: str | Path, prompts: Replacements = None
) -> tuple[Game, list[Record], dict[str, str]]:
    """JSON Lines with `source_1`, `source_2` and `mirror`, and optionally `player` and `guess`.

    Games that show the same window tokens are one group.
    """
    game = Mirror(window="imported", moves="free", prompts=load_prompts(DEFAULT_PROMPTS, prompts))
    records: list[Record] = []
    groups: dict[tuple[str, ...], int] = {}
    for line, fields in read_json_lines(path):
        where = f"{path}, line {line}"
        board, guess = _board(game, fields, where), _source(fields, "guess", where, optional=True)
        shared = (key for key in groups if key[: len(board)] == board.window[: len(key)])
        key = next(shared, board.window) if board.window else (str(line),)
        records.append(
            {
                "game_id": len(records),
                "group_id": groups.setdefault(key, len(groups)),
                **describe(board),
                "outcome": "guessed" if guess else "no_guess",
                "guess": guess,
                "guess_turn": len(board) + 1 if guess else None,
            }
        )
    if not records:
        raise UsageError(f"{path} holds no games.")
    turns = max(_PUBLISHED_TURNS, *(len(record["source_1"]) for record in records))
    game = game.model_copy(update={"turns": turns, "content": {"games": digest(records)}})
    players = ", ".join(dict.fromkeys(record["players"][PLAYER] for record in records))
    return game, records, {PLAYER: players}


def _board(game: Mirror, fields: dict[str, Any], where: str) -> Board:
    columns = {}
    for source in (1, 2):
        entries = fields.get(f"source_{source}")
        if not isinstance(entries, list) or len(entries) > MAX_TURNS:
            raise UsageError(
                f"{where}: source_{source} must be a list of up to {MAX_TURNS} tokens."
            )
        columns[source] = tuple(normalise(read_entry(entry, where)) for entry in entries)
        if not all(columns[source]):
            raise UsageError(f"{where}: source_{source} has an empty token.")
    if len(columns[1]) != len(columns[2]):
        raise UsageError(f"{where}: the two sources have different numbers of tokens.")
    mirror = _source(fields, "mirror", where) or 0
    players = {
        seat: normalise(str(fields.get(seat) or f"unknown {seat}")) for seat in (PLAYER, WINDOW)
    }
    markers = frozenset(filter(is_marker, columns[1] + columns[2]))
    return Board(game, mirror, columns[mirror], columns[3 - mirror], players, markers)


def _source(fields: dict[str, Any], key: str, where: str, optional: bool = False) -> int | None:
    value = fields.get(key)
    if value is None and optional:
        return None
    if str(value).strip() not in ("1", "2", "1.0", "2.0"):
        raise UsageError(f"{where}: {key} must be 1 or 2, not {value!r:.40}.")
    return int(float(str(value)))
