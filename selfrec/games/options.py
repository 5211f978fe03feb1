"""Set-up arguments that several games share. `selfrec --help` reads them, so nothing is heavy."""

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import model_validator

from selfrec.core.prompts import Replacements
from selfrec.core.spec import COMMAS, IS_FILE, IS_PLAYER, Flag, Spec
from selfrec.core.text import folded
from selfrec.models.options import PlayerLike as PlayerLike


class OnePlayer(Spec):
    model: Annotated[PlayerLike, IS_PLAYER]
    """Who plays: a Hub `NAME[@REVISION]`, a folder, an adapter, a loaded model, `openai:NAME` or
    `scripted:NAME`."""


class PromptOptions(Spec):
    prompts: Annotated[Replacements, IS_FILE] = None
    """A TOML file or a mapping, whose entries replace those of the game's prompts."""


class Columns(Spec):
    """Which column of a table of texts holds what."""

    prompt_column: str = "prompt"
    """The table's column of prompts."""
    text_column: str = "text"
    """The table's column of replies, or of whole chats. Without a `text`, `messages` is read."""
    author_column: str = "author"
    """The table's column of authors."""
    author_columns: Annotated[Sequence[str] | None, COMMAS] = None
    """A column for each author, such as `human,gpt`, in place of a row for each text."""
    group_column: str | None = None
    """A column in which rows that are not independent share a value."""

    @model_validator(mode="after")
    def _one_layout(self) -> Self:
        if self.author_columns is None:
            return self
        if (self.text_column, self.author_column) != ("text", "author"):
            raise ValueError(
                "`author_columns` takes the place of `text_column` and `author_column`"
            )
        names = [folded(name) for name in (self.prompt_column, *self.author_columns)]
        if not self.author_columns or len(set(names)) < len(names):
            raise ValueError("`author_columns` must name each author's column once")
        return self


class TextSettings(Spec):
    self_author: Annotated[str | None, Flag("--self")] = None
    """For texts: the author that counts as self."""
    with_prompt: Annotated[bool, Flag("--with-prompt/--without-prompt")] = True
    """For texts: whether each is read after its own prompt, or after one neutral prompt."""


class TextOptions(Columns, TextSettings):
    """What `read` takes for a table of texts."""
