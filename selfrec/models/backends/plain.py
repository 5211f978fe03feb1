"""The plain back end, and with it the interface that play and analysis use."""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import psutil
import torch
from einops import rearrange
from torch import Tensor

from selfrec.core.errors import UsageError, require_range
from selfrec.models.hooks import Hook, Hooks

if TYPE_CHECKING:
    from selfrec.models.model import HookedModel

MAX_BATCH_SIZE = 4096
# Bounds on one pass, for its memory: new tokens, keys, and new tokens times their keys.
_MAX_TOKENS = {"cpu": 1536, "other": 16384}
_MAX_KEYS = {"cpu": 2**16, "other": 2**19}
_MAX_SCORES = 2**25
# MPS and the CPU raise a plain RuntimeError.
_NO_MEMORY = ("out of memory", "Invalid buffer size", "DefaultCPUAllocator")

Memory = int
"""Stands for whatever a back end keeps of one token. It is never zero."""


@dataclass
class Row:
    """Tokens to compute, after those that the back end remembers as `past`."""

    past: Sequence[Memory]
    ids: Sequence[int]
    memories: Sequence[Memory]
    """Of `ids`. The pass fills it in, and leaves it empty if nothing was kept."""
    forks: Mapping[int, int] = field(default_factory=dict, kw_only=True)
    """Where each side branch begins among `ids`, and which of them it follows."""


R = TypeVar("R", bound=Row)


class OutOfMemory(UsageError):
    """Even a batch of one sequence does not fit beside what the back end remembers."""


class PlainBackend:
    """Runs whole sequences through the bridge: no cache, no padding, no look inside a block."""

    rewinds = True
    """Whether a pass can go on from any remembered token, or only from the end of a row."""

    def __init__(self, model: "HookedModel", batch_size: int | None = None) -> None:
        self.model, self.batch_size = model, rows_at_once(batch_size)
        self.hardware = "cpu" if model.device.type == "cpu" else "other"
        self.budget = memory_budget(model.device)
        self._training = [part for part in model.modules.values() if part.training]

    def shares(self, length: int) -> bool:
        """Whether a sequence this long may be read in pieces, and share them with others."""
        return False

    def branches(self, length: int) -> bool:
        """Whether a row this long, with its past, may have `forks`."""
        return False

    def resume_at(self, past: Sequence[Memory]) -> int:
        """How many of these tokens a pass can take as read."""
        return 0

    def batches(self, rows: Sequence[R]) -> Iterator[list[R]]:
        """Groups of rows, each fit for one pass."""
        alike: dict[tuple[int, bool], list[R]] = defaultdict(list)
        for row in rows:
            alike[len(row.ids), bool(row.past)].append(row)
        for group in alike.values():
            yield from self._evenly(group)

    def in_batches(self, rows: Sequence[R], work: Callable[[list[R]], None]) -> None:
        """A batch that runs out of the device's memory is done again with less, as are the rest."""
        waiting = deque(self.batches(rows))
        while waiting:
            try:
                work(waiting[0])
                waiting.popleft()
                continue
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            # Only out here are the tensors of the failed pass let go.
            if not self._economise(len(waiting[0])):
                raise OutOfMemory(
                    f"{self.model.device} ran out of memory for one sequence. Use another "
                    "`dtype`, `quantize`, a smaller `batch_size` or shorter texts."
                )
            waiting = deque(self.batches([row for batch in waiting for row in batch]))

    def forward(self, rows: Sequence[Row], hooks: Hooks = ()) -> Tensor:
        """The input of the unembedding, as `[row, token, d_model]`."""
        ids = torch.tensor([list(row.ids) for row in rows], device=self.model.device)
        return self._pass(ids, hooks, use_cache=False)

    def bytes_in_use(self) -> int:
        return 0

    def release(self, memories: Iterable[Memory]) -> None:
        """Forget these tokens."""

    def release_ends(self, memories: Iterable[Memory]) -> None:
        """No pass will go on from these tokens, though later ones may still follow them."""

    def clear(self) -> None:
        """Forget everything."""

    def trim(self) -> None:
        """Give back the memory that is not in use, and take no more in advance."""

    @contextmanager
    def scratch(self) -> Iterator[None]:
        """Forget, at the end, what is remembered meanwhile."""
        yield

    def _economise(self, rows: int) -> bool:
        """After a batch of this size ran out of memory. False if nothing more can be saved."""
        if rows > 1:
            self.batch_size, self.budget = rows // 2, self.budget // 2
        return rows > 1

    def _evenly(self, rows: Sequence[R]) -> Iterator[list[R]]:
        """Batches of rows that have equally many new tokens."""
        width = len(rows[0].ids)
        keys = width + max(len(row.past) for row in rows)
        sizes = range(2, len(rows) + 1)
        size = 1 + bisect_left(sizes, True, key=lambda size: not self._fits(size, width, keys))
        for start in range(0, len(rows), size):
            yield list(rows[start : start + size])

    def _fits(self, rows: int, width: int, keys: int) -> bool:
        return (
            rows <= self.batch_size
            and rows * width <= _MAX_TOKENS[self.hardware]
            and rows * keys <= _MAX_KEYS[self.hardware]
            and rows * width * keys <= _MAX_SCORES
        )

    def _pass(self, ids: Tensor, hooks: Hooks, **inputs: Any) -> Tensor:
        """Stops at the unembedding, so that no vocabulary-wide work is done."""
        by_row = [(name, partial(_by_row, hook, len(ids))) for name, hook in hooks]
        try:
            with (
                self._evaluating(),
                self.model.our_hooks(by_row),
                self._tuned(inputs),
                self.model.bridge.unembed.register_forward_pre_hook(_finish),
            ):
                self.model.bridge(ids, **inputs)
        except _Finished as finished:
            return finished.args[0]
        raise RuntimeError("The forward pass never reached the unembedding.")

    def _tuned(self, inputs: dict[str, Any]) -> AbstractContextManager[None]:
        """Entered once the hooks are set, since they decide what may be swapped."""
        return nullcontext()

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """No dropout, even in the middle of the user's training, which then goes on as it was."""
        for part in self._training:
            vars(part)["training"] = False
        try:
            yield
        finally:
            for part in self._training:
                vars(part)["training"] = True


def memory_budget(device: torch.device) -> int:
    """Bytes that keys and values may take: a quarter of what is free, up to 4 GiB on a CPU."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] // 4
    return min(psutil.virtual_memory().available // 4, 2**32)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or any(w in str(error) for w in _NO_MEMORY)


def rows_at_once(batch_size: int | None) -> int:
    """With no size given, the bounds on one pass's memory decide."""
    if batch_size is None:
        return MAX_BATCH_SIZE
    require_range("`batch_size`", batch_size, 1, MAX_BATCH_SIZE)
    return batch_size


class _Finished(Exception):
    """Carries the final hidden states out of a pass."""


def _finish(_module: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
    raise _Finished(inputs[0])


def _by_row(hook: Hook, rows: int, value: Tensor) -> Tensor | None:
    """Some MLPs see all the rows' tokens as one list."""
    if value.ndim != 2:
        return hook(value)
    shaped = rearrange(value, "(row token) width -> row token width", row=rows)
    edited = hook(shaped)
    return rearrange(shaped if edited is None else edited, "row token width -> (row token) width")
