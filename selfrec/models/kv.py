"""Keys and values kept once for each token, and the forward pass that reads and extends them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from selfrec.core.errors import require_range
from selfrec.models.model import HookedModel
from selfrec.models.tuning import PackedLinears, fused_attention

MAX_BATCH_SIZE = 4096
# Slot 0 stays zero, and is what padding reads.
_PADDING = 0
# Starting one more pass costs about as much as this many tokens of padding.
_PASS_COST = {"cpu": 64, "other": 2048}
# Bounds on one pass, for its memory: new tokens, keys, and new tokens times their keys.
_MAX_TOKENS = {"cpu": 1536, "other": 16384}
_MAX_KEYS = {"cpu": 2**16, "other": 2**19}
_MAX_SCORES = 2**25


@dataclass
class Row:
    """Tokens to compute after those whose keys are in the slots `past`. Theirs go to `slots`."""

    past: Sequence[int]
    ids: Sequence[int]
    slots: Sequence[int]


class KVPool:
    """One `[slot, head, d_head]` tensor for each layer's keys, and one for its values.

    A sequence is a list of slots, so a shared opening is stored once, a side branch costs only
    its own tokens, and nothing is ever cropped.
    """

    def __init__(self) -> None:
        self.tensors: dict[tuple[int, str], torch.Tensor] = {}
        self.size = 1
        self.free: list[int] = []
        self.linears: PackedLinears | None = None

    def take(self, count: int) -> list[int]:
        reused = [self.free.pop() for _ in range(min(count, len(self.free)))]
        fresh = range(self.size, self.size + count - len(reused))
        self.size += len(fresh)
        return [*reused, *fresh]

    @contextmanager
    def scratch(self) -> Iterator[None]:
        """The slots that are added meanwhile are given back at the end."""
        size = self.size
        try:
            yield
        finally:
            self.size = size

    def clear(self) -> None:
        self.size, self.free = 1, []

    def bytes_in_use(self) -> int:
        return (self.size - len(self.free)) * sum(t[0].nbytes for t in self.tensors.values())

    def tensor(self, key: tuple[int, str], like: torch.Tensor) -> torch.Tensor:
        held = self.tensors.get(key)
        if held is None or len(held) < self.size:
            grown = like.new_empty(max(2 * self.size, 4096), *like.shape[1:])
            grown[_PADDING] = 0
            if held is not None:
                grown[: len(held)] = held
            held = self.tensors[key] = grown
        return held


class _PassCache:
    """The part of transformers' `Cache` that a forward pass uses, over slots of a pool.

    Past tokens are padded on the left and new ones on the right, so no row has a hole. Holes
    would count toward a sliding window.
    """

    is_compileable = False

    def __init__(self, pool: KVPool, slots: torch.Tensor, past: int, layers: int) -> None:
        self.pool, self.slots, self.past = pool, slots, past
        self.is_sliding = [False] * layers
        self.real = (slots[:, past:] != _PADDING).flatten().nonzero()[:, 0]
        self.targets = slots[:, past:].flatten()[self.real]

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._extend((layer, "keys"), keys), self._extend((layer, "values"), values)

    def _extend(self, key: tuple[int, str], new: torch.Tensor) -> torch.Tensor:
        device = new.device
        new = new.transpose(1, 2).flatten(0, 1)
        store = self.pool.tensor(key, new)
        store.index_copy_(0, self.targets.to(device), new.index_select(0, self.real.to(device)))
        gathered = store.index_select(0, self.slots.flatten().to(device))
        return gathered.unflatten(0, self.slots.shape).transpose(1, 2)

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self.past

    get_query_offset = get_seq_length

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self.slots.shape[1], 0


class _Finished(Exception):
    """Carries the final hidden states out of a pass, before any vocabulary-wide work."""


def _finish(_module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    raise _Finished(inputs[0])


def final_hidden(model: HookedModel, ids: torch.Tensor, **inputs: Any) -> torch.Tensor:
    """One pass through the bridge, as far as the input of the unembedding."""
    try:
        with model.bridge.unembed.register_forward_pre_hook(_finish), fused_attention(model.bridge):
            model.bridge(ids, **inputs)
    except _Finished as finished:
        return finished.args[0]
    raise RuntimeError("The forward pass never reached the unembedding.")


@torch.no_grad()
def forward(model: HookedModel, pool: KVPool, rows: Sequence[Row]) -> torch.Tensor:
    """The final hidden states `[row, new token, d_model]` of one ragged batch."""
    past, new = max(len(row.past) for row in rows), max(len(row.ids) for row in rows)
    slots = np.full((len(rows), past + new), _PADDING)
    ids, positions = np.zeros((2, len(rows), new), dtype=np.int64)
    for i, row in enumerate(rows):
        slots[i, past - len(row.past) : past + len(row.ids)] = [*row.past, *row.slots]
        ids[i, : len(row.ids)] = row.ids
        positions[i, : len(row.ids)] = np.arange(len(row.ids)) + len(row.past)
    table = torch.from_numpy(slots).to(model.device)
    pool.linears = pool.linears or PackedLinears(model.bridge)
    with pool.linears.in_place(ids.size):
        return final_hidden(
            model,
            torch.from_numpy(ids).to(model.device),
            attention_mask=(table != _PADDING).long(),
            position_ids=torch.from_numpy(positions).to(model.device),
            past_key_values=_PassCache(pool, table, past, len(model.layers) - 1),
        )


def rows_at_once(batch_size: int | None) -> int:
    """With no size given, the bounds on one pass's memory decide."""
    if batch_size is None:
        return MAX_BATCH_SIZE
    require_range("--batch-size", batch_size, 1, MAX_BATCH_SIZE)
    return batch_size


R = TypeVar("R", bound=Row)


def batches(model: HookedModel, rows: Sequence[R], size: int) -> Iterator[list[R]]:
    """Groups of rows of like length, each small enough for one pass."""
    kind = "cpu" if model.device.type == "cpu" else "other"
    rows = sorted(rows, key=lambda row: -len(row.ids))
    as_long = Counter(len(row.ids) for row in rows)
    start = 0
    while start < len(rows):
        width, end, past, padding = len(rows[start].ids), start + 1, len(rows[start].past), 0
        while end < min(len(rows), start + size):
            past, length = max(past, len(rows[end].past)), len(rows[end].ids)
            # Taking only some rows of a length would add padding and spare no pass.
            if length < len(rows[end - 1].ids):
                padding += (width - length) * as_long[length]
            tokens = (end - start + 1) * width
            crowded = tokens > _MAX_TOKENS[kind] or tokens * (past + width) > _MAX_SCORES
            crowded |= (end - start + 1) * (past + width) > _MAX_KEYS[kind]
            if crowded or padding > _PASS_COST[kind] or past + width > model.context:
                break
            end += 1
        yield rows[start:end]
        start = end
