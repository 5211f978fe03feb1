"""The files that a study wrote, so that it never replaces one of the user's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import xxhash

from selfrec.core.atomic import replace_file, require_replaceable, set_aside, writing_to
from selfrec.core.errors import warn
from selfrec.studies.registration import EDITED, Registration, locked

LIST_NAME = "study.files.txt"


@dataclass(frozen=True)
class Written:
    """`LIST_NAME` has a line for each content that the study gave a file: checksum, then name."""

    folder: Path

    def require_free(self, path: Path) -> None:
        require_replaceable(path, self._is_ours, "a study's file")

    def write(self, path: Path, content: bytes) -> None:
        if path.is_file() and path.read_bytes() == content:
            return
        self.require_free(path)
        self._keep_edits(path)
        self._list(path, content)  # First, so that a kill cannot leave the file as the user's.
        replace_file(path, content)

    @contextmanager
    def replacing(self, path: Path) -> Iterator[None]:
        """Around code that writes the file itself, and that replaces only what selfrec made."""
        self._keep_edits(path)
        self._list(path, b"")
        yield
        self._list(path, path.read_bytes())

    def remove(self, path: Path) -> None:
        if path.is_file() and self._is_ours(path):
            self._keep_edits(path)
            path.unlink(missing_ok=True)
        elif path.exists():
            warn(f"{path} is not the study's, so it was left as it is.")

    def _is_ours(self, path: Path) -> bool:
        """Whether the study wrote a file of this name. Format 1 kept no list, so it may have."""
        return bool(self._checksums(path)) or Registration.read(self.folder).format_version == 1

    def _keep_edits(self, path: Path) -> None:
        if path.is_file() and _checksum(path.read_bytes()) not in self._checksums(path):
            set_aside(path, self.folder / EDITED / path.relative_to(self.folder))
            warn(
                "Files that may hold your edits are written afresh. They were moved to "
                f"{self.folder / EDITED}."
            )

    def _checksums(self, path: Path) -> list[str]:
        listed, ending = self.folder / LIST_NAME, f" {self._name(path)}"
        lines = listed.read_text("utf-8", "replace").splitlines() if listed.is_file() else []
        return [line.removesuffix(ending) for line in lines if line.endswith(ending)]

    def _list(self, path: Path, content: bytes) -> None:
        with (
            locked(self.folder, "files"),
            writing_to(self.folder),
            (self.folder / LIST_NAME).open("a", encoding="utf-8") as listed,
        ):
            listed.write(f"{_checksum(content)} {self._name(path)}\n")

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()


def _checksum(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)
