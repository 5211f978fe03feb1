"""The models in memory. Each is loaded when a step first needs it, and dropped after the last."""

import gc
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from selfrec.core.atomic import writing_to
from selfrec.core.errors import UsageError
from selfrec.models.model import HookedModel
from selfrec.studies.catalogue import Model
from selfrec.studies.organism.training import kind_of, organism
from selfrec.studies.registration import WORKINGS, locked


class Shelf:
    def __init__(
        self, folder: Path, organisms: Mapping[str, str], given: Mapping[str, HookedModel]
    ) -> None:
        self.folder, self.organisms, self.given = folder, organisms, given
        self._uses: Counter[Model] = Counter()
        self._held: dict[Model, HookedModel] = {}
        self._refusals: dict[Model, str] = {}

    def reserve(self, models: Iterable[Model]) -> None:
        self._uses.update(models)

    def release(self, models: Iterable[Model]) -> None:
        self._uses.subtract(models)
        if unused := [model for model in self._held if self._uses[model] <= 0]:
            for model in unused:
                del self._held[model]
            gc.collect()  # A bridge and its hooks refer to each other.
            torch.cuda.empty_cache()

    def get(self, model: Model) -> HookedModel:
        if model in self._refusals:
            raise UsageError(self._refusals[model])
        if model not in self._held:
            try:
                self._held[model] = self._load(model)
            except UsageError as error:
                self._refusals[model] = str(error)
                raise
        return self._held[model]

    def _load(self, model: Model) -> HookedModel:
        if model.organism:
            recipe = model.organism
            loaded = model.loading.load(folder := self._trained(model, recipe.model_dump()))
            if loaded.record().organism != kind_of(recipe.keyed, recipe.sibling):
                raise UsageError(f"{folder} holds another model than that organism. Move it.")
            return loaded
        loaded = model.loading.load(self.given.get(model.name, model.name), **model.choices)
        if loaded.revision != model.revision:
            raise UsageError(f"{model.name} has changed since the plan was checked.")
        return loaded

    def _trained(self, model: Model, recipe: dict) -> Path:
        name = self.organisms[model.revision]
        folder, draft = self.folder / name, self.folder / WORKINGS / "training" / name
        with locked(self.folder, f"organism-{name}"):
            if not (folder / "config.json").exists():
                shutil.rmtree(draft, ignore_errors=True)  # A killed process may have left one.
                organism(draft, **recipe)
                with writing_to(folder):
                    draft.replace(folder)
        return folder
