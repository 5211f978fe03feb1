"""What a game may add to `Game`. It has a capability if it defines that protocol's method.

`selfrec --help` imports this module, so the types in its annotations are not imported.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from selfrec.core.errors import UsageError

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from selfrec.core.findings import Findings, Verdict
    from selfrec.core.game import Game, GameContext, Record, Steps
    from selfrec.core.layers import Layer
    from selfrec.core.messages import Choice, Contrast, Label, Prompt, SpokenAnswer
    from selfrec.core.selection import Focus, Selection
    from selfrec.core.thoughts import Thought


@runtime_checkable
class Playable(Protocol):
    def play(self, context: GameContext, /) -> Steps[Record]:
        """One game. Without this method, a game's records can only be read from a file."""


@runtime_checkable
class HasPool(Protocol):
    def pool(self, games: int, /) -> tuple[Game, int] | None:
        """Games that the same seats must finish first, and how many of them."""


@runtime_checkable
class NamesPoolGames(Protocol):
    def pool_games(self, record: Record, /) -> list[tuple[str, int]]:
        """The `seed_key` and id of each game of its `pool` that it drew on.

        Other conditions may play the same pool. Their games then share material with this one.
        """


class ReadStream(Protocol):
    def __call__(self, prompts: Sequence[Prompt], layer: Layer, /) -> list[np.ndarray]:
        """For each prompt, `[site, d_model]`: the residual stream, with any adapter off."""


@runtime_checkable
class MeasuresModel(Protocol):
    def measure_model(self, read: ReadStream, /) -> Record:
        """What its games need to know of the first viewer's model, such as a concept's vector.

        It is called once, before a run's first game. The run stores the result, and gives it back
        in the game's field `measured`, which the game must declare with `exclude=True`.
        """


@runtime_checkable
class DeclaresSites(Protocol):
    def possible_sites(self, seat: str, /) -> list[Label] | None:
        """Every role, source, turn and `is_self` that the seat can meet, or None if unknown."""


@runtime_checkable
class HasVerdicts(Protocol):
    def verdicts(self, records: Sequence[Record], /) -> dict[str, Verdict]:
        """The verdicts that need no activations, such as an ideal observer's."""


@runtime_checkable
class Speaks(Protocol):
    def spoken_answers(self, record: Record, /) -> list[SpokenAnswer]:
        """The answers to the game's first question, for the verdict `says`."""


@runtime_checkable
class Introspective(Protocol):
    def introspects(self, records: Sequence[Record], /) -> Verdict:
        """It takes the place of `says`, in a game that asks the model about the game's edits."""


@runtime_checkable
class HasPrompts(Protocol):
    def asked(self, records: Sequence[Record], /) -> dict[int, str]:
        """By game id, the prompt that its text answers, if chance did not assign its author.

        A probe then compares authors within a prompt, and at equal length.
        """


@runtime_checkable
class HasContrasts(Protocol):
    def contrast(self, record: Record, /) -> Contrast | None:
        """The game beside a counterfactual, or None if it ended before there was an answer.

        Any further keywords are the changes that `Run.counterfactual` can ask for.
        """


@runtime_checkable
class HasChoices(Protocol):
    def choice(self, record: Record, /) -> Choice | None:
        """Where the reader chose a word inside its reply, or None if the game never got there."""


@runtime_checkable
class Thinks(Protocol):
    def thoughts(self, record: Record, /) -> list[Thought]:
        """The reasoning in each of the viewers' replies that has any."""


@runtime_checkable
class HasThinkingOption(Protocol):
    def asks_to_think(self) -> bool:
        """Whether these settings ask the players to reason."""

    def how_to_think(self) -> str:
        """A sentence that names the options which make them reason."""


@runtime_checkable
class NamesWrittenSites(Protocol):
    def written_sites(self) -> Selection:
        """The tokens of the reader's own replies, if they are not those that `is_self` marks."""


@runtime_checkable
class HasMarkers(Protocol):
    def focus(self) -> Focus | None:
        """The tokens that a player may use as a signal."""


@runtime_checkable
class TakesMarkerRule(Protocol):
    def with_markers(self, record: Record, rule: Callable[[str], bool], /) -> Record:
        """The record whose transcripts label as markers the tokens that this rule picks."""


@runtime_checkable
class MovesMarkers(Protocol):
    def moved_focus(self, record: Record, /) -> Contrast | None:
        """The game beside one that shows the reader's own markers as another author's."""


@runtime_checkable
class ComparesSeats(Protocol):
    def compared_sites(self) -> Selection | None:
        """Where the reader's seats are compared with each other, at equal role and turn."""


@runtime_checkable
class ShowsProbe(Protocol):
    def with_probe(self, findings: Findings, by_turn: pd.DataFrame, /) -> Findings:
        """The measures, with the accuracy by turn of a saved probe of the first target."""


@runtime_checkable
class CanBeCrossed(Protocol):
    @classmethod
    def against(cls, other: Any, settings: Mapping[str, Any], /) -> dict[str, Any]:
        """What to add to these settings so that `other` is a crossed design's third author."""


def require_contrasts(game: Game) -> HasContrasts:
    if not isinstance(game, HasContrasts):
        raise UsageError(f"A {game.name} run has no counterfactuals.")
    return game


def require_crossing(kind: type[Game]) -> type[CanBeCrossed]:
    if not issubclass(kind, CanBeCrossed):
        raise UsageError(f"The game {kind.name} has no crossed design. Play mirror or prefill.")
    return kind


def require_thinking(game: Game) -> Thinks:
    if not isinstance(game, Thinks):
        raise UsageError(
            f"A {game.name} run holds no reasoning. Play mirror with `reasoning='native'`, or "
            "give a game of your own the method `thoughts`."
        )
    return game


def markers_of(game: Game) -> Focus | None:
    return game.focus() if isinstance(game, HasMarkers) else None


def game_verdicts(game: Game, records: Sequence[Record]) -> dict[str, Verdict]:
    return game.verdicts(records) if isinstance(game, HasVerdicts) else {}
