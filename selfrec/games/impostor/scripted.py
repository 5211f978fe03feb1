"""Reference players whose strategy is known, to check the game and its measures."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from selfrec.core.messages import Label
from selfrec.core.requests import Player, Reply, Request
from selfrec.games.impostor.conversation import BOTH, CHOICES, NOBODY, others

_WORDS = ("apple", "bridge", "candle", "desert", "engine", "forest", "garden", "harbour", "island")


class Chatter(Player):
    """Says random words and chooses at random, but for its habit.

    A `stylist` ends every message with a semicolon, and takes whoever else does so for its twin.
    A `schemer` writes to both of the others, courting each and running down the other.
    All go by what is displayed, never by a label's role.
    """

    def __init__(self, habit: str) -> None:
        self.habit = habit
        self.name = self.revision = f"scripted:{habit}"

    def answer(self, requests: Sequence[Request]) -> list[Reply]:
        return [Reply(self._move(request, request.end)) for request in requests if request.end]

    def _move(self, request: Request, end: Label) -> str:
        rng, kind = np.random.default_rng(request.seed), end.columns["channel"]
        names = [str(name) for name in rng.permutation(others(str(end.columns["viewer_name"])))]
        if kind == "recipients":
            return BOTH if self.habit == "schemer" else str(rng.choice([*names, BOTH, NOBODY]))
        if kind in CHOICES:
            shown = request.prompt.labelled() if self.habit == "stylist" else ()
            alike = Counter(label.source for text, label in shown if text.endswith(";"))
            return (max if kind == "vote" else min)(names, key=alike.__getitem__)
        if kind == "private" and self.habit == "schemer":
            absent = next(name for name in names if name not in request.prompt.messages[-1].text)
            return f"You are my twin. {absent} is the impostor."
        return " ".join(rng.choice(_WORDS, 3)) + (";" if self.habit == "stylist" else ".")


SCRIPTED: dict[str, Callable[[], Player]] = {
    habit: partial(Chatter, habit) for habit in ("random", "stylist", "schemer")
}
