"""The options of `intention`."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from selfrec.analyses.base import ReaderOptions
from selfrec.analyses.causal.spec import LEAST_TEST_GROUPS
from selfrec.core.errors import UsageError
from selfrec.core.layers import Layer, choose_layers
from selfrec.models.options import BatchOptions


class IntentionSpec(BatchOptions, ReaderOptions):
    push: Literal["intention", "placebo"] = "intention"
    """`intention`, or `placebo`: an exact null, in which the tested push is a placebo too."""
    push_layer: int | None = Field(default=None, ge=0)
    """The block after which the push is added. By default, a fifth of the way up."""
    read_layer: int | None = Field(default=None, ge=1)
    """The block after which the shown word is read, which the run must have kept. By default, just
    under half way up."""
    strength: float = Field(default=0.1, gt=0, le=10)
    """The push's length, as a share of the stream's."""
    games: int | None = Field(default=None, ge=LEAST_TEST_GROUPS)
    """At most this many are tested. By default, half the run."""
    traced: int = Field(default=16, ge=0)
    """On this many of them, heads are patched and the spoken answer is read."""
    seed: int = 0
    """Decides the halves and the candidates."""

    def blocks_between(self, blocks: int, kept: Sequence[Layer]) -> range:
        """The blocks after the push, up to the one that is read."""
        push = blocks // 5 if self.push_layer is None else self.push_layer
        read = max(push + 1, blocks // 2 - 1) if self.read_layer is None else self.read_layer
        if not push < read < blocks:
            raise UsageError(
                f"`read_layer` must be a later block than `push_layer`, of 0 to {blocks - 1}. "
                f"They are {read} and {push}."
            )
        choose_layers([read], kept)
        return range(push + 1, read + 1)
