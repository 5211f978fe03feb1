"""The options of `intention`."""

from typing import Literal

from pydantic import Field

from selfrec.core.spec import Spec

Push = Literal["intention", "placebo"]


class IntentionSpec(Spec):
    push: Push = "intention"
    """intention, or placebo: an exact null, in which the tested push is a placebo too."""
    push_layer: int | None = Field(None, ge=0)
    """The block after which the push is added. [default: a fifth of the way up]"""
    read_layer: int | None = Field(None, ge=1)
    """The block after which the shown word is read. [default: just under half way up]"""
    strength: float = Field(0.1, gt=0, le=10)
    """The push's length, as a share of the stream's."""
    games: int | None = Field(None, ge=5)
    """At most this many are tested. [default: half the run]"""
    traced: int = Field(16, ge=0)
    """On this many of them, heads are patched and the spoken answer is read."""
    seed: int = 0
    """Decides the halves and the candidates."""
