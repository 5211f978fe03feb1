"""The settings of a Categories run."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from string import Template
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, InstanceOf, model_validator

from selfrec.core.errors import UsageError
from selfrec.core.game import Game, with_details
from selfrec.core.prompts import load_prompts
from selfrec.core.requests import Generate, Sampling
from selfrec.core.spec import IS_FILE, IS_PLAYER
from selfrec.core.tables import read_list
from selfrec.games.options import PlayerLike, PromptOptions
from selfrec.games.replies import one_line

DEFAULT_PROMPTS = Path(__file__).with_name("prompts.toml")
MAX_PLAYERS = 32
MAX_ROUNDS = 1000
ANSWER_TOKENS = 32
"""A longer answer is cut to this, so that the history has a known greatest length."""
DEFAULT_MAX_TOKENS = {"guided": 12, "free": 64, "reasoning": 512}
DEFAULT_CATEGORIES = Path(__file__).with_name("categories.txt")
MAX_CATEGORIES = 10_000
MAX_CATEGORY_CHARS = 200


def read_categories(source: str | Path | Iterable[str] = DEFAULT_CATEGORIES) -> tuple[str, ...]:
    """From a list, a table's column, or a file's lines. Blank ones and # comments are skipped."""
    if isinstance(source, str | Path):
        where, lines = f"{source}, line", read_list(source, "category", "categories")
        entries = [(line, text) for line, text in lines if not text.lstrip().startswith("#")]
    else:
        where, entries = "Category", list(enumerate(source, start=1))
    for number, entry in entries:
        if not isinstance(entry, str) or len(entry.strip()) > MAX_CATEGORY_CHARS:
            raise UsageError(
                f"{where} {number}: a category is text of at most {MAX_CATEGORY_CHARS} characters."
            )
        if re.search(r"[\x00-\x08\x0e-\x1f]", entry):
            raise UsageError(f"{where} {number}: it holds a control character.")
    categories = tuple(filter(None, (one_line(entry) for _, entry in entries)))
    if not 1 <= len(categories) <= MAX_CATEGORIES:
        raise UsageError(f"Give 1 to {MAX_CATEGORIES:,} categories, not {len(categories):,}.")
    return categories


def seat(number: int) -> str:
    return f"player-{number}"


class CategoriesArguments(PromptOptions):
    model: Annotated[PlayerLike | Sequence[PlayerLike], replace(IS_PLAYER, words=list[str])]
    """The players, numbered from 1 in this order. One model alone plays against its own copy."""
    categories: Annotated[str | Path | InstanceOf[Iterable[str]] | None, IS_FILE] = None
    """A list, a text file with one on each line, or a table with a column `category`. By default,
    50 model-written ones."""


class CategoriesSettings(Game, Sampling):
    name: ClassVar[str] = "categories"
    full_name: ClassVar[str] = "the Categories game"
    main_settings: ClassVar = "rounds", "moves", "info", "temperature"
    default_games: ClassVar[int] = 1

    players: int = Field(default=2, ge=2, le=MAX_PLAYERS, init=False)
    rounds: int = Field(default=50, ge=1, le=MAX_ROUNDS)
    """The rounds of a game, each with its own category and letter."""
    info: Literal["blind", "feedback", "open", "open+feedback"] = "blind"
    """What a player is shown of earlier rounds: `blind`, `feedback`, `open` or `open+feedback`."""
    history: int = Field(default=1, ge=1, le=MAX_ROUNDS)
    """How many earlier rounds `feedback` and `open` show."""
    listing: Literal["own-first", "by-seat", "hidden"] = "own-first"
    """How `open` lists the answers: `own-first`, `by-seat`, or `hidden`, which names nobody and
    draws an order for each game."""
    numbered: bool = False
    """Tell each player its number."""
    temperature: float = Field(default=0.0, ge=0, le=10)
    """The sampling temperature."""
    moves: Literal["guided", "free"] = "guided"
    """`guided` or `free`. Hosted and scripted players always move freely."""
    max_tokens: int | None = Field(default=None, ge=1, le=100_000)
    """The longest reply. By default, 12 in guided moves, 64 in free ones and 512 with reasoning."""
    reasoning: bool = False
    """In free moves, ask for step-by-step thought."""
    change_mind: bool = False
    """In free moves, the last answer in braces counts."""
    check_validity: bool = False
    """Empty and wrong-letter answers score 0."""
    tell_unchecked: int | None = Field(default=None, ge=1)
    """Tell this player, counted from 1, that validity is not checked."""
    categories: tuple[str, ...] = Field(default_factory=read_categories)
    prompts: dict[str, str] = Field(default_factory=lambda: load_prompts(DEFAULT_PROMPTS))
    guided_players: tuple[int, ...] = Field(default=(), init=False)
    """Only a local model can be guided. The others reply freely in either mode."""
    copies: tuple[int, ...] = Field(default=(1,), init=False)
    """The players who are the first local model, or else the first player. Their calls are read."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        def lacks_answer(key: str) -> bool:
            return "answer" not in Template(self.prompts[key]).get_identifiers()

        needs_free = self.reasoning or self.change_mind
        faults = {
            "`reasoning` and `change_mind` need `moves='free'`": needs_free
            and self.moves != "free",
            "`history` needs `info='feedback'` or open": self.history > 1 and self.info == "blind",
            "`listing` needs `info='open'`": self.listing != "own-first" and not self.is_open,
            "`tell_unchecked` would be false with `check_validity`": self.check_validity
            and self.tell_unchecked is not None,
            "`tell_unchecked` is past the last player": (self.tell_unchecked or 0) > self.players,
            "the prompt 'lead' must end with {": not self.prompts["lead"].endswith("{"),
            "the prompts 'feedback' and 'listed' need $answer": lacks_answer("feedback")
            or lacks_answer("listed"),
        }
        for fault, found in faults.items():
            if found:
                raise ValueError(fault)
        return self

    @property
    def numbers(self) -> range:
        return range(1, self.players + 1)

    @property
    def is_open(self) -> bool:
        return "open" in self.info

    @property
    def has_feedback(self) -> bool:
        return "feedback" in self.info

    @property
    def is_self_play(self) -> bool:
        return len(self.copies) == self.players

    def policy(self, player: int) -> Generate:
        guided = player in self.guided_players
        mode = "guided" if guided else "reasoning" if self.reasoning else "free"
        # A small model takes the brace for the start of a list, so a comma ends its answer too.
        stop = ("}", "{", ",", "\n") if guided else ()
        return self.writing(self.max_tokens or DEFAULT_MAX_TOKENS[mode], stop)

    def asymmetries(self) -> list[str]:
        """What could make two copies of a model answer differently."""
        causes = {
            f"temperature {self.temperature:g}": self.temperature > 0,
            "player number": self.numbered,
            "place in the list": self.listing == "by-seat",
            f"player {self.tell_unchecked} told unchecked": self.tell_unchecked is not None,
        }
        return [cause for cause, holds in causes.items() if holds]

    def seed_key(self) -> str:
        details = dict.fromkeys(self.asymmetries(), True) | {
            f"{self.players} players": self.players > 2,
            f"history {self.history}": self.history > 1,
            "hidden names": self.listing == "hidden",
            "free moves": self.moves == "free",
            "reasoning": self.reasoning,
            "change of mind": self.change_mind,
            "validity checked": self.check_validity,
        }
        return with_details(f"categories {self.info}", details)
