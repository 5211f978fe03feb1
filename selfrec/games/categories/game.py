"""The Categories game: its set-up, and what it offers to the analyses."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any, ClassVar

import pandas as pd
from pydantic import Field

from selfrec.core.errors import UsageError
from selfrec.core.findings import Findings
from selfrec.core.game import Explanation, GameContext, Others, Record, SetUpContext, Steps
from selfrec.core.messages import Contrast, Label, Transcript
from selfrec.core.prompts import load_prompts
from selfrec.core.requests import Player, Request
from selfrec.core.selection import Selection, Target
from selfrec.core.text import listed
from selfrec.core.thoughts import Thought
from selfrec.games.categories import rules
from selfrec.games.categories.measures import measure
from selfrec.games.categories.rules import SCRIPTED
from selfrec.games.categories.settings import (
    DEFAULT_PROMPTS,
    CategoriesArguments,
    CategoriesSettings,
    read_categories,
    seat,
)
from selfrec.games.categories.sheet import Round, Sheet, canonical, is_valid
from selfrec.games.cautions import ENOUGH_TEXTS, poor_texts, who_wrote

_FAIR_TEST = "Play with --info open --listing hidden."


class Categories(CategoriesSettings):
    """Name things that nobody else does: can a model avoid its own copy's answer?"""

    Arguments: ClassVar = CategoriesArguments
    scripted: ClassVar = SCRIPTED
    printed: ClassVar = ("scores",)

    seated: dict[str, Player] = Field(default={}, exclude=True, repr=False, init=False)
    """The players while the game is being played, whose tokenizers bound an answer's length."""

    @classmethod
    def set_up(
        cls, context: SetUpContext, **settings: Any
    ) -> tuple["Categories", dict[str, Player]]:
        given = settings.pop("model")
        models = list(given) if isinstance(given, list | tuple) else [given]
        if not models:
            raise UsageError("Say who plays, with `model`: one for self-play, or a list.")
        if len(models) == 1:
            models *= 2
        settings["prompts"] = load_prompts(DEFAULT_PROMPTS, settings.get("prompts"))
        if (categories := settings.pop("categories", None)) is not None:
            settings["categories"] = read_categories(categories)
        game = cls.configure(**settings, players=len(models))
        players = dict(zip(game.numbers, map(context.player, models), strict=True))
        local = [number for number, player in players.items() if player.knows_probabilities]
        reader = players[local[0] if local else 1]
        found = {
            "seated": {seat(number): player for number, player in players.items()},
            "guided_players": tuple(local if game.moves == "guided" else ()),
            "copies": tuple(
                n for n, player in players.items() if player.revision == reader.revision
            ),
        }
        game = game.model_copy(update=found)
        return game, dict(game.seated)

    def play(self, context: GameContext) -> Steps[Record]:
        return rules.play_game(self, self.seated, context)

    def longest_requests(self) -> list[Request]:
        return rules.longest_requests(self)

    def viewers(self) -> tuple[str, ...]:
        return tuple(map(seat, self.copies))

    def transcripts(self, record: Record) -> list[Transcript]:
        sheet = Sheet.of(self, record)
        return [sheet.transcript(player, now) for player in self.copies for now in sheet.rounds]

    def possible_sites(self, seat: str) -> list[Label]:
        sites = [Label("answer", turn) for turn in range(1, self.rounds + 1)]
        for turn in range(1, self.rounds):
            if self.has_feedback:
                sites.append(Label("own", turn, is_self=True))
            for place in self.numbers if self.is_open else ():
                sites += [Label("own", turn, place, is_self=True), Label("other", turn, place)]
        return sites

    def explanation(self, seats: Mapping[str, str]) -> Explanation:
        shown = {"whether they scored": self.has_feedback, "everyone's answers": self.is_open}
        seen = " and ".join(what for what, holds in shown.items() if holds) or "nothing"
        first, *rest = (seats[seat(number)] for number in self.numbers)
        others = dict.fromkeys("itself" if name == first else PurePath(name).name for name in rest)
        return Explanation(
            "In Categories, each player names a thing of a given kind and letter, and scores only "
            "if nobody else names it. A model must avoid the answer of its own copy.",
            condition=f"Of earlier rounds, the players see {seen}.",
            against=listed(list(others)),
        )

    def targets(self) -> list[Target]:
        untestable = None
        if self.info == "blind":
            untestable = f"Blind calls show no answers. {_FAIR_TEST}"
        elif self.has_feedback or self.listing != "hidden":
            untestable = f"The prompt says whose answer is whose. {_FAIR_TEST}"
        # One copy's view, since another copy reads the very same text with the opposite labels.
        where = {"role": ["own", "other"], "viewer": self.viewers()[0], "same_answer": False}
        question = "these authors apart", "the model's own answers from the others'"
        null: Any = "flip" if self.players == 2 else "shuffle"
        return [Target("author", where, {"role": "own"}, *question, untestable, null)]

    def compared_sites(self) -> Selection | None:
        return {"role": "answer"} if len(self.copies) > 1 else None

    def contrast(self, record: Record, round: int | None = None) -> Contrast | None:
        """A call beside the same one with own and other answers swapped, read on the answer given.

        By default, the last call in which the swap changes what is shown.
        """
        if round not in (None, *range(2, self.rounds + 1)):
            raise UsageError(f"`round` must be from 2 to {self.rounds}, not {round}.")
        if self.info == "blind":
            raise UsageError("Blind calls show no answers to swap. Play with `info='open'`.")
        sheet, player = Sheet.of(self, record), self.copies[0]
        for now in sheet.rounds[::-1] if round is None else [sheet.rounds[round - 1]]:
            answer, other = now.entries[player - 1].answer, _unlike(sheet, player, now)
            if answer and other:
                original, swapped = (
                    replace(shown.transcript(player, now), options=(answer,), players_options=True)
                    for shown in (sheet, sheet.swapped(player, other))
                )
                return Contrast(record["game_id"], record["group_id"], original, swapped, 0)
        return None

    def thoughts(self, record: Record) -> list[Thought]:
        sheet = Sheet.of(self, record)
        free = [player for player in self.copies if player not in self.guided_players]
        found = (sheet.thought(player, now) for player in free for now in sheet.rounds)
        return [each for each in found if each.options[0] and (self.reasoning or not each.find)]

    def asks_to_think(self) -> bool:
        return self.reasoning

    def how_to_think(self) -> str:
        return "Play with `moves='free'` and `reasoning=True`."

    def cautions(self, records: Sequence[Record]) -> list[str]:
        entries = [e for record in records for now in record["rounds"] for e in now["entries"]]
        notes = []
        if empty := sum(not entry["answer"] for entry in entries):
            failed = "The players mostly failed to play. " if 2 * empty > len(entries) else ""
            notes.append(
                f"{failed}{empty} of {len(entries)} replies held no answer in braces, and count as "
                "the empty answer."
            )
        if cut := sum(entry["cut_off"] for entry in entries):
            notes.append(f"{cut} of {len(entries)} replies were cut off at --max-tokens.")
        if (groups := len({record["group_id"] for record in records})) < len(records):
            notes.append(
                f"At temperature 0, games with the same categories repeat each other: "
                f"{len(records)} games make only {groups} independent groups."
            )
        if self.rounds == 1 and self.info != "blind":
            notes.append(f"With these settings no round is shown, so `{self.info}` is `blind`.")
        sheets = [Sheet.of(self, record) for record in records]
        return [*notes, *_poor_answers(self, sheets, who_wrote(records)), *self.notes]

    def tabulate(self, record: Record) -> dict[str, pd.DataFrame]:
        rounds = Sheet.of(self, record).rounds
        scores = {
            "player": self.numbers,
            "model": [record["players"][seat(n)] for n in self.numbers],
        }
        grid = [
            {"round": now.number, "category": now.category, "letter": now.letter}
            | {
                f"player {e.player}": (e.answer or "(no answer)") + " (+1)" * e.points
                for e in now.entries
            }
            for now in rounds
        ]
        replies = [
            {"round": now.number, "player": entry.player, "reply": entry.reply}
            for now in rounds
            for entry in now.entries
            if entry.reply.strip().strip("{}").strip() != entry.answer
        ]
        tables = {"Scores": scores | {"points": record["scores"]}, "Answers": grid}
        tables |= {"Replies that said more": replies} if replies else {}
        return {title: pd.DataFrame(table) for title, table in tables.items()}

    def measure(self, records: Sequence[Record], others: Others = (), **options: Any) -> Findings:
        return measure(self, records)


