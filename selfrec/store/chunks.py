"""Chunks: the unit in which games are committed, checked and resumed."""

import io
import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
import xxhash
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from selfrec.core.errors import UsageError
from selfrec.core.game import Record
from selfrec.store.atomic import write_durably, writing_to

_INDEX = "chunk.json"
_GAMES = "games.jsonl"
_TENSORS = "activations.safetensors"


class DamagedChunk(UsageError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(
            f"The chunk {path} is damaged: {cause}. Run the command that made the run again, and "
            "it will replace that chunk."
        )


@dataclass(frozen=True)
class Chunk:
    """Whatever is read is checked against its checksum, so one layer costs one layer's reading."""

    path: Path
    game_ids: list[int]
    checksums: dict[str, str]

    @classmethod
    def open(cls, path: Path) -> "Chunk":
        try:
            index = json.loads((path / _INDEX).read_bytes())
            return cls(path, index["game_ids"], index["checksums"])
        except (OSError, ValueError, KeyError, TypeError):
            raise DamagedChunk(path, f"{_INDEX} is unreadable") from None

    def records(self) -> list[Record]:
        records = [json.loads(line) for line in self._file(_GAMES).splitlines()]
        if [record["game_id"] for record in records] != self.game_ids:
            raise DamagedChunk(self.path, f"{_INDEX} lists other games than it holds")
        return records

    def table(self, name: str) -> pd.DataFrame:
        return pd.read_parquet(io.BytesIO(self._file(f"{name}.parquet")))

    def tensor(self, name: str) -> torch.Tensor:
        try:
            with safe_open(self.path / _TENSORS, "pt") as file:
                tensor = file.get_tensor(name)
        except (OSError, SafetensorError):
            raise DamagedChunk(self.path, f"{_TENSORS} is cut short or unreadable") from None
        if _tensor_checksum(tensor) != self.checksums.get(name):
            raise DamagedChunk(self.path, f"the tensor {name} was altered")
        return tensor

    def verify(self) -> None:
        self.records()
        for name in self.checksums:
            if name.endswith((".jsonl", ".parquet")):
                self._file(name)
            else:
                self.tensor(name)

    def _file(self, name: str) -> bytes:
        try:
            content = (self.path / name).read_bytes()
        except OSError:
            raise DamagedChunk(self.path, f"{name} is missing") from None
        if xxhash.xxh3_64_hexdigest(content) != self.checksums.get(name):
            raise DamagedChunk(self.path, f"{name} was cut short or altered")
        return content


class ChunkStore:
    """The `chunks` folder of a run.

    Chunk *k* covers the ids from `k * size`. It is one folder, named for its first game, unless
    the run was extended or some calls failed: then the remaining games join it as further parts.
    """

    def __init__(self, run: Path, size: int) -> None:
        self.folder, self.size = run / "chunks", size

    def all(self) -> list[Chunk]:
        return [Chunk.open(path) for path in self._paths()]

    def missing(self, numbers: Sequence[int], games: int) -> dict[int, list[int]]:
        """The ids still to play in each of these chunks. Damaged parts are set aside first."""
        missing = {n: set(range(n * self.size, min(games, (n + 1) * self.size))) for n in numbers}
        for path in self._paths():
            if (number := int(path.name) // self.size) in missing:
                missing[number] -= set(self._sound_games(path, number))
        return {number: sorted(ids) for number, ids in missing.items() if ids}

    def commit(
        self,
        records: Sequence[Record],
        tables: Mapping[str, pd.DataFrame],
        tensors: Mapping[str, torch.Tensor],
    ) -> None:
        """Store games of one chunk, unless another process has stored any of them meanwhile."""
        ids = [record["game_id"] for record in records]
        number = ids[0] // self.size
        lines = (json.dumps(record, allow_nan=False) + "\n" for record in records)
        files = {_GAMES: "".join(lines).encode()}
        files |= {f"{name}.parquet": t.to_parquet(index=False) for name, t in tables.items()}
        checksums = {name: xxhash.xxh3_64_hexdigest(content) for name, content in files.items()}
        if tensors:
            checksums |= {name: _tensor_checksum(tensor) for name, tensor in tensors.items()}
            files[_TENSORS] = save(dict(tensors))
        files[_INDEX] = json.dumps({"game_ids": ids, "checksums": checksums}).encode()

        with writing_to(self.folder), self._lock(number):
            parts = (self._path(i) for i in range(number * self.size, (number + 1) * self.size))
            if any(set(ids) & set(Chunk.open(part).game_ids) for part in parts if part.exists()):
                return
            draft = self.folder / f".draft-{number}"
            shutil.rmtree(draft, ignore_errors=True)  # A killed process may have left one.
            try:
                draft.mkdir()
                for name, content in files.items():
                    write_durably(draft / name, content)
                draft.rename(self._path(ids[0]))
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def _sound_games(self, path: Path, number: int) -> list[int]:
        with writing_to(self.folder), self._lock(number):
            try:
                chunk = Chunk.open(path)
                chunk.verify()
            except DamagedChunk:
                if path.exists():
                    aside = self.folder.parent / "damaged" / path.name
                    shutil.rmtree(aside, ignore_errors=True)
                    aside.parent.mkdir(exist_ok=True)
                    path.rename(aside)
                return []
        return chunk.game_ids

    def _lock(self, number: int) -> FileLock:
        return FileLock(self.folder / ".locks" / str(number))

    def _path(self, first_game: int) -> Path:
        return self.folder / f"{first_game:07d}"

    def _paths(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9]" * 7))


def _tensor_checksum(tensor: torch.Tensor) -> str:
    content = tensor.contiguous().flatten().view(torch.uint8).numpy()
    return xxhash.xxh3_64_hexdigest(content, seed=tensor.shape[-1])
