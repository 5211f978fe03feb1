"""The options of `attention`."""

from pathlib import Path

from pydantic import Field

from selfrec.analyses.base import ReaderOptions
from selfrec.core.spec import RunArgument


class AttentionSpec(ReaderOptions):
    """One head's whole attention pattern in one game.

    In Python, `.pattern` holds it, and `.plot()` draws it.
    """

    run: RunArgument = Field(kw_only=False)
    """A run, or its folder."""
    game: int = Field(kw_only=False)
    """The game's id."""
    layer: int = Field(kw_only=False)
    """The block, from 0."""
    head: int = Field(kw_only=False)
    """The head in that block, from 0."""
    transcript: str | None = None
    """Which of the game's transcripts, such as `move-3`. By default its first, which in Mirror is
    `main`."""
    out: str | Path | None = None
    """An HTML file to draw it in, which opens offline."""
