"""Writes that leave either the whole file or none of it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from uuid import uuid4

from selfrec.core.errors import UsageError


@contextmanager
def writing_to(place: Path) -> Iterator[None]:
    """Turn an `OSError`, such as a full disk, into a `UsageError`."""
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write to {place}: {error.strerror}. Nothing already stored was lost. "
            "Mend that and run the same command again."
        ) from error


def require_replaceable(given: str | Path, is_ours: Callable[[Path], object], kind: str) -> Path:
    """Refuse to overwrite a file that selfrec did not write. `is_ours` may raise `UsageError`."""
    path = Path(given).expanduser()
    with writing_to(path):
        if path.is_dir():
            raise UsageError(f"{path} is a folder. Give the name of a file.")
        if blocking := [parent for parent in path.parents if parent.is_file()]:
            raise UsageError(f"{blocking[0]} is a file, not a folder. Choose another place.")
        if not path.exists() or (path.is_file() and not path.stat().st_size):
            return path
        with suppress(UsageError):
            if path.is_file() and is_ours(path):
                return path
    raise UsageError(
        f"{path} exists and is not {kind} of selfrec's, so it was left as it is. Move it, or "
        "choose another place."
    )


def write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def replace_file(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{uuid4().hex}")
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            write_durably(draft, content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def set_aside(path: Path, place: Path) -> Path:
    """Move a file or a folder to that place, with a number in its name if the place is taken."""
    numbered = (place.with_stem(f"{place.stem}-{number}") for number in count(2))
    free = next(each for each in chain([place], numbered) if not each.exists())
    with writing_to(free):
        free.parent.mkdir(parents=True, exist_ok=True)
        return path.rename(free)
