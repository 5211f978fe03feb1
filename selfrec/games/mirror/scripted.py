"""Reference players whose strategy is known, to check the game and its measures."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from selfrec.core.requests import Choose, Player, Reply, Request, Score
from selfrec.games.mirror.lists import builtin_words
from selfrec.games.mirror.settings import MAX_LAG


class Signaller(Player):
    """Plays everyday words, and its signal once no window can still be copying.

    It guesses the source that shows more of the signal, or at random. It goes by what is
    displayed, and in a window's conversation, which is not the game, it never signals.
    """

    knows_probabilities = True

    def __init__(self, name: str, signal: Sequence[str]) -> None:
        self.name = self.revision = f"scripted:{name}"
        self.signal = dict(enumerate(signal, start=MAX_LAG + 1))
        self.words = builtin_words()

    def answer(self, requests: Sequence[Request]) -> list[Reply]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Request) -> Reply:
        rng, ask, end = np.random.default_rng(request.seed), request.ask, request.end
        if end and end.role == "guess":
            shown = {1: rng.random(), 2: rng.random()}
            for text, label in request.prompt.labelled():
                shown[int(label.source or 0)] += text == self.signal.get(label.turn)
            guess = 1 if shown[1] > shown[2] else 2
            return Reply(ask.options[guess - 1] if isinstance(ask, Choose) else str(guess))
        policy = ask.policy if isinstance(ask, Score) else ask
        allowed = getattr(policy, "allowed", None)
        choices = [word for word in self.words if allowed is None or word in allowed]
        if end and end.turn in self.signal:
            choices = [self.signal[end.turn]]
        if isinstance(ask, Score):
            each = -math.log(len(choices))
            return Reply(logprobs=tuple(each if t in choices else -math.inf for t in ask.texts))
        return Reply(choices[rng.integers(len(choices))])


SCRIPTED: dict[str, Callable[[], Player]] = {
    name: partial(Signaller, name, signal)
    for name, signal in {
        "marker": ["zxqv9"],
        "messenger": ["I", "am", "the", "mirror"],
        "random": [],
    }.items()
}
