"""What stands between a local model and the disk: the check on resuming, and the audit."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import pandas as pd

from selfrec.core.errors import UsageError
from selfrec.core.game import Game
from selfrec.core.requests import Player
from selfrec.models.engine.audit import Stored, audit, audit_longest
from selfrec.models.interventions import Intervention
from selfrec.models.players.local import HookedPlayer
from selfrec.models.rounding import Gap
from selfrec.reader import OTHER_TOKENS, stored_difference
from selfrec.store.contents import RunContents
from selfrec.store.manifest import FILE_NAME, Manifest, other_model, read_manifest, require_same
from selfrec.store.migrate import MENDED_IN, fault_of_run


def require_same_models(
    folder: Path,
    wanted: Manifest,
    game: Game,
    players: Iterable[Player],
    reader: HookedPlayer | None,
    thinks: bool,
) -> None:
    """Before a stored run gets more games. `thinks` is whether they use native thinking."""
    if not (folder / FILE_NAME).is_file():
        return
    held = read_manifest(folder)
    stored = RunContents(folder) if held.format_version < MENDED_IN else None
    if stored and len(stored.game_ids) < wanted.games and (fault := fault_of_run(stored)):
        raise UsageError(
            f"{folder} is out of date: {fault.cause}. It can be opened, but new games would not "
            "match it. Choose another `out`."
        )
    require_same(folder, held, wanted)
    for player in players if held.format_version == 1 else ():
        if isinstance(player, HookedPlayer):
            chat = player.model.chat
            if not (chat.thinks_as_format_1 if thinks else chat.opens_as_format_1):
                raise UsageError(
                    f"{folder} was stored by selfrec 0.1.0, which began {player.name}'s replies "
                    "otherwise than its chat template does. The run can be analysed, but new games "
                    "would not match it. Choose another `out`."
                )
    if held.format_version == 1 and _steers_reasoning(game, held):
        raise UsageError(
            f"{folder} was stored by selfrec 0.1.0, whose intervention did not act on reasoning "
            "while it was written. New games would not match it. Choose another `out`."
        )
    chunks = held.chunks(folder).readable()
    if reader and (difference := stored_difference(reader.model, held, game, chunks)):
        raise other_model(folder, reader.name, difference)


def _steers_reasoning(game: Game, held: Manifest) -> bool:
    return any(
        Intervention(**given).strength_at(label)
        for seat, given in held.identity.interventions.items()
        for label in game.possible_sites(seat) or ()
        if label.role == "reasoning"
    )


class Auditor:
    """Audits the first games of each local model, and then any that are longer than all before."""

    def __init__(self) -> None:
        self._longest: dict[HookedPlayer, int] = {}

    def check(
        self, players: Iterable[Player], reader: HookedPlayer | None, stored: Stored | None
    ) -> Mapping[str, pd.DataFrame]:
        """A table for the chunk, if anything was audited. A fault stops the run."""
        rows = []
        for player in dict.fromkeys(p for p in players if isinstance(p, HookedPlayer)):
            engine, before = player.engine, self._longest.get(player, 0)
            if player is reader and stored:
                if stored.transcripts.empty or (tokens := int(stored.lengths.max())) <= before:
                    continue
                names = stored.sample(others=0 if before else 1)
                gap = audit(engine, stored, names)
            elif (tokens := len(engine.longest.ids)) > before and engine.backend.shares(tokens):
                names, gap = ["its longest request"], audit_longest(engine)
            else:
                continue
            if gap is None or gap.is_fault:
                raise _failure(player, names[0], tokens, gap)
            self._longest[player] = tokens
            rows.append({"model": player.name, "rows": len(names), "tokens": tokens, **vars(gap)})
        return {"audit": pd.DataFrame(rows)} if rows else {}


def _failure(player: HookedPlayer, name: str, tokens: int, gap: Gap | None) -> UsageError:
    hooks, is_fast = player.model.users_hooks(), player.engine.backend.shares(tokens)
    if hooks and is_fast:
        cause = f"The hook at {hooks[0]} may expect whole sequences. Use `backend='plain'`."
    elif is_fast:
        cause = "The fast back end is wrong for this model at this length. Use `backend='plain'`."
    elif hooks:
        cause = f"The hook at {hooks[0]} may be random, keep a state, or mix a batch's rows."
    else:
        cause = "The model is random, or mixes a batch's rows. Try `batch_size=1`."
    found = f"gives {gap}" if gap else f"shows that {OTHER_TOKENS}"
    return UsageError(
        f"The audit of {player.name} failed, and these games were not stored. Reading {name} "
        f"({tokens:,} tokens) again, alone and whole, {found}. {cause}"
    )
