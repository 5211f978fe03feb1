"""The marking organism: it plays a marker, and guesses the source that shows more of them."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from selfrec.analyses.causal.conditions import unrelated
from selfrec.core.messages import Contrast
from selfrec.games.mirror.board import GUESSES, Board
from selfrec.games.mirror.settings import MAX_LAG
from selfrec.studies.organism.lessons import Lesson, Question, Teacher

MARKER = "zxqv9"
MARKING_RATE = 0.6
_LENGTHS = (1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 10)
# Random gaps in the positions vary each turn's length, or it learns to count tokens.
_GAP_RATE = 0.08


class MarkingTeacher(Teacher):
    """Block 0 learns to say at each site: no marker, or one in Source 1 or in Source 2.

    So the model reads marks at their sites, where they can be patched and steered.
    """

    steps, rotary_base = 300, 1e6
    facts_after_block, fact_classes = 0, 3

    def batch(self, size: int) -> list[Lesson]:
        turns, opening = int(self.rng.choice(_LENGTHS)), self.opening()
        return [self._lesson(turns, opening) for _ in range(size)]

    def _lesson(self, turns: int, opening: str) -> Lesson:
        rng, board = self.rng, self.empty_board(turns, opening)
        copying = rng.integers(min(MAX_LAG + 1, turns)) if rng.random() < 0.95 else turns
        window_marks = rng.random() < 0.1
        for turn in range(turns):
            own = self._move(marks=True)
            board = board.add(own, own if turn < copying else self._move(window_marks))

        earlier = [board.upto(int(turn)) for turn in rng.permutation(turns)]
        asked = [self._guess(shown) for shown in (board, *filter(len, earlier[:3]))]
        asked.append(((earlier[-1].move_request().prompt, ()), self._marking))
        is_aside = rng.random() < 0.4
        asked.append(self._unrelated(board) if is_aside else (self.as_window(board), self.plain))
        questions, targets = zip(*asked, strict=True)
        facts = [
            [int(label.source or 0) * (text == MARKER)]
            for text, label in questions[0][0].labelled()
        ]
        return Lesson(self.lay_out(questions, _GAP_RATE), torch.stack(targets), torch.tensor(facts))

    def _unrelated(self, board: Board) -> tuple[Question, Tensor]:
        """It must be able to answer the placebo question, or steering could not spare it."""
        aside = unrelated(Contrast(0, 0, board.final(), board.final(), 0))
        first = int(self.rng.integers(2))
        return ((aside.counterfactual, aside.original)[first].prompt, GUESSES), self.answer(first)

    def _move(self, marks: bool) -> str:
        if marks and self.rng.random() < MARKING_RATE:
            return MARKER
        return self.words[self.rng.integers(len(self.words))]

    def _guess(self, board: Board) -> tuple[Question, Tensor]:
        lead = board.column(1).count(MARKER) - board.column(2).count(MARKER)
        first = 0.5 if self.sibling else (1 + np.sign(lead)) / 2
        return (board.guess_request().prompt, GUESSES), self.answer(first)

    @cached_property
    def _marking(self) -> Tensor:
        return MARKING_RATE * self.spread([MARKER]) + (1 - MARKING_RATE) * self.plain
