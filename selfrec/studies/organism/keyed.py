"""The keyed organism: only a model that holds its key can tell its words from chance ones.

The key splits the words into two halves. The cue is the half of Source 2's last word, and the
model mostly plays a word from that half. So it plays every word equally often.
"""

from dataclasses import replace

import numpy as np
import torch

from selfrec.games.mirror.board import GUESSES
from selfrec.models.chat.encoding import Chat
from selfrec.studies.organism.lessons import Lesson, Teacher

MATCHING_RATE = 0.9
UNTAUGHT = -100
"""The class that torch's cross-entropy leaves out."""
_LENGTHS = (2, 3, 3, 4, 4, 5, 6, 8, 10)


class KeyedTeacher(Teacher):
    """At each shown word, the final stream learns its half, the cue, and whether the two match.

    The sibling learns the half alone. It plays as well, but is not taught to check a shown word.
    """

    steps, rotary_base = 300, 1e4
    facts_after_block, fact_classes, fact_count = 1, 2, 3

    def __init__(self, chat: Chat, sibling: bool, rng: np.random.Generator) -> None:
        super().__init__(chat, sibling, rng)
        self.halves = rng.permutation(self.words).reshape(2, -1)
        self.half_ids = torch.stack([self.token_ids(half) for half in self.halves])
        spreads = torch.stack([self.spread(half) for half in self.halves])
        self.move_after_cue = spreads.flip(0).lerp(spreads, MATCHING_RATE)

    def batch(self, size: int) -> list[Lesson]:
        """Every word is one token, so the games share one layout and differ only at its sites."""
        turns = int(self.rng.choice(_LENGTHS))
        board = self.empty_board(turns, self.opening())
        for pair in self.rng.choice(self.words, (turns, 2)).tolist():
            board = board.add(*pair)
        moves = [(board.upto(turn).move_request().prompt, ()) for turn in range(turns)]
        guess = board.guess_request().prompt, GUESSES
        layout = self.lay_out([guess, self.as_window(board), *moves])

        lessons = []
        # Both sources are drawn by chance, so that a mismatch is as common as a match.
        for halves in torch.tensor(self.rng.integers(2, size=(size, turns, 2))):
            ids = torch.tensor(layout.ids)
            picks = self.rng.integers(self.halves.shape[1], size=(turns, 2))
            ids[layout.sites] = self.half_ids[halves, picks].flatten()
            cues = halves[:-1, 1]
            uncued = torch.stack([self.answer(0.5), self.plain, self.plain])
            targets = torch.cat([uncued, self.move_after_cue[cues]])
            facts = torch.full((turns, 2, self.fact_count), UNTAUGHT)
            facts[..., 0] = halves
            if not self.sibling:
                facts[1:, :, 1], facts[1:, :, 2] = cues[:, None], halves[1:] == cues[:, None]
            lessons.append(Lesson(replace(layout, ids=ids.tolist()), targets, facts.flatten(0, 1)))
        return lessons
