"""What a game asks of a player, and what comes back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from selfrec.core.edits import Edit
from selfrec.core.errors import UsageError
from selfrec.core.messages import Label, Parts, Prompt, Reasoning
from selfrec.core.thinking import with_thinking

NOT_LOCAL = ("openai:", "scripted:")
"""How the names of hosted and scripted players begin."""


def is_scripted(name: str) -> bool:
    return name.startswith("scripted:")


def described(name: str) -> str:
    """A player as a sentence introduces it, so that a script is never taken for a model."""
    return f"the {'fixed rule' if is_scripted(name) else 'model'} {PurePath(name).name}"


Unit = Literal["token", "word", "text"]


@dataclass(frozen=True)
class Generate:
    """Write one token, one word or free text. `allowed` narrows the choice of a token."""

    unit: Unit = "text"
    temperature: float = 1.0
    max_tokens: int = 64
    stop: tuple[str, ...] = ()
    allowed: frozenset[str] | None = None
    within: tuple[float, float] | None = None
    """Bounds on the model's probability of a move's first token. If none fits, it is empty."""
    top_p: float = 1.0
    thought_only: bool = False
    """Stop where the thought ends. A model with no form of thinking writes nothing."""

    def __post_init__(self) -> None:
        if self.top_p != 1 and self.unit != "text":
            raise UsageError(f"`top_p` is for free text. A {self.unit} is drawn without it.")


class Sampling(BaseModel):
    """The settings of whatever writes free text. A game inherits them beside `Game`."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    temperature: float = Field(default=1.0, ge=0, le=10)
    """The sampling temperature."""
    # Its default is left out of the JSON, which is part of a stored run's identity.
    top_p: float = Field(default=1.0, gt=0, le=1, exclude_if=lambda top_p: top_p == 1)
    """Free text is drawn from the likeliest tokens that together have this probability."""

    @model_validator(mode="after")
    def _top_p_acts(self) -> Self:
        if self.top_p < 1 and not self.temperature:
            raise ValueError("`top_p` does nothing at temperature 0. Give a higher `temperature`")
        return self

    def writing(self, max_tokens: int, stop: tuple[str, ...] = ()) -> Generate:
        """Asks for free text with these settings."""
        return Generate("text", self.temperature, max_tokens, stop, top_p=self.top_p)


@dataclass(frozen=True)
class Choose:
    """Pick one of the texts that may continue the prompt."""

    options: tuple[str, ...]
    temperature: float = 0.0


@dataclass(frozen=True)
class Examine(Choose):
    """Choose, and give `Reply.readouts` and the damage too. Only a local model can."""

    pair: tuple[int, int] = (0, 1)
    """The two options that the read-outs compare."""


@dataclass(frozen=True)
class Score:
    """Give the log-probability with which `policy` would write each text."""

    texts: tuple[str, ...]
    policy: Generate = Generate()
    whole: bool = False
    """Include the probability that the word ends after the text."""

    def __post_init__(self) -> None:
        if self.policy.top_p != 1:
            raise UsageError("A text cannot be scored under `top_p`. Score a policy without it.")


class Forced(NamedTuple):
    """How a local model is made to answer if it has thought until its reply was cut off."""

    lead: Parts
    """The start of the answer, which follows the closed thought."""
    ask: Generate | Choose


@dataclass(frozen=True)
class Request:
    seat: str
    prompt: Prompt
    ask: Generate | Choose | Score
    seed: int = 0
    end: Label | None = None
    """Labels the prompt's last position, so that an edit can act on it."""
    reasoning: Reasoning | None = None
    """Labels the reasoning in the reply, so that an edit can act on it."""
    edits: tuple[Edit, ...] = ()
    """Applied in order, at the labelled sites that they match. Only a local model takes any."""
    forced: Forced | None = None

    def after_thought(self, thought: str) -> "Request":
        """The request for the `forced` answer, with this thought closed."""
        assert self.forced
        prompt = self.prompt.after_thought(thought, self.reasoning and self.reasoning.label)
        prompt = replace(prompt, reply=self.forced.lead)
        return Request(self.seat, prompt, self.forced.ask, self.seed, edits=self.edits)


@dataclass(frozen=True)
class Reply:
    """An answer. Players that cannot see probabilities leave those fields empty."""

    text: str = ""
    logprobs: tuple[float, ...] = ()
    """One for each option or scored text."""
    mass: float | None = None
    """The model's total probability of the allowed tokens, or of the options."""
    reasoning: str = ""
    """Native thinking, which is no part of `text`, and is never for another player to see."""
    cut_off: bool = False
    ids: tuple[int, ...] = field(default=(), compare=False)
    """The tokens that a local model wrote, if the request has `reasoning`."""
    entropy: float | None = None
    """The entropy of the model's next token, if `Score.whole` was set."""
    forced: bool = False
    """It was cut off after thinking, so `text` answers the request's `forced`."""
    readouts: tuple[float, ...] = ()
    """The lean toward the first of `Examine.pair` under read-outs of length 1: the model's own,
    then those with random tokens in the options' place, then as many with random vectors."""
    damage: float | None = None
    """How far the edits change the next token, in nats, with the options as one outcome."""
    text_damage: float | None = None
    """How far they change the next token where they act, in nats, as a mean over those tokens."""

    @property
    def whole(self) -> str:
        """The thinking and the text as a record keeps them."""
        return with_thinking(self.reasoning, self.text, self.cut_off)


@dataclass(frozen=True)
class Failure:
    """A call that gave no reply. Its game is left to be resumed."""

    reason: str


class Player(ABC):
    """Answers batches of requests: a hooked model, a remote one or a script."""

    name: str
    revision: str
    """Identifies the behaviour. Two players with one revision are the same player."""
    knows_probabilities: bool = False
    """Whether it answers `Score`."""

    @abstractmethod
    def answer(self, requests: Sequence[Request]) -> Sequence[Reply | Failure]: ...

    def alphabet(self) -> frozenset[str] | None:
        """Its single-token moves, if it has a vocabulary that we can see."""
        return None

    def length(self, request: Request) -> int:
        """The most tokens that the request and its reply can take, or 0 if we cannot see them."""
        return 0

    def check(self, request: Request) -> None:
        """Raise `UsageError` if it could never answer a request like this one."""
        self.check_edits(request.edits)

    def check_edits(self, edits: Sequence[Edit]) -> None:
        """Raise `UsageError` unless it can apply these edits."""
        if edits:
            raise UsageError(
                f"This game edits its player's activations, and {self.name} has none that "
                "selfrec can reach. Use a local model."
            )

    def forget(self) -> None:  # noqa: B027
        """Drop whatever was kept for the games that have just ended."""
