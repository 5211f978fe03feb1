"""The models and files that a plan names, found and fingerprinted without loading any weights."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from selfrec.core.errors import UsageError, first_line
from selfrec.core.files import binary_format
from selfrec.core.layers import Layer
from selfrec.core.recipes import Recipe
from selfrec.core.seeds import digest
from selfrec.models.loading import Loading
from selfrec.models.loading.files import hub_options, is_folder
from selfrec.models.model import HookedModel
from selfrec.studies.organism.training import SHAPE
from selfrec.studies.plan import Plan
from selfrec.studies.spec import OrganismRecipe
from selfrec.studies.tables import naming

ORGANISM = "organism:"
_ORGANISM_WORDS = 1000
_FOLDERS = ("adapter", "tokenizer")


@dataclass(frozen=True)
class Size:
    blocks: int
    width: int
    parameters: float
    """About how many each token is multiplied by, for an estimate of time."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Size":
        blocks, width = config["num_hidden_layers"], config["hidden_size"]
        inner = config.get("intermediate_size")
        mlp = 3 * inner if isinstance(inner, int) else 8 * width
        return cls(blocks, width, width * (blocks * (3 * width + mlp) + config["vocab_size"]))


@dataclass(frozen=True, eq=False)
class Model:
    """A local model that is not loaded yet. The catalogue makes one object for each."""

    name: str
    revision: str
    size: Size
    loading: Loading
    parts: dict[str, Any] = field(default_factory=dict)
    """Its revision, adapter, tokenizer and chat template."""
    organism: OrganismRecipe | None = None
    has_adapter: bool = False
    in_memory: HookedModel | None = None
    """If the caller has loaded it."""

    @property
    def layers(self) -> list[Layer]:
        return ["embed", *range(self.size.blocks)]

    @property
    def identity(self) -> str:
        return f"{self.revision} {self.loading.dtype or 'float32'}"


@dataclass(frozen=True)
class Local:
    """A file or a folder on this machine."""

    path: Path
    fingerprint: str
    is_model: bool


class Catalogue:
    """`pins` are the commits that the study began with, and `loaded` are models in memory."""

    def __init__(
        self, plan: Plan, pins: Mapping[str, str], loaded: Mapping[str, HookedModel]
    ) -> None:
        self.plan, self.loaded = plan, loaded
        self.expected = {self._place(n): r for n, r in plan.options.revisions.items()}
        self.pins = {**pins, **{n: r for n, r in self.expected.items() if not is_folder(n)}}
        """The commit of each Hub model that is named without a revision."""
        self.local: dict[tuple[str, str], Local] = {}
        """By the key and the value that name it in the plan."""
        self.taught: dict[str, Model] = {}
        """By revision, those that the study will teach."""
        self._models: dict[str, Model] = {}

    @property
    def organisms(self) -> list[Model]:
        return [model for model in self._models.values() if model.organism]

    def model(self, key: str, given: str, loading: Loading, parts: Mapping[str, str]) -> Model:
        if given in self.taught:
            return self.taught[given]
        with naming(f"{key} = {given!r:.200}"):
            if (known := repr([given, loading, parts])) not in self._models:
                self._models[known] = self._find(given, replace(loading, pins=self.pins), parts)
        model = self._models[known]
        if is_folder(model.name) and not model.organism and (key, given) not in self.local:
            self.local[key, given] = self.local["", model.name]
        return model

    def file(self, key: str, given: str) -> str:
        """The whole path of a file or a run that the plan names, noted for the bundle."""
        path = self.plan.folder / Path(given).expanduser()
        if (key, given) not in self.local:
            with naming(key):
                self.local[key, given] = Local(path.resolve(), _fingerprint(path), is_model=False)
        return str(path)

    def _find(self, given: str, loading: Loading, parts: Mapping[str, str]) -> Model:
        if given.startswith(ORGANISM):
            return self._organism(given.removeprefix(ORGANISM), loading, parts)
        if model := self.loaded.get(given):
            if is_folder(given):
                self.local["", given] = Local(Path(given), model.revision, is_model=True)
            size = _size(model.bridge.original_model.config)
            return Model(given, model.revision, size, loading, in_memory=model)
        placed = {key: self._place(v) for key, v in parts.items() if key in _FOLDERS}
        name, options = self._place(given), {**parts, **placed}
        recipe = loading.recipe(name, **options)
        for files in recipe.files:
            if not is_folder(files.name):
                if files.name in (name, *placed.values()) and "revision" not in parts:
                    self.pins.setdefault(files.name, files.revision)
                continue
            if self.expected.get(files.name, files.revision) != files.revision:
                raise UsageError(f"{files.name} holds other files than [revisions] names.")
            self.local["", files.name] = Local(Path(files.name), files.revision, is_model=True)
        for key, place in placed.items():
            if found := self.local.get(("", place)):
                self.local[key, parts[key]] = found
        size, has_adapter = _size(_config(recipe, loading)), bool(recipe.adapter)
        return Model(name, recipe.revision, size, loading, options, has_adapter=has_adapter)

    def _organism(self, name: str, loading: Loading, parts: Mapping[str, str]) -> Model:
        if name not in self.plan.organisms:
            raise UsageError(f"There is no table [organisms.{name}] that says how to train it.")
        if parts:
            raise UsageError(f"An organism takes no `{min(parts)}`.")
        organism = self.plan.organisms[name]
        # By its recipe, since training need not give the same bits on another machine.
        revision = digest([organism.model_dump(), loading.quantize])
        size = Size.of({**SHAPE, "vocab_size": _ORGANISM_WORDS})
        return Model(name, revision, size, loading, organism=organism)

    def _place(self, name: str) -> str:
        """A folder by its whole path, looked for beside the plan first. Other names stay."""
        for start in (self.plan.folder, Path()):
            if name and is_folder(folder := start / Path(name).expanduser()):
                return str(folder.resolve())
        return name


def _fingerprint(path: Path) -> str:
    if path.is_dir():
        return digest(path.name)
    binary_format(path)  # Refuses what is missing or too large.
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _config(recipe: Recipe, loading: Loading) -> Any:
    import transformers  # Late, as it takes seconds.

    weights = recipe.weights
    if is_folder(weights.name) and not any(Path(weights.name).glob("*.safetensors")):
        raise UsageError(f"{weights.name} has no safetensors weights, and we read no pickle.")
    try:
        return transformers.AutoConfig.from_pretrained(
            weights.name, trust_remote_code=loading.trust_remote_code, **hub_options(weights)
        )
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(f"Cannot read its config: {first_line(error)}") from None


def _size(config: Any) -> Size:
    text = config.get_text_config()
    needed = "num_hidden_layers", "hidden_size", "vocab_size"
    if not all(isinstance(getattr(text, name, None), int) for name in needed):
        raise UsageError("Its config is not that of a causal language model.")
    return Size.of({name: getattr(text, name, None) for name in (*needed, "intermediate_size")})
