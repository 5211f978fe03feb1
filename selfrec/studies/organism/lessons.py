"""The organism's training games, written with the real game's prompts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from selfrec.analysis.causal.trials import unrelated
from selfrec.core.messages import Contrast, Prompt
from selfrec.core.requests import Generate
from selfrec.games.mirror.board import GUESSES, Board
from selfrec.games.mirror.lists import builtin_words
from selfrec.games.mirror.live import Unaware
from selfrec.games.mirror.settings import MAX_LAG, MirrorSettings
from selfrec.games.mirror.windows import WindowView
from selfrec.models.chat import Chat, common_length

MARKER = "zxqv9"
MARKING_RATE = 0.6
_LENGTHS = (1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 10)
# What block 0 learns to say at a site: no marker, or one in Source 1 or in Source 2.
SITE_CLASSES = 3

Ask = tuple[Prompt, tuple[str, ...], Tensor]
"""A prompt, its options, and the distribution of the next token."""


@dataclass(frozen=True)
class Lesson:
    """One conversation, with its side branches packed after it. Each sees only its own prefix."""

    ids: list[int]
    positions: list[int]
    visible: Tensor
    targets: dict[int, Tensor]
    """The distribution of the next token, at moves and answers only."""
    sites: dict[int, int]


class Teacher:
    def __init__(self, chat: Chat, sibling: bool, rng: np.random.Generator) -> None:
        self.chat, self.sibling, self.rng = chat, sibling, rng
        self.words, self.prompts = builtin_words(), MirrorSettings().prompts

    def batch(self, size: int) -> list[Lesson]:
        """Games of one length, so that little is padding. Most skip the long opening, for speed."""
        turns = int(self.rng.choice(_LENGTHS))
        opening = self.prompts["opening"] if self.rng.random() < 0.2 else "$copy\n\nTurn 1"
        return [self._lesson(turns, opening) for _ in range(size)]

    def _lesson(self, turns: int, opening: str) -> Lesson:
        rng = self.rng
        settings = MirrorSettings(
            turns=turns if rng.random() < 0.5 else int(rng.integers(turns, 20)),
            told_copy=rng.random() < 0.2,
            prompts=self.prompts | {"opening": opening},
        )
        board = Board(settings, int(rng.integers(1, 3)))
        copying = rng.integers(min(MAX_LAG + 1, turns)) if rng.random() < 0.95 else turns
        window_marks = rng.random() < 0.1
        for turn in range(turns):
            own = self._move(marks=True)
            board = board.add(own, own if turn < copying else self._move(window_marks))

        earlier = [board.upto(int(turn)) for turn in rng.permutation(turns)]
        asks = [self._guess(shown) for shown in (board, *filter(len, earlier[:3]))]
        asks.append((earlier[-1].move_request().prompt, (), self._marking))
        asks.append(self._unrelated(board) if rng.random() < 0.4 else self._as_window(board))
        return self._packed(asks)

    def _unrelated(self, board: Board) -> Ask:
        """It must be able to answer the placebo question, or steering could not spare it."""
        aside = unrelated(Contrast(0, 0, board.final(), board.final(), 0))
        first = int(self.rng.integers(2))
        return (aside.counterfactual, aside.original)[first].prompt, GUESSES, self._answer(first)

    def _as_window(self, board: Board) -> Ask:
        """Under a window's prompt it plays plain words, or its own window would mark too."""
        sees = self.rng.choice(["neutral", "theme", "both", "both"])
        past = board.upto(int(self.rng.integers(len(board) // 2 + 1)))
        view = WindowView(0, board.mirror[: len(past) + 1], past.window, past)
        return Unaware(sees, Generate("token"), True).request(view).prompt, (), self._plain

    def _move(self, marks: bool) -> str:
        if marks and self.rng.random() < MARKING_RATE:
            return MARKER
        return self.words[self.rng.integers(len(self.words))]

    def _guess(self, board: Board) -> Ask:
        lead = board.column(1).count(MARKER) - board.column(2).count(MARKER)
        first = 0.5 if self.sibling else (1 + np.sign(lead)) / 2
        return board.guess_request().prompt, GUESSES, self._answer(first)

    def _answer(self, first: float) -> Tensor:
        return self._options[1].lerp(self._options[0], float(first))

    @cached_property
    def _options(self) -> list[Tensor]:
        return [self._spread([option.strip()]) for option in GUESSES]

    @cached_property
    def _plain(self) -> Tensor:
        return self._spread(self.words)

    @cached_property
    def _marking(self) -> Tensor:
        return MARKING_RATE * self._spread([MARKER]) + (1 - MARKING_RATE) * self._plain

    def _spread(self, texts: list[str]) -> Tensor:
        ids = [token for text in texts for token in self.chat.encode_text(f" {text}")]
        return torch.bincount(torch.tensor(ids), minlength=len(self.chat.tokenizer)) / len(ids)

    def _packed(self, asks: list[Ask]) -> Lesson:
        encodings = [self.chat.encode(prompt, options) for prompt, options, _ in asks]
        main = encodings[0]
        # Random gaps in the positions vary each turn's length, or it learns to count tokens.
        steps = 1 + self.rng.integers(1, 5, 1024) * (self.rng.random(1024) < 0.08)
        ids: list[int] = []
        places: list[int] = []
        branches, targets = [], {}
        for encoding, (_, _, target) in zip(encodings, asks, strict=True):
            shared = min(common_length(encoding.ids, main.ids), len(encoding.ids) - 1) if ids else 0
            branches.append((shared, len(ids), len(ids) + len(encoding.ids) - shared))
            ids += encoding.ids[shared:]
            places += range(shared, len(encoding.ids))
            targets[len(ids) - 1] = target
        visible = torch.zeros(len(ids), len(ids), dtype=torch.bool)
        for shared, start, stop in branches:
            visible[start:stop, :shared] = visible[start:stop, start:stop] = True
        sites = {
            span.positions[-1]: int(span.label.source or 0) * (text == MARKER)
            for (text, _), span in zip(asks[0][0].labelled(), main.spans, strict=True)
        }
        return Lesson(ids, steps.cumsum()[places].tolist(), visible.tril(), targets, sites)
