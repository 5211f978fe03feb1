"""A model's files: finding them on the Hub or in a folder, pinning what they hold, and saving."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import xxhash
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HFValidationError
from huggingface_hub.file_download import repo_folder_name
from safetensors import safe_open

from selfrec.core.errors import UsageError
from selfrec.core.recipes import Files

MODEL, ADAPTER, TOKENIZER = "config.json", "adapter_config.json", "tokenizer_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_HASHED = ("*.safetensors", "*.json", "*.jinja", "*.model", "merges.txt")

Pins = Mapping[str, str]
"""A Hub name to the commit to use, where no revision is named."""


def find_files(
    given: str | Path, kinds: tuple[str, ...], revision: str | None = None, pins: Pins | None = None
) -> tuple[Files, str]:
    """The files that `name`, `name@revision` or a folder means, and which of `kinds` they are."""
    if is_folder(given):
        folder = Path(given).expanduser().resolve()
        if not (kind := next((kind for kind in kinds if (folder / kind).exists()), None)):
            raise UsageError(f"{given} has no {kinds[0]}, so it is not the right folder.")
        return Files(name=str(folder), revision=fingerprint(folder)), kind
    name, _, named = str(given).partition("@")
    if named and is_folder(name):
        raise UsageError(f"{name} is a folder, which has no revisions. Leave out @{named}.")
    if named and revision and named != revision:
        raise UsageError(f"{given} names one revision, and `revision` another: {revision}.")
    revision = named or revision or (pins or {}).get(name)
    for kind in kinds:
        try:
            # One file, not a snapshot: offline, only what transformers fetched is there.
            path = Path(hf_hub_download(name, kind, revision=revision))
        except EntryNotFoundError:
            continue
        except (OSError, HFValidationError):
            break
        return Files(name=name, revision=path.parent.name), kind
    at = f" at the revision {revision!r}" if revision else ""
    raise UsageError(
        f"The model {name!r} is neither a folder nor a model that the Hugging Face Hub would give "
        f"us{at}. Check the name and the network; a gated model needs `hf auth login`."
    )


def find_model(given: str | Path, revision: str | None, pins: Pins) -> tuple[Files, str]:
    """Files with an adapter count as the adapter: weights beside it may have it merged in."""
    found, _ = find_files(given, (MODEL, ADAPTER), revision, pins)
    return found, ADAPTER if path_of(found, ADAPTER) else MODEL


def is_folder(name: str | Path) -> bool:
    return bool(name) and Path(name).expanduser().is_dir()


def hub_options(files: Files) -> dict[str, str]:
    """The arguments that make transformers or PEFT load exactly these files."""
    return {} if is_folder(files.name) else {"revision": files.revision}


def path_of(files: Files, name: str) -> Path | None:
    """The path of one of these files, which is downloaded if need be. None if there is none."""
    if is_folder(files.name):
        return path if (path := Path(files.name, name)).exists() else None
    try:
        return Path(hf_hub_download(files.name, name, revision=files.revision))
    except (OSError, EntryNotFoundError):
        return None


def copies_of(name: str) -> list[Path]:
    """The folder of this name, or each commit of it that was ever downloaded, main's first."""
    if is_folder(name):
        folders = [Path(name).expanduser()]
    else:
        try:
            repository = repo_folder_name(repo_id=name, repo_type="model")
            main = try_to_load_from_cache(name, MODEL)
        except HFValidationError:
            return []
        commits = Path(constants.HF_HUB_CACHE, repository).glob("snapshots/*")
        folders = sorted(commits, key=lambda commit: (str(commit / MODEL) != main, commit))
    return [folder for folder in folders if (folder / MODEL).exists()]


def shapes_in(path: Path) -> dict[str, tuple[int, ...]]:
    """The shapes of the tensors in a safetensors file."""
    with safe_open(path, "pt") as file:
        return {key: tuple(file.get_slice(key).get_shape()) for key in file.offset_keys()}


def adapter_shapes(adapter: Files) -> dict[str, tuple[int, ...]]:
    if not (path := path_of(adapter, ADAPTER_WEIGHTS)):
        raise UsageError(f"{adapter.name} has no {ADAPTER_WEIGHTS}, and we read no pickle.")
    return shapes_in(path)


@contextmanager
def saving_into(folder: Path) -> Iterator[Path]:
    """Gives a draft folder to save in. The config is moved last, so it marks a whole model.

    The folder itself stays, since it may be the working directory or a mount.
    """
    shutil.rmtree(draft := folder / ".draft", ignore_errors=True)  # A kill may have left one.
    try:
        yield draft
        for file in sorted(draft.iterdir(), key=lambda file: file.name in (MODEL, ADAPTER)):
            file.replace(folder / file.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def defining_files(folder: Path) -> list[Path]:
    return sorted(path for pattern in _HASHED for path in folder.glob(pattern))


def fingerprint(folder: Path) -> str:
    whole = xxhash.xxh3_128()
    for path in defining_files(folder):
        with path.open("rb") as file:
            while block := file.read(2**24):
                whole.update(block)
    return whole.hexdigest()
