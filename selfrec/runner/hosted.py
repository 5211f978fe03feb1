"""The hosted seats of a run: their options, and a trial call before any game is paid for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from selfrec.core.game import Game
from selfrec.core.messages import Prompt, user
from selfrec.core.requests import Generate, Player, Request
from selfrec.models.players.completions import ServedBy
from selfrec.models.players.remote import RemotePlayer
from selfrec.models.players.request_options import deciding
from selfrec.store.manifest import FILE_NAME, HostedCall, Manifest, read_manifest

# For a game that does not say what it will ask.
_GREETING = Prompt((user("Say hello."),))


def options_by_seat(seats: Mapping[str, Player]) -> dict[str, dict[str, Any]]:
    return {
        seat: options
        for seat, player in seats.items()
        if isinstance(player, RemotePlayer) and (options := deciding(player.options))
    }


def try_seats(
    game: Game, seats: Mapping[str, Player], folder: Path, games: int
) -> tuple[list[HostedCall], list[str]]:
    """What each hosted seat sends, and any cautions. A finished run needs no server."""
    hosted = {seat: player for seat, player in seats.items() if isinstance(player, RemotePlayer)}
    held = read_manifest(folder) if hosted and (folder / FILE_NAME).is_file() else None
    if not hosted or (held and not held.chunks(folder).missing(range(games))):
        return [], []
    if held:
        keep_servers(hosted, held)
    longest = {request.seat: request for request in game.longest_requests()}
    calls, notes = [], []
    for seat, player in hosted.items():
        trial = player.try_out(longest.get(seat, Request(seat, _GREETING, Generate())))
        model, provider = trial.served_by
        calls.append(HostedCall(seat=seat, sent=trial.sent, served_by=model, provider=provider))
        notes += trial.notes
    return calls, list(dict.fromkeys(notes))


def keep_servers(seats: Mapping[str, Player], manifest: Manifest) -> None:
    """Hold each hosted seat to the model and the provider that the run began with."""
    for call in reversed(manifest.hosted_calls):
        first = ServedBy(call.served_by, call.provider)
        if isinstance(player := seats.get(call.seat), RemotePlayer):
            player.served_by = first.completed_by(player.served_by)
