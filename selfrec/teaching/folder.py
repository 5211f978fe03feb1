"""The adapter's folder: whose it is, the state to resume from, and the finished files."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from torch import Tensor

from selfrec.core.atomic import replace_file, writing_to
from selfrec.core.errors import UsageError
from selfrec.core.files import read_json
from selfrec.models.loading.files import ADAPTER

RECORD = "teaching.json"
_STATE = ".training-state"

Log = dict[str, list[dict[str, Any]]]
"""The rows of the result's tables."""


class AdapterFolder:
    """It is complete once it has PEFT's config, which is put there last."""

    def __init__(self, path: str | Path, identity: dict[str, Any]) -> None:
        self.path, self.identity = Path(path).expanduser().resolve(), identity
        self._require_ours()

    @property
    def is_complete(self) -> bool:
        return (self.path / ADAPTER).exists()

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """A second process waits here, and then finds the work done."""
        with writing_to(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path / ".lock"):
                self._require_ours()
                if not (self.path / RECORD).exists():
                    self._record({})
                yield

    def keep_state(self, tensors: dict[str, Tensor], log: Log) -> None:
        on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        replace_file(self.path / _STATE, safetensors.torch.save(on_cpu, {"log": json.dumps(log)}))

    def state(self) -> tuple[dict[str, Tensor], Log] | None:
        if not (path := self.path / _STATE).exists():
            return None
        try:
            with safe_open(path, "pt") as file:
                return safetensors.torch.load_file(path), json.loads(file.metadata()["log"])
        except SafetensorError:
            raise UsageError(f"{path} is damaged. Delete it, and teaching starts again.") from None

    def finish(self, save: Callable[[Path], None], log: Log) -> None:
        self._record(log)
        save(self.path)
        (self.path / _STATE).unlink(missing_ok=True)

    def log(self) -> Log:
        return read_json(self.path / RECORD)["log"]

    def _record(self, log: Log) -> None:
        replace_file(
            self.path / RECORD, json.dumps({"identity": self.identity, "log": log}).encode()
        )

    def _require_ours(self) -> None:
        advice = "It was left as it is. Choose another `out`."
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"{self.path} is a file, not a folder. {advice}")
        if not any(not path.name.startswith(".") for path in self.path.glob("*")):
            return
        record = read_json(self.path / RECORD) if (self.path / RECORD).exists() else None
        if not (isinstance(record, dict) and record.keys() == {"identity", "log"}):
            raise UsageError(f"{self.path} holds other files. {advice}")
        held, wanted = record["identity"], self.identity
        if unlike := [name for name in wanted if held.get(name) != wanted[name]]:
            raise UsageError(
                f"{self.path} holds an adapter that differs in its {', '.join(unlike)}. {advice}"
            )
