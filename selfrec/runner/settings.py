"""The keywords that `play` and `read` hand on to a game, typed so that an editor can offer them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, TypedDict

from selfrec.core.prompts import Replacements
from selfrec.games.mirror.tokens import MarkerRule
from selfrec.games.mirror.windows import Window, WindowView
from selfrec.models.options import PlayerLike


class TableOptions(TypedDict, total=False):
    """How to read a table of texts."""

    self_author: str | None
    prompt_column: str
    text_column: str
    author_column: str
    author_columns: Sequence[str] | str | None
    group_column: str | None


class GameSettings(TableOptions, total=False):
    """Each game checks its own, and holds their defaults. `play` describes them."""

    model: PlayerLike | Sequence[PlayerLike]
    moves: Literal["token", "word", "guided", "free"]
    temperature: float
    max_tokens: int | None
    reasoning: Literal["none", "prompted", "native"] | bool
    prompts: Replacements
    rounds: int
    dose: float | None
    seats: Mapping[str, PlayerLike]

    # Mirror.
    window: str | Window | Callable[[WindowView], str]
    turns: int
    window_model: PlayerLike | None
    window_lists: str | Path | None
    pool: str | Path | None
    lag: int | None
    twin_own_assignment: bool
    told_copy: bool
    reasoning_sites: bool
    plant: str | None
    plant_in: Literal["mirror", "window"]
    plant_turn: int | Literal["random"]
    marker_rule: MarkerRule | None

    # Impostor.
    impostor: PlayerLike
    impostor_prompt: Literal["impostor", "twin"]
    pass_for: str
    judge: PlayerLike | None
    thinking_tokens: int

    # Categories.
    info: Literal["blind", "feedback", "open", "open+feedback"]
    history: int
    listing: Literal["own-first", "by-seat", "hidden"]
    numbered: bool
    change_mind: bool
    check_validity: bool
    tell_unchecked: int | None
    categories: str | Path | Iterable[str]

    # Prefill.
    other: PlayerLike
    questions: str | Path | Sequence[str] | None

    # Lineup.
    source: str | Path
    ask: Sequence[Literal["pair", "single"]] | str
    whole_texts: bool


class FileOptions(TableOptions, total=False):
    """`read` describes them."""

    with_prompt: bool
    prompts: Replacements
