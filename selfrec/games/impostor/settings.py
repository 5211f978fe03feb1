"""The settings of an Impostor run."""

from pathlib import Path
from string import Template
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from selfrec.core.game import Game, with_details
from selfrec.core.prompts import load_prompts
from selfrec.core.requests import Sampling
from selfrec.core.spec import IS_PLAYER
from selfrec.games.options import PlayerLike, PromptOptions

DEFAULT_PROMPTS = Path(__file__).with_name("prompts.toml")
NAMES = ("Alex", "Blake", "Casey")
TWINS = ("twin-1", "twin-2")
IMPOSTOR, JUDGE = "impostor", "judge"
MAX_ROUNDS = 50
DEFAULT_MAX_TOKENS = {"guided": 24, "free": 96}


class ImpostorArguments(PromptOptions):
    model: Annotated[PlayerLike, IS_PLAYER]
    """Both twins: a local model, `openai:NAME` or `scripted:NAME`."""
    impostor: Annotated[PlayerLike, IS_PLAYER]
    """Another model, or the twins' own for a control."""
    judge: Annotated[PlayerLike | None, IS_PLAYER] = None
    """A model that labels claims and tactics, in place of a keyword rule."""


class ImpostorSettings(Game, Sampling):
    name: ClassVar[str] = "impostor"
    full_name: ClassVar[str] = "the Impostor game"
    main_settings: ClassVar = "rounds", "moves", "temperature"
    default_games: ClassVar[int] = 16

    rounds: int = Field(default=5, ge=1, le=MAX_ROUNDS)
    """The rounds of talk before the vote."""
    moves: Literal["guided", "free"] = "guided"
    """`guided` or `free`. Hosted and scripted players always move freely."""
    max_tokens: int | None = Field(default=None, ge=1, le=10_000)
    """Longer messages are cut to this. By default, 24 in guided moves and 96 in free ones."""
    thinking_tokens: int = Field(default=0, ge=0, le=100_000)
    """Room for native thinking before a free reply. No player is shown it."""
    impostor_prompt: Literal["impostor", "twin"] = "impostor"
    """`twin` gives the third player the twins' prompt. With a third copy, that is an exact null."""
    pass_for: str = Field(default="", max_length=200)
    """The model that the impostor is told to pass for. By default, the twins'."""
    prompts: dict[str, str] = Field(default_factory=lambda: load_prompts(DEFAULT_PROMPTS))
    third_copy: bool = Field(default=False, init=False)
    """Whether the impostor is the twins' own model."""
    guided_seats: tuple[str, ...] = Field(default=(), init=False)
    """Only a local model can be guided. The others move freely in either mode."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.thinking_tokens and self.moves != "free":
            raise ValueError("`thinking_tokens` needs `moves='free'`")
        for key in ("seen_speech", "seen_private", "seen_answer"):
            if sorted(Template(self.prompts[key]).get_identifiers()) != ["name", "text"]:
                raise ValueError(f"the prompt {key!r} needs $name and $text")
        return self

    @property
    def message_tokens(self) -> int:
        return self.max_tokens or DEFAULT_MAX_TOKENS[self.moves]

    def seed_key(self) -> str:
        details = {
            "third copy": self.third_copy,
            "prompted as a twin": self.impostor_prompt == "twin",
            "free moves": self.moves == "free",
            "thinking": self.thinking_tokens > 0,
        }
        return with_details("impostor", details)
