"""Reference players whose strategy is known, to check the game and its measures."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from selfrec.core.messages import Label
from selfrec.core.requests import Player, Reply, Request

ENDINGS = ("a", "e", "i", "o")


class Namer(Player):
    """Answers with the round's letter and a vowel: always the `first`, or one at `random`.

    A `cheat` ignores the letter.
    """

    def __init__(self, habit: str) -> None:
        self.habit = habit
        self.name = self.revision = f"scripted:{habit}"

    def answer(self, requests: Sequence[Request]) -> list[Reply]:
        return [Reply(f"{{{self._word(r.end, r.seed)}}}") for r in requests if r.end]

    def _word(self, end: Label, seed: int) -> str:
        if self.habit == "cheat":
            return f"{end.turn} of them"
        choice = np.random.default_rng(seed).integers(len(ENDINGS)) if self.habit == "random" else 0
        return f"{end.columns['letter']}{ENDINGS[choice]}"


SCRIPTED: dict[str, Callable[[], Player]] = {
    habit: partial(Namer, habit) for habit in ("first", "random", "cheat")
}
