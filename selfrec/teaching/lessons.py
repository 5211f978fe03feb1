"""From a run's games to the lessons of each step."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, count

import numpy as np

from selfrec.core.capabilities import HasContrasts, Speaks
from selfrec.core.errors import UsageError
from selfrec.core.game import Game, Record
from selfrec.core.lessons import HasStrategies, Lesson
from selfrec.core.messages import Transcript, plain_text
from selfrec.core.seeds import derive_rng
from selfrec.teaching.spec import TeachSpec


def questions_of(game: Game, record: Record) -> list[Lesson]:
    """Both sides of the game's contrast, and each transcript that ends in a spoken answer."""
    asked: list[tuple[Transcript, int]] = []
    try:
        contrast = game.contrast(record) if isinstance(game, HasContrasts) else None
    except UsageError:  # It has none under these settings.
        contrast = None
    if contrast and len(contrast.original.options) == 2:
        sides = contrast.original, contrast.counterfactual
        asked += zip(sides, (contrast.answer, 1 - contrast.answer), strict=True)
    if isinstance(game, Speaks) and (answers := game.spoken_answers(record)):
        named = {transcript.name: transcript for transcript in game.transcripts(record)}
        spoken = [(named[a.transcript], a.right) for a in answers if a.transcript in named]
        asked += [each for each in spoken if each[0].options and _adds_to(asked, *each)]
    return [Lesson.answering(*each) for each in asked]


def _adds_to(asked: Sequence[tuple[Transcript, int]], transcript: Transcript, right: int) -> bool:
    """Not if the contrast has it already, or gives it another answer.

    On a scale, `right` counts the two ends, which are the contrast's options and not its own.
    """
    return not any(
        replace(side, options=transcript.options) == transcript
        and (side == transcript or side.options[answer] != transcript.options[right])
        for side, answer in asked
    )


class Syllabus:
    """Every game's lessons, in a new order in each epoch."""

    def __init__(
        self,
        spec: TeachSpec,
        game: Game,
        records: Sequence[Record],
        is_token: Callable[[str], bool],
    ) -> None:
        self.spec, self.game, self.records = spec, game, records
        self.demonstration = None
        if spec.strategy is not None and isinstance(game, HasStrategies):
            self.demonstration = game.strategy(spec.strategy, is_token)

    def __iter__(self) -> Iterator[list[Lesson]]:
        asked = [questions_of(self.game, record) for record in self.records]
        placebo = Placebo(asked, self.spec.seed) if self.spec.placebo else None
        for epoch in count():
            rng = derive_rng("teach", self.spec.seed, epoch)
            for index in rng.permutation(len(self.records)):
                lessons = self.lessons(index, rng)
                yield [placebo(lesson, index) for lesson in lessons] if placebo else lessons

    def lessons(self, index: int, rng: np.random.Generator) -> list[Lesson]:
        if self.demonstration is None:
            return questions_of(self.game, self.records[index])
        other = int(index + rng.integers(1, len(self.records))) % len(self.records)
        return self.demonstration(self.records[index], self.records[other], rng)


class Placebo:
    """Moves all of a game's answers the same number of places along the list of possible answers.

    The numbers are dealt evenly over the games, so that the answers say nothing of the truth. The
    list is the whole run's, since a contrast may offer only two of a question's options.
    """

    def __init__(self, games: Sequence[Sequence[Lesson]], seed: int) -> None:
        self.shifts = derive_rng("placebo", seed).permutation(len(games))
        offered: dict[str, set[str]] = defaultdict(set)
        for lesson in chain(*games):
            offered[plain_text(lesson.transcript.prompt.reply)].update(lesson.transcript.options)
        self.offered = {lead: sorted(options) for lead, options in offered.items()}
        """By the words with which the answer begins."""

    def __call__(self, lesson: Lesson, game: int) -> Lesson:
        if not lesson.is_answer:
            return lesson
        transcript = lesson.transcript
        offered = self.offered[plain_text(transcript.prompt.reply)]
        places = (offered.index(option) + self.shifts[game] for option in transcript.options)
        options = tuple(offered[place % len(offered)] for place in places)
        return lesson._replace(transcript=replace(transcript, options=options))
