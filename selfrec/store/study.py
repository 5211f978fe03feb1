"""A study's folder: the record of each step, its results, and the files that the study wrote."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from selfrec.core.atomic import replace_file, require_replaceable, set_aside, writing_to
from selfrec.core.errors import UsageError, warn
from selfrec.core.seeds import digest
from selfrec.results import Result
from selfrec.store import migrate
from selfrec.store.analyses import AnalysisStore, from_saved, to_saved
from selfrec.store.chunks import checksum
from selfrec.store.contents import RunContents
from selfrec.store.manifest import Manifest, read_manifest

EDITED = "edited"
"""The folder to which a user's edits are moved."""

Results = dict[str, Result]
"""Of one step. Its main result is under "", and any that is about one of its runs under that run's
key."""


class StepRecord(BaseModel):
    """How a step ended: its failure, or where the run or the results that it gave are stored."""

    error: str | None = None
    traceback: str | None = None
    runs: list[str] = []
    """The keys of the runs that it took."""
    run_checksum: str | None = None
    """Of the run that it made."""
    results: dict[str, tuple[str, str]] = {}
    """Each result's file in the study's folder, and that file's checksum."""
    out_of_date: bool = False
    """An older release's fault could have changed it, so it is done again if the plan has it."""


class StudyStore:
    def __init__(self, folder: Path) -> None:
        self.folder, self.hidden = folder, folder / ".study"
        self.steps = self.hidden / "steps"
        # It has a line for each content that the study gave a file: checksum, then name.
        self._listing = folder / "study.files.txt"

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """A lock between the shards of one study."""
        with writing_to(self.folder):
            (locks := self.hidden / "locks").mkdir(parents=True, exist_ok=True)
        with FileLock(locks / name):
            yield

    def record(self, key: str) -> StepRecord | None:
        """A damaged record counts as missing, so its step is done again."""
        with suppress(FileNotFoundError, ValidationError):
            return StepRecord.model_validate_json((self.steps / f"{key}.json").read_bytes())
        return None

    def succeeded(self, key: str) -> bool:
        return bool((record := self.record(key)) and not record.error)

    def save_record(self, key: str, **fields: object) -> None:
        record = StepRecord.model_validate(fields)
        replace_file(self.steps / f"{key}.json", record.model_dump_json().encode())

    def forget(self, key: str) -> None:
        (self.steps / f"{key}.json").unlink(missing_ok=True)

    def save_results(
        self, key: str, results: Results, runs: Sequence[RunContents] = ()
    ) -> dict[str, tuple[str, str]]:
        """Store those that none of these runs holds. Returns where each is, for the record."""
        places = {}
        for part, result in results.items():
            saved = to_saved(result, self.hidden)
            file = next(filter(None, (AnalysisStore(run).find(saved) for run in runs)), None)
            if file is None:
                file = self.hidden / "results" / f"{key}{part and '-'}{part}.json"
                replace_file(file, json.dumps(saved).encode())
            places[part] = self._name(file), checksum(file.read_bytes())
        return places

    def results(self, key: str, with_tables: bool = False) -> Results:
        """A step's results, without any whose file has been deleted or changed."""
        found, record = {}, self.record(key)
        for part, (name, expected) in record.results.items() if record else ():
            file = self.folder / name
            if file.is_file() and checksum(content := file.read_bytes()) == expected:
                saved = migrate.result(json.loads(content))
                saved |= {} if with_tables else {"tables": {}, "fitted": {}}
                found[part] = from_saved(saved, file.parents[1])
        return found

    def manifest(self, name: str) -> Manifest | None:
        """That of the run in this folder of the study, if it can be read."""
        with suppress(UsageError):
            return read_manifest(self.folder / name)
        return None

    def run_checksum(self, name: str, games: int) -> str:
        """Of a run's identity and its first games, so games that are added later do not count."""
        if not (manifest := self.manifest(name)):
            return "missing"
        chunks, stored = [], 0
        for chunk in manifest.chunks(self.folder / name).readable():
            if stored < games:
                chunks.append(chunk.checksums)
                stored += len(chunk.game_ids)
        return digest([manifest.fingerprint, chunks])

    def holds_run(self, key: str, name: str, games: int) -> bool:
        """Whether that folder still holds the run that this step made."""
        record = self.record(key)
        return bool(record and record.run_checksum == self.run_checksum(name, games))

    def require_free(self, path: Path) -> None:
        """Refuse to write over a file that the study did not write."""
        require_replaceable(path, self._checksums, "a study's file")

    def write(self, path: Path, content: bytes) -> None:
        if path.is_file() and path.read_bytes() == content:
            return
        self.require_free(path)
        self._keep_edits(path)
        self.claim(path, content)  # First, so that a kill cannot leave the file as the user's.
        replace_file(path, content)

    @contextmanager
    def replacing(self, path: Path) -> Iterator[None]:
        """Around code that writes the file itself, and that replaces only what selfrec made."""
        self._keep_edits(path)
        self.claim(path)
        yield
        self.claim(path, path.read_bytes())

    def remove(self, path: Path) -> None:
        if path.is_file() and self._checksums(path):
            self._keep_edits(path)
            path.unlink(missing_ok=True)
        elif path.exists():
            warn(f"{path} is not the study's, so it was left as it is.")

    def claim(self, path: Path, content: bytes = b"") -> None:
        """List a file as the study's. Any other content in it is taken for the user's edit."""
        with (
            self.locked("files"),
            writing_to(self.folder),
            self._listing.open("a", encoding="utf-8") as listing,
        ):
            listing.write(f"{checksum(content)} {self._name(path)}\n")

    def _keep_edits(self, path: Path) -> None:
        if path.is_file() and checksum(path.read_bytes()) not in self._checksums(path):
            set_aside(path, self.folder / EDITED / self._name(path))
            warn(
                "Files that may hold your edits are written afresh. They were moved to "
                f"{self.folder / EDITED}."
            )

    def _checksums(self, path: Path) -> list[str]:
        listing, ending = self._listing, f" {self._name(path)}"
        lines = listing.read_text("utf-8", "replace").splitlines() if listing.is_file() else []
        return [line.removesuffix(ending) for line in lines if line.endswith(ending)]

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()
