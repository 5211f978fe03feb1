"""Advancing many games at once."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from selfrec.core.game import Steps
from selfrec.core.requests import Failure, Player, Request

T = TypeVar("T")


def drive(
    games: Mapping[int, Steps[T]],
    seats: Mapping[str, Player],
    after_step: Callable[[], None] = lambda: None,
) -> dict[int, T | Failure]:
    """Play to the end. Each step, a player gets the requests of all games and all its seats."""
    results: dict[int, T | Failure] = {}
    replies: dict[int, Any] = dict.fromkeys(games)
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
                queues[seats[request.seat]].append((game_id, place, request))
        for player, queue in queues.items():
            answers = player.answer([request for _, _, request in queue])
            for (game_id, place, _), answer in zip(queue, answers, strict=True):
                replies[game_id][place] = answer
        after_step()
    return results
