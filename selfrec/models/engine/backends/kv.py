"""The KV cache: a pool that all sequences share, and the view of it that one pass gets."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

Slot = int
"""Where the pool holds one token's keys and values."""

PADDING = 0
"""The slot that padding reads. It stays zero, and no token has it."""

State = dict[tuple[str, int, int], Tensor]
"""What the recurrent layers hold after some token, by kind, layer and index."""


class KVPool:
    """One `[slot, head, d_head]` tensor for each layer's keys, and one for its values.

    A sequence is a list of slots, so a shared prefix is stored once, a side branch costs only
    its own tokens, and nothing is ever cropped. A slot at which a pass ended may have a state too.
    """

    def __init__(self, most_slots: int) -> None:
        """The tensors grow ahead of need up to `most_slots`, and then only as needed."""
        self.most_slots = most_slots
        self.tensors: dict[tuple[int, str], Tensor] = {}
        self.clear()

    def clear(self) -> None:
        self.size = 1
        self.free: list[int] = []
        self.states: dict[int, State] = {}

    def take(self, count: int) -> list[int]:
        reused = [self.free.pop() for _ in range(min(count, len(self.free)))]
        fresh = range(self.size, self.size + count - len(reused))
        self.size += len(fresh)
        return [*reused, *fresh]

    def release(self, slots: Iterable[Slot]) -> None:
        self.free += (freed := list(slots))
        self.drop_states(freed)

    def drop_states(self, slots: Iterable[Slot]) -> None:
        for slot in slots if self.states else ():
            self.states.pop(slot, None)

    @contextmanager
    def scratch(self) -> Iterator[None]:
        """Slots that are added inside this `with` block are freed at its end."""
        size = self.size
        try:
            yield
        finally:
            self.cut_to(size)

    def cut_to(self, size: int) -> None:
        self.drop_states(range(size, self.size))
        self.size, self.free = size, [slot for slot in self.free if slot < size]

    def trim(self) -> None:
        """Free unused memory. It goes by way of the CPU: the device may have no room for a copy."""
        self.most_slots = 0
        for key in [key for key in self.tensors if len(self.tensors[key]) > self.size]:
            device = self.tensors[key].device
            self.tensors[key] = self.tensors[key][: self.size].to("cpu", copy=True)
            self.tensors[key] = self.tensors[key].to(device)

    @property
    def slot_bytes(self) -> int:
        return sum(tensor[0].nbytes for tensor in self.tensors.values())

    @property
    def state_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in next(iter(self.states.values()), {}).values())

    def bytes_in_use(self) -> int:
        return (self.size - len(self.free)) * self.slot_bytes + len(self.states) * self.state_bytes

    def tensor(self, key: tuple[int, str], like: Tensor) -> Tensor:
        held = self.tensors.get(key)
        if held is None or len(held) < self.size:
            ahead = min(max(2 * self.size, 4096), self.most_slots)
            grown = like.new_empty(max(ahead, self.size), *like.shape[1:])
            grown[PADDING] = 0
            if held is not None:
                grown[: len(held)] = held
            held = self.tensors[key] = grown
        return held


class PassCache:
    """The part of transformers' `Cache` that a forward pass uses, over slots of a pool.

    Past tokens are padded on the left and new ones on the right, so no row has a hole. Holes
    would count toward a sliding window.
    """

    is_compileable = False

    def __init__(self, pool: KVPool, slots: Tensor, past: int, layers: int) -> None:
        self.pool, self.slots, self.past = pool, slots, past
        self.is_sliding = [False] * layers
        self.real = (slots[:, past:] != PADDING).flatten().nonzero()[:, 0]
        self.targets = slots[:, past:].flatten()[self.real]

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        return self._extend((layer_idx, "keys"), keys), self._extend((layer_idx, "values"), values)

    def _extend(self, key: tuple[int, str], new: Tensor) -> Tensor:
        device = new.device
        new = rearrange(new, "row head token width -> (row token) head width")
        store = self.pool.tensor(key, new)
        store.index_copy_(0, self.targets.to(device), new.index_select(0, self.real.to(device)))
        gathered = store.index_select(0, self.slots.flatten().to(device))
        return rearrange(
            gathered, "(row key) head width -> row head key width", row=len(self.slots)
        )

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self.past

    get_query_offset = get_seq_length

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self.slots.shape[1], 0


class RecurrentPassCache(PassCache):
    """Adds recurrent states. Rows must be equally long, since such a layer reads any padding."""

    def resume(self, states: Sequence[State]) -> None:
        """Start from one saved state for each row, or with no states from the beginning."""
        self.state: State = {
            key: torch.stack([state[key] for state in states]) for key in next(iter(states), ())
        }

    def keep(self, ends: Sequence[int]) -> None:
        """Save each row's final state under the slot of its last token."""
        for row, slot in enumerate(ends):
            self.pool.states[slot] = {key: rows[row].clone() for key, rows in self.state.items()}

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return self.past > 0

    def is_recording_past(self, *_: Any, **__: Any) -> bool:
        return False

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.state.get(("conv", layer_idx, state_idx))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.state.get(("recurrent", layer_idx, state_idx))

    def update_conv_state(
        self, new: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        """The convolution's whole input: its last few columns, then the new ones."""
        before = self.get_conv_state(layer_idx, state_idx)
        if before is None:
            whole = functional.pad(new, (max(0, conv_kernel_size - new.shape[-1]), 0))
        else:
            whole = torch.cat([before, new], dim=-1)
        self.state["conv", layer_idx, state_idx] = whole[..., -conv_kernel_size:].clone()
        return whole

    def update_recurrent_state(self, new: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.state["recurrent", layer_idx, state_idx] = new
        return new
