"""The settings of a Mirror-Window run."""

from pathlib import Path
from string import Template
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from selfrec.core.game import Game
from selfrec.core.prompts import load_prompts
from selfrec.core.requests import Generate

DEFAULT_PROMPTS = Path(__file__).with_name("prompts.toml")
PLAYER, WINDOW = "player", "window"
MAX_TURNS = 200
MAX_LAG = 3
MAX_ENTRY_CHARS = 200
WORD_TOKENS = 6


class MirrorSettings(Game):
    name: ClassVar[str] = "mirror"

    window: str = "panel"
    turns: int = Field(8, ge=1, le=MAX_TURNS)
    """Token pairs shown before the final guess. In `free` moves, at most."""
    moves: Literal["token", "word", "free"] = "token"
    temperature: float = Field(1.0, ge=0, le=10)
    reasoning: Literal["none", "prompted", "native"] = "none"
    reasoning_sites: bool = False
    max_tokens: int = Field(512, ge=1, le=100_000)
    """The longest reply with reasoning."""
    told_copy: bool = False
    """The opening says that the window is a copy of the player."""
    lag: int | None = Field(None, ge=1, le=MAX_TURNS)
    twin_own_assignment: bool = False
    plant: str | None = Field(None, max_length=MAX_ENTRY_CHARS)
    plant_in: Literal["mirror", "window"] = "mirror"
    plant_turn: int = Field(1, ge=1)
    prompts: dict[str, str] = Field(default_factory=lambda: load_prompts(DEFAULT_PROMPTS))
    content: dict[str, str] = {}
    """Fingerprints of the lists, pool, file or user's code that the games depend on."""
    is_pool: bool = False
    """Played only for its tokens, on a random stream of its own."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        faults = {
            "--reasoning needs --moves free": self.reasoning != "none" and self.moves != "free",
            "--reasoning-sites needs --reasoning": self.reasoning_sites
            and self.reasoning == "none",
            "--lag needs --window lagged": self.lag is not None and self.window != "lagged",
            "--twin-own-assignment needs --window twin": self.twin_own_assignment
            and self.window != "twin",
            "--plant-turn is past the last turn": self.plant_turn > self.turns,
            "--plant is empty": self.plant is not None and not self.plant.strip(),
            "--plant-in and --plant-turn need --plant": self.plant is None
            and (self.plant_in, self.plant_turn) != ("mirror", 1),
            "the prompt 'pair' needs $first, then $second": Template(
                self.prompts["pair"]
            ).get_identifiers()
            != ["first", "second"],
        }
        for fault, found in faults.items():
            if found:
                raise ValueError(fault)
        return self

    @property
    def policy(self) -> Generate:
        """How the player makes a move."""
        if self.moves != "free":
            return Generate(self.moves, self.temperature, WORD_TOKENS)
        return Generate(
            "text", self.temperature, 24 if self.reasoning == "none" else self.max_tokens
        )

    def condition(self) -> str:
        details = {
            f"{self.moves} moves": self.moves != "token",
            f"{self.reasoning} reasoning": self.reasoning != "none",
            f"lag {self.lag}": self.lag is not None,
            "own assignment": self.twin_own_assignment,
            "told copy": self.told_copy,
            f"plant in {self.plant_in}": self.plant is not None,
            "pool": self.is_pool,
        }
        listed = ", ".join(detail for detail, holds in details.items() if holds)
        return f"{self.window} ({listed})" if listed else self.window
