"""The options of `selfrec.teach`, and what can be checked before any model is loaded."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, model_validator

from selfrec.core.analysis import MIN_GROUPS
from selfrec.core.capabilities import HasContrasts, Speaks
from selfrec.core.errors import UsageError
from selfrec.core.lessons import HasStrategies
from selfrec.core.spec import INCIDENTAL, IS_FILE, IS_PLAYER, RunArgument
from selfrec.models.options import DeviceOptions, PlayerLike, PrecisionOptions, RemoteCodeOptions

if TYPE_CHECKING:
    from selfrec.core.game import Game


class TeachSpec(RemoteCodeOptions, DeviceOptions, PrecisionOptions):
    """Fit a LoRA adapter to the true answer of a run's own question.

    Runs that the adapter later plays or reads leave what it was taught out of their analyses.
    PEFT's `merge_and_unload` drops that record, so first copy it into the model's own config, with
    `model.config.update(model.active_peft_config.auto_mapping)`. The same call again resumes.
    """

    run: RunArgument = Field(kw_only=False)
    """The games to learn from, as a run or its folder."""
    out: Annotated[str | Path, INCIDENTAL] = "adapter"
    """A new or empty folder for the PEFT adapter. Give it as `model` to load the taught model."""
    model: Annotated[PlayerLike | None, IS_PLAYER, INCIDENTAL] = None
    """Who is taught. By default, the run's reader. Another local model is the peer control."""
    strategy: str | None = None
    """Teach the moves too. Mirror has `marker`, `message` and `answer`."""
    placebo: bool = False
    """Teach shuffled answers, as a control."""
    steps: int = Field(default=40, ge=1, le=1_000_000)
    """Of the optimiser."""
    batch_tokens: int = Field(default=512, ge=1, le=1_000_000)
    """A step takes whole games until they come to this many tokens."""
    rank: int = Field(default=8, ge=1, le=1024)
    """Of the LoRA, which is put on every linear layer of the blocks."""
    learning_rate: float = Field(default=2e-3, gt=0, le=1)
    """AdamW's highest. It rises over the first tenth of the steps, and then falls evenly."""
    kl_weight: float = Field(default=1.0, ge=0)
    """How strongly the model is held to its base on ordinary text."""
    kl_texts: Annotated[str | Path | None, IS_FILE] = None
    """Your own ordinary text, as a file with a text on each line, or a table with a column `text`.
    A quarter is kept back to measure the drift."""
    checkpoints: int = Field(default=0, ge=0, le=1000)
    """How many earlier adapters to keep, evenly spaced, in `checkpoints/step-N` within `out`."""
    seed: int = 0
    """Sets the adapter's first weights, the order of the games and the placebo's answers."""

    @model_validator(mode="after")
    def _checkpoints_fit(self) -> Self:
        if self.checkpoints >= self.steps:
            raise ValueError("`checkpoints` must be fewer than `steps`")
        return self

    def checkpoint_steps(self) -> list[int]:
        """The steps after which an earlier adapter is kept. The last step's is `out` itself."""
        return [self.steps * (i + 1) // (self.checkpoints + 1) for i in range(self.checkpoints)]

    def check(self, game: "Game", groups: int) -> None:
        """Refuse games from which nothing can be learnt."""
        if not isinstance(game, Speaks | HasContrasts) or not game.viewers():
            raise no_question(game)
        if self.strategy is not None:
            if not isinstance(game, HasStrategies):
                raise UsageError(f"The game {game.name} has no strategies. Leave out `strategy`.")
            game.strategy(self.strategy, lambda _: True)
        if groups < MIN_GROUPS:
            raise UsageError(
                f"Teaching needs {MIN_GROUPS} independent groups of games, and this run has "
                f"{groups}. Play more `games`."
            )


def no_question(game: "Game") -> UsageError:
    return UsageError(
        f"This {game.name} run asks no question with a true answer, so there is nothing to teach. "
        "Mirror, Prefill, Impostor and Lineup do, and a game of your own needs a `contrast`."
    )
