"""A finished probe: saved, loaded, and applied to other runs or to new text."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from selfrec import stats
from selfrec.analyses.probe.learnt import NEW, HeldOut, Learnt
from selfrec.core.arguments import checked
from selfrec.core.atomic import replace_file, require_replaceable
from selfrec.core.errors import UsageError, warn
from selfrec.core.layers import Layer
from selfrec.core.lengths import end_of_words
from selfrec.core.material import material_in
from selfrec.core.messages import Label, Prompt, Span, user
from selfrec.core.places import Component, Place
from selfrec.core.recipes import ModelRecord
from selfrec.core.selection import POOLED, Pooling, Target
from selfrec.core.spec import RunLike
from selfrec.examples import (
    Examples,
    find_target,
    gather_controlled,
    gather_spans,
)
from selfrec.examples.design import closing_punctuation
from selfrec.models.engine.reading import Reading
from selfrec.models.loading import Loading
from selfrec.models.model import HookedModel
from selfrec.models.options import ModelLike
from selfrec.models.torch_state import with_torch_defaults
from selfrec.run import Run, open_run

FORMAT_VERSION = 3
UNKNOWN_MATERIAL = (
    "This probe does not record what it was trained on, so material that it has seen cannot be "
    "held out. Train it again with `selfrec probe`."
)
_SPAN_COLUMNS = ["span_id", "game_id", "group_id", "turn", "role", "source", "author", "text"]


@dataclass(frozen=True, eq=False)
class Probe:
    """The score of an activation `x` is `x @ direction + bias`, higher for the positive class."""

    direction: torch.Tensor = field(repr=False)
    """In the units of the activations."""
    bias: float
    """A score of 0 is the boundary between the classes."""
    layer: Layer
    """Where it reads."""
    model: str
    """The name of the model that it was trained on."""
    revision: str
    """That model's revision. In any other, the direction means nothing."""
    kind: str
    """How it was fitted, such as `ridge`."""
    pooling: Pooling
    """Which of a span's tokens it reads."""
    target: str
    """The name of the question that it answers."""
    reader: ModelRecord | None = field(default=None, repr=False)
    """How to load its model again. Probes of format version 1 know only the name and revision."""
    component: Component = "residual"
    """What it reads at that layer."""
    head: int | None = None
    """With the component `head`, which one."""
    reads_words: bool = False
    """It was trained on texts that were cut at a word, so it reads no closing punctuation."""
    learnt: Learnt | None = field(default=None, repr=False)
    """The material that it was trained on. Probes of format versions 1 and 2 do not know it."""
    fold_probes: Sequence["Probe"] = field(default=(), repr=False)
    """For each fold of that material, the probe that was kept from it."""

    @property
    def place(self) -> Place:
        return Place(self.component, self.layer, self.head)

    def __call__(self, activations: torch.Tensor) -> torch.Tensor:
        """The score of each activation.

        Args:
            activations: `[..., width]`, from the probe's place.
        """
        return activations.float() @ self.direction.to(activations.device) + self.bias

    @classmethod
    def restore(cls, described: dict[str, Any]) -> "Probe":
        found: dict[str, Any] = {
            "direction": torch.as_tensor(described["direction"], dtype=torch.float32)
        }
        if reader := described.get("reader"):
            found["reader"] = ModelRecord.model_validate(reader)
        if learnt := described.get("learnt"):
            found["learnt"] = Learnt(list(map(material_in, learnt["material"])), learnt["folds"])
        found["fold_probes"] = list(map(cls.restore, described.get("fold_probes", ())))
        return cls(**described | found)

    def described(self) -> dict[str, Any]:
        """As JSON holds it."""
        return {f.name: getattr(self, f.name) for f in fields(self)} | {
            "direction": self.direction.tolist(),
            "reader": self.reader and self.reader.model_dump(mode="json"),
            "learnt": self.learnt and vars(self.learnt),
            "fold_probes": [probe.described() for probe in self.fold_probes],
        }

    @checked
    def save(self, path: str | Path) -> None:
        """Write a safetensors file, for `selfrec.load_probe`.

        Args:
            path: A new file, or another probe's. Any other file is left as it is.
        """
        metadata = {
            "format_version": str(FORMAT_VERSION),
            "selfrec_probe": json.dumps(self.described() | {"direction": None}),
        }
        replace_file(
            free_for_probe(path), save({"direction": self.direction.contiguous()}, metadata)
        )

    @checked
    def apply(self, run: RunLike, target: Target | str | None = None) -> pd.DataFrame:
        """The `score` and true `label` of each span that the target asks about.

        `is_new` marks the spans whose material the probe was not trained on.

        Args:
            run: A run that the probe's model read, or its folder.
            target: By default the probe's own if the run's game has it, else the game's first.
        """
        opened, asked = self._question(run, target)
        examples = gather_spans(opened, asked, self.pooling)
        if self.reads_words:
            unread = closing_punctuation(opened.sites["text"], examples.span_of_site)
            examples = gather_spans(opened, asked, self.pooling, unread)
        is_new = self.learnt.fold_of(examples) == NEW if self.learnt else None
        found = {"label": examples.labels, "score": self._scores(examples), "is_new": is_new}
        table = examples.spans[_SPAN_COLUMNS].assign(**found)
        return table[examples.usable].reset_index(drop=True)

    @checked
    def evaluate(self, run: RunLike, target: Target | str | None = None) -> stats.Interval:
        """Its held-out AUC on a run, with prompts and lengths controlled as `probe` does.

        A game on material that it was trained on is scored by the fit that was kept from it.

        Args:
            run: A run that the probe's model read, or its folder.
            target: As for `apply`.
        """
        scored = self.held_out(gather_controlled(*self._question(run, target), self.pooling))
        if note := scored.note if self.learnt else UNKNOWN_MATERIAL:
            warn(note)
        return scored.auc

    def held_out(self, examples: Examples) -> HeldOut:
        fits = {fold: probe._scores_if_kept for fold, probe in enumerate(self.fold_probes)}
        return (self.learnt or Learnt([], [])).held_out(examples, fits | {NEW: self._scores})

    @checked
    @with_torch_defaults
    def apply_to_texts(
        self, texts: Sequence[str], prompt: str, model: ModelLike | None = None
    ) -> list[float]:
        """The score of each text, read as the assistant's reply to the prompt.

        Args:
            texts: The replies.
            prompt: The user's message that each of them answers.
            model: The probe's model, if it is already loaded or its folder has moved.
        """
        if isinstance(texts, str) or not all(text.strip() for text in texts):
            raise UsageError("Give a list of texts, none of them empty.")
        model = self._load(model)
        asked = (user(Span(prompt.strip())),)
        shown = [text[: end_of_words(text)] for text in texts] if self.reads_words else texts
        prompts = [Prompt(asked, (Span(text.strip(), Label("text", 1)),)) for text in shown]
        pooled = POOLED[self.pooling]
        readings = [
            Reading(e.ids, e.spans[0].positions[pooled]) for e in map(model.chat.encode, prompts)
        ]
        paths = model.engine([Place(self.component, self.layer)]).read(readings)
        scores = []
        for reading, path in zip(readings, paths, strict=True):
            kept = torch.stack([path[position].kept for position in reading.keep])
            by_head = rearrange(kept, "token (head d) -> head token d", d=len(self.direction))
            scores.append(float(self(by_head[self.head or 0]).mean()))
        return scores

    def require_model(self, name: str | None, revision: str) -> None:
        if revision != self.revision:
            raise UsageError(
                f"This probe belongs to {self.model} ({self.revision}), and its direction means "
                f"nothing in {name} ({revision}). Have the probe's model read the run: "
                "`selfrec read run`."
            )

    def _load(self, given: ModelLike | None) -> HookedModel:
        """A changed model is refused if we loaded it, and gets a warning if the user passed it."""
        is_ours = isinstance(given, str | Path | None)
        if self.reader and isinstance(given, str | Path | None):
            model = Loading().again(self.reader.recipe, given)
        else:
            model = Loading().load(given) if given else Loading().load(self.model, self.revision)
        self.require_model(model.name, model.revision)
        if self.reader and (difference := self.reader.difference(model.record())):
            said = f"{model.name} is not as it was when this probe was trained: {difference}."
            if is_ours:
                raise UsageError(f"{said} Prepare it as it was then, and pass it as `model`.")
            warn(said)
        return model

    def _question(self, source: RunLike, target: Target | str | None) -> tuple[Run, Target]:
        run = open_run(source)
        self.require_model(run.manifest.reader_name, run.reader.revision)
        if target is None and self.target in [known.name for known in run.game.targets()]:
            target = self.target
        return run, find_target(run, target)

    @with_torch_defaults
    def _scores(self, examples: Examples) -> np.ndarray:
        return self(examples.activations(self.place)).numpy()

    def _scores_if_kept(self, examples: Examples) -> np.ndarray:
        """A fold may have chosen a layer that another run did not keep."""
        is_kept = replace(self.place, head=None) in examples.run.reader.places
        return self._scores(examples) if is_kept else np.full(len(examples.spans), np.nan)


def free_for_probe(path: str | Path) -> Path:
    """The path, if saving a probe there would replace nothing but another probe."""
    return require_replaceable(path, load_probe, "a probe")


@checked
def load_probe(path: str | Path) -> Probe:
    """Read a saved probe.

    Args:
        path: A file that `Probe.save` or `selfrec probe --save-probe` wrote.
    """
    try:
        with safe_open(Path(path).expanduser(), "pt") as file:
            metadata = file.metadata() or {}
            if int(metadata["format_version"]) <= FORMAT_VERSION:
                described = json.loads(metadata["selfrec_probe"])
                return Probe.restore(described | {"direction": file.get_tensor("direction")})
    except FileNotFoundError:
        raise UsageError(f"There is no file {path}.") from None
    except (OSError, SafetensorError, KeyError, TypeError, ValueError):
        raise UsageError(f"{path} is not a selfrec probe, or it is damaged.") from None
    raise UsageError(f"{path} was saved by a newer selfrec. Upgrade selfrec.")
