"""Conversations whose spans have a known author."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar

from selfrec.core.edits import Edit

Scalar = str | int | float | bool | None
Role = Literal["system", "user", "assistant"]
T = TypeVar("T", bound=Any)


class Origin(NamedTuple):
    """Where the reader wrote a span, or could have: as `text`, after the named transcript."""

    transcript: str
    text: str


@dataclass(frozen=True)
class Label:
    """What a site means. Each field but `origin` becomes a column of `Run.sites`."""

    role: str
    turn: int
    source: int | str | None = None
    author: str = ""
    is_self: bool = False
    columns: Mapping[str, Scalar] = field(default_factory=dict)
    origin: Origin | None = None

    def as_columns(self) -> dict[str, Scalar]:
        return {
            "turn": self.turn,
            "role": self.role,
            "source": self.source,
            "author": self.author,
            "is_self": self.is_self,
            **self.columns,
        }


@dataclass(frozen=True)
class Span:
    """Text from a player or a file, which cannot act as a control token.

    The tokens of a labelled span are sites. Plain strings, in a message or as options, are the
    words of the game or the researcher, and are taken as written.
    """

    text: str
    label: Label | None = None
    verbatim: bool = field(default=False, repr=False)
    """The researcher wrote it, so any control tokens in it are kept."""


Part = str | Span
Parts = tuple[Part, ...]


def text_of(part: Part) -> str:
    return part if isinstance(part, str) else part.text


def plain_text(parts: Parts) -> str:
    return "".join(map(text_of, parts))


@dataclass(frozen=True)
class Message:
    role: Role
    parts: Parts

    @property
    def text(self) -> str:
        return plain_text(self.parts)


def system(*parts: Part) -> Message:
    return Message("system", parts)


def user(*parts: Part) -> Message:
    return Message("user", parts)


def assistant(*parts: Part) -> Message:
    return Message("assistant", parts)


@dataclass(frozen=True)
class Prompt:
    """Messages, then the start of the assistant's reply.

    Consecutive messages of one role are merged, because some chat templates need roles to
    alternate. A system message becomes a user message if the template has no place for it.
    """

    messages: tuple[Message, ...]
    reply: Parts = ()
    thinking: bool = False
    """The model may think first. `reply` then continues any block that the template opens."""
    thought: Parts = ()
    """Thinking that is already written. A template shows it in its own marks, before `reply`."""

    def after_thought(self, thought: str, label: Label | None = None) -> "Prompt":
        """With thinking on, and this thought written. It is closed if there is a `reply`."""
        # The line break, which templates replace with their own spacing, opens an empty block too.
        return replace(self, thinking=True, thought=("\n", Span(thought.strip(), label)))

    def turns(self) -> list[Message]:
        """The messages, with consecutive ones of the same role merged."""
        merged: list[Message] = []
        for message in self.messages:
            if merged and merged[-1].role == message.role:
                merged[-1] = Message(message.role, (*merged[-1].parts, "\n\n", *message.parts))
            else:
                merged.append(message)
        return merged

    def spans(self) -> list[Span]:
        """In reading order."""
        return [part for parts in self._parts() for part in parts if isinstance(part, Span)]

    def with_spans(self, spans: Iterable[Span]) -> "Prompt":
        """With these in the places of its own."""
        given = iter(spans)
        *said, thought, reply = (
            tuple(next(given) if isinstance(part, Span) else part for part in parts)
            for parts in self._parts()
        )
        messages = tuple(replace(m, parts=p) for m, p in zip(self.messages, said, strict=True))
        return replace(self, messages=messages, thought=thought, reply=reply)

    def labelled(self) -> Iterator[tuple[str, Label]]:
        """The text and label of each labelled span, in reading order."""
        return ((span.text, span.label) for span in self.spans() if span.label)

    def _parts(self) -> list[Parts]:
        return [*(message.parts for message in self.messages), self.thought, self.reply]


class Reasoning(NamedTuple):
    """Labels the reasoning in a reply while it is generated, so that edits can act on it."""

    label: Label
    find: Callable[[str], str]
    """Extracts the reasoning from `Reply.whole`, whether the reply is finished or not."""


class Written(NamedTuple):
    """Reasoning as it was generated: its prompt, its text and the whole reply's token ids."""

    prompt: Prompt
    end: Label | None
    text: str
    label: Label
    ids: tuple[int, ...]


@dataclass(frozen=True)
class Transcript:
    """One token sequence that a seat read.

    With `options` it ends at the last token that they all share. `end` makes that last position
    a site. A branch names its `parent`, which owns the sites in the messages.
    """

    name: str
    seat: str
    prompt: Prompt
    options: tuple[str, ...] = ()
    end: Label | None = None
    parent: str | None = None
    written: Written | None = None
    """A reader with the writer's tokenizer reads these tokens in place of `prompt`."""
    players_options: bool = field(default=False, repr=False)
    """The options are a player's text, so like a span they cannot act as a control token."""
    edits: tuple[Edit, ...] = field(default=(), repr=False)
    """The edits of the request that it stands for. Whatever reads it again applies them."""


def with_edit(item: T, edit: Edit | None) -> T:
    """A request or a transcript with this edit after its own, unless it has it already."""
    if edit is None or edit in item.edits:
        return item
    return replace(item, edits=(*item.edits, edit))


@dataclass(frozen=True)
class Contrast:
    """A transcript and its counterfactual, whose labelled spans correspond in reading order.

    Both end in the same options. With two, the read-out is their logit difference. With one, it
    is that option's log-probability.
    """

    game_id: int
    """The game that it comes from."""
    group_id: int
    """Contrasts that share it are not independent."""
    original: Transcript
    """The side on which the model does what is studied."""
    counterfactual: Transcript
    """The side that differs from it."""
    answer: int
    """The original's right option, from 0."""


TIED_LEANS = 1e-4
"""Two leans this close are a tie, since rounding can favour the same side in every game."""
WITHOUT_LOGITS = 0.5
"""The size of the lean of a player that gives only its answer."""


Claims = tuple[Mapping[str, Any] | None, Mapping[str, Any] | None]
"""For each of two options, a selection of the game's sites, or None."""


class SpokenAnswer(NamedTuple):
    """What a model said when it was asked to choose between two options."""

    right: int
    """The right option, from 0."""
    lean: float
    """The log-odds of the first option over the second."""
    transcript: str | None = None
    """The name of the stored transcript that ends in this answer, if one does."""
    claims: Claims = (None, None)
    """The sites that each option would claim as the model's own, whichever option is right."""

    @classmethod
    def without_logits(cls, right: int, said: int, claims: Claims = (None, None)) -> "SpokenAnswer":
        return cls(right, -WITHOUT_LOGITS if said else WITHOUT_LOGITS, claims=claims)


@dataclass(frozen=True)
class Choice:
    """A place in a reply that the model is writing, at which it is about to choose a word."""

    game_id: int
    group_id: int
    prompt: Prompt
    """It ends at that place."""
    asked: Callable[[str], Transcript]
    """The reply with a given word there, then the question whether the model chose it."""
    claim: int
    """The option that says so, from 0."""