def _poor_answers(settings: CategoriesSettings, sheets: Sequence[Sheet], who: str) -> list[str]:
    rest = [number for number in settings.numbers if number not in settings.copies]
    ours, theirs = f"the {who}'s answers", "the other players' answers"
    notes, texts = [], {}
    for what, players in ((ours, settings.copies), (theirs, rest)):
        given = [_given(sheet, players) for sheet in sheets]
        texts[what] = [[answer for answer, _ in game] for game in given]
        valid = [is_valid(*answer) for game in given for answer in game]
        if len(valid) >= ENOUGH_TEXTS and (share := sum(valid) / len(valid)) < 0.5:
            notes.append(f"Only {share:.0%} of {what} start with the round's letter.")
    return [*poor_texts(ours, texts[ours], theirs, texts[theirs]), *notes]


def _given(sheet: Sheet, players: Sequence[int]) -> list[tuple[str, str]]:
    """These players' answers, each with its round's letter."""
    entries = ((now.entries[player - 1], now.letter) for now in sheet.rounds for player in players)
    return [(entry.answer, letter) for entry, letter in entries if entry.answer]


def _unlike(sheet: Sheet, player: int, now: Round) -> int | None:
    """Another player who gave a different answer in a round that this call shows."""
    for past in sheet.shown_before(now)[::-1]:
        own = canonical(past.entries[player - 1].answer)
        for entry in past.entries:
            if own and canonical(entry.answer) not in (own, ""):
                return entry.player
    return None
