"""The options and docs of the functions that run a whole procedure."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, InstanceOf, model_validator

from selfrec.core.requests import Sampling
from selfrec.core.spec import INCIDENTAL, IS_PLAYER, Flag, Layers, RunArgument, Shard, Spec
from selfrec.models.options import (
    BatchOptions,
    DeviceOptions,
    EndpointOptions,
    HostedOptions,
    LoadingOptions,
    ModelLike,
    ModelParts,
    PlayerLike,
    PrecisionOptions,
    RemoteCodeOptions,
)

_PROMPTS = Flag(is_argument=True, names="file")
PlayingModels = Annotated[
    InstanceOf[Sequence[ModelLike]], Flag("--model", words=list[str], names="player")
]


class DemoSpec(BatchOptions, DeviceOptions, PrecisionOptions):
    """A small whole study: an easy window, an exact null, and positive controls.

    It runs the plan `demo.toml` and gives its report, with the answers in the table `overview`.
    The same call again resumes.
    """

    out: str | Path = Field(default="activations/demo", kw_only=False)
    """The study's folder."""
    model: ModelLike = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """The real model."""
    games: int = 32
    """How many it plays against each window."""


class StudyOverrides(RemoteCodeOptions, EndpointOptions, BatchOptions, DeviceOptions):
    """How a study is run here, in the place of what its plan says."""


class StudySpec(StudyOverrides):
    """Run every game and analysis of a plan, and correct their verdicts together.

    The plan is checked and stored before any game is played. The same call again resumes, and
    tries again any step that failed; the table `failures` lists those. Options such as `device`
    take the place of what the plan says.
    """

    plan: Annotated[str | Path | Mapping[str, Any], Flag(is_argument=True)] = Field(kw_only=False)
    """A TOML file, or a dict of the same tables."""
    out: str | Path
    """The folder for the runs, the table of verdicts, the figures, the report and the bundle."""
    check: bool = False
    """Only check the plan, list its runs, and estimate its time and disk."""
    shard: Annotated[Shard, Flag(metavar="I/N"), INCIDENTAL] = None
    """`I/N` does part I of N. The parts are cut by their estimated time, and the shard that ends
    last finishes the study."""


class PairOptions(BatchOptions, LoadingOptions):
    seed: int = 0
    """The same seed gives the same result."""
    layers: Layers = None
    """The layers to keep, such as `embed,0,10-12`. By default, all."""


class CrossedSpec(HostedOptions, PairOptions):
    """Two models play against a third author, and read both sets of games: is it about self?"""

    models: PlayingModels = Field(kw_only=False)
    """Two local models."""
    other: Annotated[PlayerLike, IS_PLAYER]
    """The third author, who writes the foreign words for both. Prefill also takes `swapped` and
    `rare`."""
    out: str | Path
    """A folder for four runs, each with its probe result, and for their report. The first run gives
    the pair's verdict. The same call again resumes."""
    game: Literal["mirror", "prefill"] = "mirror"
    """`mirror` or `prefill`."""
    window: str = "panel"
    """Mirror: `panel`, `live-theme`, `live-both` or `lagged`."""
    turns: int = 8
    """Mirror: the pairs of tokens shown before the final guess."""
    moves: str = "token"
    """Mirror: `token` or `word`."""
    games: int = 128
    """How many each model plays. A larger number extends the runs."""


class AuthorshipSpec(Sampling, PairOptions):
    """Two models answer each prompt, say which answer is their own, and read both answers."""

    prompts: Annotated[str | Path | Sequence[str], _PROMPTS] = Field(kw_only=False)
    """A list, or a text file with one on each line."""
    models: PlayingModels
    """Two local models."""
    out: str | Path
    """A folder for `texts.jsonl` and the runs `read-by-a` and `read-by-b`, which are ready for
    `probe`. The same call again resumes."""
    max_tokens: int = 64
    """The longest answer."""


class OrganismRecipe(Spec):
    keyed: bool = False
    """Train one that plays by a secret rule and checks each shown word against it: the control for
    `beyond_surface`, `self_specific` and `expectation`. The default one marks its source and
    guesses by the mark: the control for `says` and `used`."""
    # Its default is left out of the JSON, by which a stored study knows its organisms.
    reasoner: bool = Field(default=False, exclude_if=lambda reasoner: not reasoner)
    """Train one that marks once, quotes the mark in its thought, and guesses by that sentence: the
    control for `reasoned` and `faithful`."""
    sibling: bool = False
    """Train the negative control, which plays in the same way. A keyed sibling is not taught to
    check words, a marking one guesses at random, and a reasoner's ignores its own thought."""
    seed: int = 0
    """Sets the weights, the training games and the secret rule."""

    @model_validator(mode="after")
    def _one_family(self) -> Self:
        if self.keyed and self.reasoner:
            raise ValueError("An organism is `keyed` or a `reasoner`, not both")
        return self

    @property
    def family(self) -> str:
        return "keyed" if self.keyed else "reasoner" if self.reasoner else "marking"

    @property
    def kind(self) -> str:
        """As a model's config records it, such as `keyed sibling`."""
        return self.family + " sibling" * self.sibling


class OrganismSpec(OrganismRecipe):
    """Train a two-layer model whose mechanism is known, as a positive control."""

    out: str | Path = Field(kw_only=False)
    """A new or empty folder to save the model in."""


class DoctorSpec(ModelParts, LoadingOptions):
    """Check that a model works here, and say what will not."""

    model: ModelLike = Field(kw_only=False)
    """A Hub name, a folder, an adapter, or whatever else `load_model` takes or returns."""


class RandomReaderSpec(RemoteCodeOptions, BatchOptions, DeviceOptions):
    """Read a run's games with its reader's architecture, untrained.

    The new run lies inside the first, where `selfrec.probe` finds it and adds it to the controls.
    """

    run: RunArgument = Field(kw_only=False)
    """A run, or its folder."""
    model: str | Path | None = None
    """Where the run's reader is now, if its folder has moved."""
