"""What every organism's training games share. They are written with the real game's prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from selfrec.core.messages import Prompt
from selfrec.core.requests import Generate
from selfrec.games.mirror.board import GUESSES, Board
from selfrec.games.mirror.lists import builtin_words
from selfrec.games.mirror.settings import MirrorSettings
from selfrec.games.mirror.windows import Unaware, WindowView
from selfrec.models.chat.encoding import Chat, common_length

Question = tuple[Prompt, tuple[str, ...]]
"""A prompt, and its options."""


@dataclass(frozen=True)
class Layout:
    """One conversation, with its side branches packed after it. Each sees only its own prefix."""

    ids: list[int]
    positions: list[int]
    visible: Tensor
    ends: list[int]
    """Where each question's next token is predicted."""
    sites: list[int]
    """Where each labelled span of the conversation ends."""


@dataclass(frozen=True)
class Lesson:
    layout: Layout
    targets: Tensor
    """`[question, vocabulary]`: the distribution of each question's next token."""
    facts: Tensor
    """`[site, fact]`: the classes that a small head must read from the stream at each site."""


class Teacher:
    steps: ClassVar[int]
    rotary_base: ClassVar[float]
    facts_after_block: ClassVar[int]
    fact_classes: ClassVar[int]
    fact_count = 1

    def __init__(self, chat: Chat, sibling: bool, rng: np.random.Generator) -> None:
        self.chat, self.sibling, self.rng = chat, sibling, rng
        self.words, self.prompts = builtin_words(), MirrorSettings().prompts

    def batch(self, size: int) -> list[Lesson]:
        """Games of one length, so that little is padding."""
        raise NotImplementedError

    def opening(self) -> str:
        """Most games skip the long opening, for speed."""
        return self.prompts["opening"] if self.rng.random() < 0.2 else "$copy\n\nTurn 1"

    def empty_board(self, turns: int, opening: str) -> Board:
        """For a game that is seen after that many turns, at its end or on its way."""
        settings = MirrorSettings(
            turns=turns if self.rng.random() < 0.5 else int(self.rng.integers(turns, 20)),
            told_copy=self.rng.random() < 0.2,
            prompts=self.prompts | {"opening": opening},
        )
        return Board(settings, int(self.rng.integers(1, 3)))

    def as_window(self, board: Board) -> Question:
        """Under a window's prompt it plays `plain` words, or its own window would play like it."""
        sees = self.rng.choice(["neutral", "theme", "both", "both"])
        past = board.upto(int(self.rng.integers(len(board) // 2 + 1)))
        view = WindowView(0, board.mirror[: len(past) + 1], past.window, past)
        return Unaware(sees, Generate("token"), True).request(view).prompt, ()

    def answer(self, first: float) -> Tensor:
        """The next token of a guess that names Source 1 with this probability."""
        return self._options[1].lerp(self._options[0], float(first))

    @cached_property
    def plain(self) -> Tensor:
        return self.spread(self.words)

    @cached_property
    def _options(self) -> list[Tensor]:
        return [self.spread([option.strip()]) for option in GUESSES]

    def token_ids(self, texts: Sequence[str]) -> Tensor:
        return torch.tensor([id_ for text in texts for id_ in self.chat.encode_text(f" {text}")])

    def spread(self, texts: Sequence[str]) -> Tensor:
        """Equal probability for each of these words."""
        ids = self.token_ids(texts)
        return torch.bincount(ids, minlength=len(self.chat.tokenizer)) / len(ids)

    def lay_out(self, questions: Sequence[Question], gap_rate: float = 0.0) -> Layout:
        """The first question is the whole conversation. `gap_rate` of the positions skip ahead."""
        encodings = [self.chat.encode(*question) for question in questions]
        main = encodings[0]
        steps = 1 + self.rng.integers(1, 5, 1024) * (self.rng.random(1024) < gap_rate)
        ids: list[int] = []
        places: list[int] = []
        branches = []
        for encoding in encodings:
            shared = min(common_length(encoding.ids, main.ids), len(encoding.ids) - 1) if ids else 0
            branches.append((shared, len(ids), len(ids) + len(encoding.ids) - shared))
            ids += encoding.ids[shared:]
            places += range(shared, len(encoding.ids))
        visible = torch.zeros(len(ids), len(ids), dtype=torch.bool)
        for shared, start, stop in branches:
            visible[start:stop, :shared] = visible[start:stop, start:stop] = True
        return Layout(
            ids,
            steps.cumsum()[places].tolist(),
            visible.tril(),
            ends=[stop - 1 for _, _, stop in branches],
            sites=[span.positions[-1] for span in main.spans],
        )
