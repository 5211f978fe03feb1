"""Writes that leave either the whole file or none of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from selfrec.core.errors import UsageError


@contextmanager
def writing_to(place: Path) -> Iterator[None]:
    """Put a full disk or a missing permission in plain words."""
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write to {place}: {error.strerror}. Nothing already stored was lost. "
            "Mend that and run the same command again."
        ) from error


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
