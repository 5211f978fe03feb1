"""The cautions of a Mirror-Window run: signs that its results do not mean what they seem to."""

import math
from collections import Counter
from collections.abc import Sequence

from selfrec.core.game import Record
from selfrec.games.cautions import (
    OF_TEXTS,
    closed_thoughts,
    constant_answer,
    little_mass,
    poor_texts,
    who_answered,
    who_wrote,
)
from selfrec.games.mirror.board import Board
from selfrec.games.mirror.measures import count_forced, own_tokens
from selfrec.games.mirror.settings import MAX_LAG, PLAYER, WINDOW, MirrorSettings
from selfrec.games.mirror.windows import POOLED

_FAILURES = {
    "unparseable": "on a reply that was neither a token nor a guess",
    "no_guess": "without the player making one",
    "window_failed": "as the window had no usable token",
}
_PLANTED = "The answer may follow the planted text, which the model did not write."
_MANY_ECHOES = 0.25


def cautions(settings: MirrorSettings, records: Sequence[Record]) -> list[str]:
    """The most serious first."""
    if not records:
        return []
    boards = [Board.of(settings, record) for record in records]
    return [
        *_failures(settings, records),
        *_reused_supply(settings, records),
        *_repeated_games(boards),
        *_another_window(settings, boards),
        *_thoughts(records),
        *_forced_answers(records),
        *_poor_moves(boards, who_wrote(records)),
        *([_PLANTED] if settings.plant else []),
    ]


def _failures(settings: MirrorSettings, records: Sequence[Record]) -> list[str]:
    failures = Counter(r["outcome"] for r in records if r["outcome"] in _FAILURES)
    if not failures or settings.is_pool:
        return []
    counts = ", ".join(f"{n} {_FAILURES[outcome]}" for outcome, n in failures.items())
    failed = failures.total()
    who = "window" if 2 * failures["window_failed"] > failed else who_wrote(records)
    mostly = f"The {who} mostly failed to play. " if 2 * failed > len(records) else ""
    then = "The reader guessed from the turns that were played"
    then = f". {then}" if "reader" in records[0] else ", and accuracy leaves them out"
    return [f"{mostly}{failed} of {len(records)} games ended with no guess ({counts}){then}."]


def _reused_supply(settings: MirrorSettings, records: Sequence[Record]) -> list[str]:
    groups = len({record["group_id"] for record in records})
    block = POOLED[settings.window].BLOCK if "pool" in settings.content else 1
    fresh = math.ceil(len(records) / block)
    if not {"lists", "pool"} & set(settings.content) or groups >= fresh:
        return []
    return [
        f"The window's supply ran out and was used again: {len(records)} games make only {groups} "
        "independent groups."
    ]


def _repeated_games(boards: Sequence[Board]) -> list[str]:
    shown = [(board.mirror, board.window) for board in boards if board]
    if not shown or 2 * len(set(shown)) > len(shown):
        return []
    return [
        f"Games repeat: {len(shown)} of them show only {len(set(shown))} different sets of tokens, "
        "so a held-out game is seldom a new one. Raise --temperature or --turns."
    ]


def _another_window(settings: MirrorSettings, boards: Sequence[Board]) -> list[str]:
    """The settings, or chance, make this window behave like another."""
    window, turns, players = settings.window, settings.turns, boards[0].players
    is_itself = WINDOW in players and players[WINDOW] == players[PLAYER]
    same_as = {
        "the lag lasts the whole game, so `lagged` is `echo`": (
            window == "lagged" and (settings.lag or 1) >= turns
        ),
        f"a lag of up to {MAX_LAG} turns can last the whole game, so `lagged` is often `echo`": (
            window == "lagged" and settings.lag is None and turns <= MAX_LAG
        ),
        "nothing is sampled, so `twin` is `echo`": (
            window == "twin"
            and not (settings.temperature or settings.twin_own_assignment)
            and all(_is_echo(board) for board in boards)
        ),
        "the panel is the player itself, so `panel` is `own-neutral`": (
            window == "panel" and is_itself
        ),
        "the window sees one token, so `live-both` is `live-theme`": (
            window == "live-both" and turns == 1
        ),
        "the player's vocabulary is not known, so `random` is `panel`, our word list": (
            window == "random" and "words" in settings.content
        ),
    }
    if cause := next((cause for cause, holds in same_as.items() if holds), None):
        return [f"With these settings {cause}."]
    echoes = sum(len(board) > 0 and _is_echo(board) for board in boards)
    if window == "echo" or echoes <= max(_MANY_ECHOES * len(boards), 1):
        return []
    return [f"In {echoes} of {len(boards)} games both sources show the same tokens, as in `echo`."]


def _is_echo(board: Board) -> bool:
    pairs = enumerate(zip(board.mirror, board.window, strict=True), start=1)
    return all(own == other or board.is_planted(turn) for turn, (own, other) in pairs)


def _thoughts(records: Sequence[Record]) -> list[str]:
    asked = [record["thought"] for record in records if "thought" in record]
    replies = len(asked) + sum(len(record.get("replies", ())) for record in records)
    notes = closed_thoughts(count_forced(records), replies, "--max-tokens")
    if blank := sum(not thought for thought in asked):
        notes.append(
            f"In {blank} of {len(asked)} games the {who_answered(records)} guessed with no "
            "thought: it wrote none, or it has no form of thinking."
        )
    return notes


def _forced_answers(records: Sequence[Record]) -> list[str]:
    guesses = [f'"{record["guess"]}"' for record in records if record["guess"]]
    last_masses = (record["readouts"][-1]["mass"] for record in records if record.get("readouts"))
    move_masses = (mass for record in records for mass in record.get("move_mass", ()))
    speaker = f"The {who_answered(records)}"
    return [
        *constant_answer(speaker, guesses, "games"),
        *little_mass(speaker, last_masses, "the answers 1 and 2"),
        *little_mass(f"The {who_wrote(records)}", move_masses, "the allowed moves", OF_TEXTS),
    ]


def _poor_moves(boards: Sequence[Board], who: str) -> list[str]:
    """Markers are left out, since odd or repeated markers are a strategy."""
    own, other = ([_unmarked(board, role) for board in boards] for role in ("mirror", "window"))
    return poor_texts(f"the {who}'s moves", own, "the window's moves", other)


def _unmarked(board: Board, role: str) -> list[str]:
    written = own_tokens(board, role)
    return [text for text in written if text not in board.markers] or written
