"""What every game is. `capabilities` has what a game may add."""

import json
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Protocol, Self, TypeVar

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, SkipValidation, create_model
from pydantic.fields import FieldInfo

from selfrec.core.arguments import is_scalar, validated
from selfrec.core.errors import UsageError
from selfrec.core.findings import Findings
from selfrec.core.layers import Layer
from selfrec.core.material import Allowed, Material, material_in
from selfrec.core.messages import Prompt, Transcript
from selfrec.core.registry import Registry
from selfrec.core.requests import Player, Reply, Request
from selfrec.core.selection import Target
from selfrec.core.spec import Flag, Spec, flag_of, read_pairs

T = TypeVar("T")

Steps = Generator[Sequence[Request], Sequence[Reply], T]
"""Yields requests, receives their replies in the same order, and returns a result."""

Record = dict[str, Any]
"""One finished game, as JSON holds it. The runner adds `game_id`, and `group_id` if absent."""

Others = Sequence[tuple["Game", Sequence[Record]]]
"""The runs that one is shown beside, each as its game and its records."""


@dataclass(frozen=True)
class GameContext:
    """All that one game may depend on besides its settings and the replies."""

    game_id: int
    seed: int
    players: Mapping[str, str]
    """Each seat's player, by name."""
    pool: Mapping[int, Record] = field(default_factory=dict)
    """For a game that has a `pool`: those finished games, by id."""


@dataclass(frozen=True)
class Explanation:
    """What a report tells a newcomer of a run's game."""

    summary: str = ""
    rules: str = ""
    """What else it takes to follow one game."""
    condition: str = ""
    """Who the other author is in this run."""
    is_exact_null: bool = False
    """By design, nothing tells the authors apart."""
    against: str = ""
    """The other author in a few words, for the run's title. It completes "A against ..."."""


class SetUpContext(Protocol):
    """What the runner offers to a game that is setting itself up."""

    allowed: Allowed
    """Which of its finite material, such as questions, this run may use."""

    def player(self, model: Any) -> Player:
        """The player for a name, a folder or a loaded model. Each is loaded once."""

    def games_of(self, run: str | Path) -> tuple["Game", list[Record]]: ...

    def stream_of(self, player: Player) -> tuple[Sequence[Layer], int]:
        """The layers and the width of a local model's residual stream. Any other is refused."""

    def directions_of(
        self, run: str | Path, player: Player, layer: Layer, shuffles: int
    ) -> np.ndarray:
        """The mean activation of a player's own text in a run, less that of the other author's.

        It is the first row. Each further one is the same with shuffled labels.
        """


_SEATS = Flag(
    "--seat",
    "SEAT=MODEL",
    words=list[str],
    read=partial(read_pairs, "seats", "SEAT=MODEL"),
    write=lambda seats: [f"{seat}={model}" for seat, model in seats.items()],
    names="player",
)


class Seats(Spec):
    seats: Annotated[Mapping[str, Any] | None, _SEATS] = None
    """Who sits in each seat."""


GAMES: Registry[type["Game"]] = Registry("selfrec.games", "game")
find_game = GAMES.find


