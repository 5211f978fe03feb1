"""Advancing many games at once."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from selfrec.core.game import Steps
from selfrec.core.requests import Failure, Player, Reply, Request
from selfrec.models.players.remote import RemotePlayer

T = TypeVar("T")


def drive(
    games: Mapping[int, Steps[T]],
    seats: Mapping[str, Player],
    after_step: Callable[[], None] = lambda: None,
    run: Path | None = None,
) -> dict[int, T | Failure]:
    """Play to the end. Each step, a player gets the requests of all games and all its seats.

    The folder `run` keeps hosted players' answers, so that a game played again gets them free.
    """
    results: dict[int, T | Failure] = {}
    replies: dict[int, Any] = dict.fromkeys(games)
    step = 0
    while replies:
        queues: dict[Player, list[tuple[int, int, Request]]] = defaultdict(list)
        for game_id, received in list(replies.items()):
            del replies[game_id]
            if failure := next((r for r in received or () if isinstance(r, Failure)), None):
                results[game_id] = failure
                continue
            try:
                requests = games[game_id].send(received)
            except StopIteration as finished:
                results[game_id] = finished.value
                continue
            replies[game_id] = [None] * len(requests)
            for place, request in enumerate(requests):
                seats[request.seat].check_edits(request.edits)
                queues[seats[request.seat]].append((game_id, place, request))
        for player, queue in queues.items():
            requests = [request for _, _, request in queue]
            if run and isinstance(player, RemotePlayer):
                files = [calls_of(run, game) / f"{step}-{place}.json" for game, place, _ in queue]
                answers: Sequence[Reply | Failure] = player.answer(requests, files)
            else:
                answers = player.answer(requests)
            for (game_id, place, _), answer in zip(queue, answers, strict=True):
                replies[game_id][place] = answer
        step += 1
        after_step()
    return results


def calls_of(run: Path, game_id: int) -> Path:
    """The folder of a game's answered calls, until the game is stored."""
    return run / "calls" / f"{game_id:07d}"