class Game(BaseModel):
    """A game's settings and its rules. The settings are saved with a run and are its identity.

    Each is also an option of `selfrec.play`, unless `Field(init=False)` leaves it to `set_up`.
    Give a password the type `pydantic.SecretStr`, and the run stores asterisks in its place. A
    study's plan cannot hold one.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", arbitrary_types_allowed=True, use_attribute_docstrings=True
    )

    name: ClassVar[str]
    full_name: ClassVar[str] = ""
    """As a sentence names it, such as "the Mirror-Window Game"."""
    Arguments: ClassVar[type[Spec]] = Seats
    """What `set_up` takes besides the settings. One with a setting's name is given in its place."""
    main_settings: ClassVar[tuple[str, ...]] = ("temperature",)
    """A study's methods paragraph gives these even where they are the default."""
    scripted: ClassVar[Mapping[str, Callable[[], Player]]] = {}
    """The players that `scripted:NAME` can name."""
    default_games: ClassVar[int | None] = 64
    """None if `count_games` takes it from the material."""
    rules_as_other: ClassVar[tuple[str, ...]] = ()
    """Words that can stand for a crossed design's third author, in place of a player."""
    printed: ClassVar[tuple[str, ...]] = ()
    """The tables of `measure` that `selfrec behaviour` prints. By default, the first."""
    spoken_measures: ClassVar[tuple[str, ...]] = ()
    """The tables and summary keys of `measure` that rest on what `question` returns."""
    asks_both_sides: ClassVar[bool] = False
    """Each game asks its question with either option right, so `says` compares within a game."""

    notes: tuple[str, ...] = Field(default=(), init=False)
    """Cautions from the set-up. Every analysis repeats them."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        GAMES.add(cls.name, cls)

    @classmethod
    def configure(cls, **settings: Any) -> Self:
        """The constructor, with a user's mistakes put in plain words."""
        return validated(cls, settings)

    @classmethod
    def set_up(cls, context: SetUpContext, **settings: Any) -> tuple["Game", dict[str, Player]]:
        """The game and its seats, from those of its options that the user gave."""
        if not (models := settings.pop("seats", None)):
            raise UsageError("Say who plays, with `seats`.")
        game = cls.configure(**settings)
        return game, {seat: context.player(model) for seat, model in models.items()}

    def count_games(self, asked: int | None) -> int:
        """How many to play. A game whose material can run out refuses too many."""
        return asked or self.default_games or 0

    def question(self, record: Record) -> Steps[Record]:
        """Ask the viewers for their spoken answers, and return the record's entries that hold them.

        A model that reads the game later is asked too, and its entries replace the player's.
        """
        yield from ()
        return {}

    def transcripts(self, record: Record) -> list[Transcript]:
        """What the seats read, with the sites labelled. Parents come before their branches."""
        raise NotImplementedError

    def transcripts_of(
        self, records: Sequence[Record], seats: Sequence[str]
    ) -> list[tuple[Record, Transcript]]:
        """Every transcript of these seats, beside its game."""
        return [(r, t) for r in records for t in self.transcripts(r) if t.seat in seats]

    def viewers(self) -> tuple[str, ...]:
        """The seats that have transcripts. The first that holds a local model gives the reader."""
        raise NotImplementedError

    def targets(self) -> list[Target]:
        """What a probe can ask. The first gives the run its verdicts."""
        return []

    def independent_groups(self, games: int) -> int:
        """How many groups that many games will form."""
        return games

    def material(self, records: Sequence[Record]) -> list[list[Material]]:
        """The questions, texts or lists that each game used. By default, its record's `material`.

        Games that share any are one group. One that only draws at random has none.
        """
        return [material_in(record.get("material", ())) for record in records]

    def longest_requests(self) -> list[Request]:
        """Each seat's most demanding request, which its player checks before any work starts."""
        return []

    def kept_prompts(self) -> list[Prompt]:
        """The prompts whose activations a typical game keeps, for a study's estimate of disk."""
        return [r.prompt for r in self.longest_requests() if r.seat in self.viewers()]

    def cautions(self, records: Sequence[Record]) -> list[str]:
        """What a reader of any result on these games must know first."""
        return list(self.notes)

    def measure(self, records: Sequence[Record], others: Others = (), **options: Any) -> Findings:
        """The behavioural measures."""
        return Findings()

    def tabulate(self, record: Record) -> dict[str, pd.DataFrame]:
        """One game for a person to read, as titled tables."""
        return {}

    def explanation(self, seats: Mapping[str, str]) -> Explanation:
        """The game and its condition in words. `seats` gives each one's player by name."""
        return Explanation()

    @property
    def spoken_topic(self) -> Literal["authorship", "preference"] | None:
        """What its `spoken_answers` are about, or None if it has none."""
        return "authorship" if hasattr(self, "spoken_answers") else None

    @property
    def read_from(self) -> str | None:
        """If its games came from a file, the `kind` with which `selfrec.read` takes that file."""
        return None

    def condition(self) -> str:
        """A few words that tell this run from others of the same game, for people to read."""
        return self.seed_key()

    def seed_key(self) -> str:
        """Part of every game's seed. It must never change for settings that a stored run has."""
        return self.name


def with_details(name: str, details: Mapping[str, bool]) -> str:
    """Such as `panel (word moves, lag 2)`, with the details that hold. For `seed_key`."""
    listed = ", ".join(detail for detail, holds in details.items() if holds)
    return f"{name} ({listed})" if listed else name


@cache
def options_of(kind: type[Game]) -> type[Spec]:
    """All that a user may pass a game: its `Arguments`, and its settings."""
    # A `set_up` that comes without `Arguments` of its own may take anything.
    first = next(vars(c) for c in kind.__mro__ if {"set_up", "Arguments"} & vars(c).keys())
    is_open = "Arguments" not in first
    # A game's own validators may accept more than its annotations do.
    is_checked_later = is_open or kind.__pydantic_decorators__.field_validators
    settings: dict[str, Any] = {}
    for name, each in kind.model_fields.items():
        if name in kind.Arguments.model_fields or each.init is False:
            continue
        marks = _flag_for(each), SkipValidation if is_checked_later else None
        annotation: Any = Annotated[(each.rebuild_annotation(), *marks)]
        default = None if each.default_factory or (is_open and each.is_required()) else each.default
        settings[name] = annotation, Field(default=default, description=each.description)
    with warnings.catch_warnings():  # A setting may have the name of one of `Spec`'s methods.
        warnings.simplefilter("ignore", UserWarning)
        config = {"extra": "allow"} if is_open else {}
        return create_model(
            kind.__name__, __base__=kind.Arguments, __cls_kwargs__=config, **settings
        )


def _flag_for(setting: FieldInfo) -> Flag:
    """A setting's own `Flag`, or else one by which a shell can give any of its values."""
    if (flag := flag_of(setting)) != Flag() or is_scalar(setting.annotation):
        return flag
    return Flag(metavar="JSON", read=_read_json, write=lambda value: [json.dumps(value)])


def _read_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # A bare word, or a mistake that the game's own check will name.
        return text
