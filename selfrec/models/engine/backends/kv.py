"""The KV cache: a pool that all sequences share, and the view of it that one pass gets."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Slot = int
"""Where the pool holds one token's keys and values."""

PADDING = 0
"""The slot that padding reads. It stays zero, and no token has it."""

State = dict[tuple[str, int, int], Tensor]
"""What the recurrent layers hold after some token, by kind, layer and index."""


PAGE = 32
"""Slots in a page."""

_GROWTH, _FIRST_SLOTS = 1.5, 4096


class KVPool:
    """One `[head, slot, d_head]` tensor for each layer's keys, and one for its values.

    A sequence is a list of slots, so a shared prefix is stored once, a side branch costs only
    its own tokens, and nothing is ever cropped. A slot at which a pass ended may have a state too.

    Any slots will do. But where it can, the pool keeps a row's tokens side by side, and gives a
    row that is being generated pages of its own, so that attention can read them in place.
    """

    def __init__(self, most_slots: int, page: int = PAGE) -> None:
        """Past `most_slots`, no room is set aside: the tensors grow only as needed."""
        self.most_slots, self.page = most_slots, page
        self.tensors: dict[tuple[int, str], Tensor] = {}
        self.peak_bytes = 0
        """The most that keys and values have taken, with spare room and temporary copies."""
        self._bytes = 0
        self.clear()

    def clear(self) -> None:
        self._taken = bytearray([1]).ljust(self.page, b"\0")
        self._room: dict[Slot, range] = {}
        """For a growing row's last slot, the rest of its page."""
        self._written: dict[tuple[int, str], int] = {}
        """How many slots of each tensor hold zeros or keys, and not what memory held before."""
        self.states: dict[int, State] = {}

    @property
    def size(self) -> int:
        """The number of slots, taken or free. It is a whole number of pages."""
        return len(self._taken)

    def take(self, count: int, after: Slot = PADDING, grows: bool = False) -> list[Slot]:
        """Slots for the tokens that follow `after`. If the row `grows`, they are whole pages."""
        room = self._room.pop(after, range(0))
        slots, count = list(room[:count]), count - len(room)
        if count <= 0:
            room = room[len(slots) :]
        elif run := self._free_run(count, self.page if grows else 1):
            slots, room = [*slots, *run[:count]], run[count:]
        else:
            slots, room = [*slots, *self._scattered(count)], range(0)
        if room:
            self._room[slots[-1]] = room
        return slots

    def _free_run(self, count: int, unit: int) -> range | None:
        """Take the first free run of whole units that holds `count`, if it is within bounds."""
        free, start = bytes(count + -count % unit), 0
        while (start := self._taken.find(free, start)) > 0 and start % unit:
            start += -start % unit
        if start < 0:
            start = self._taken.rfind(1) + 1
            start += -start % unit
            if start + len(free) > self.most_slots:
                return None
        return self._mark(start, len(free))

    def _scattered(self, count: int) -> Iterator[Slot]:
        slot = 0
        for _ in range(count):
            slot = self._taken.find(0, slot)
            yield (slot := self._mark(self.size if slot < 0 else slot, 1).start)

    def _mark(self, start: int, count: int) -> range:
        stop = start + count
        self._taken += bytes(max(0, stop + -stop % self.page - self.size))
        self._taken[start:stop] = b"\1" * count
        return range(start, stop)

    def release(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            self.states.pop(slot, None)
            for freed in (slot, *self._room.pop(slot, ())):
                self._taken[freed] = 0

    def drop_states(self, slots: Iterable[Slot]) -> None:
        for slot in slots if self.states else ():
            self.states.pop(slot, None)

    @contextmanager
    def scratch(self, only_on_error: bool = False) -> Iterator[None]:
        """Slots that are taken inside this `with` block are freed at its end."""
        before, is_kept = (self._taken.copy(), self._room.copy(), set(self.states)), False
        try:
            yield
            is_kept = only_on_error
        finally:
            if not is_kept:
                self._taken, self._room, had_states = before
                self.drop_states(set(self.states) - had_states)
                self._written = {key: min(n, self.size) for key, n in self._written.items()}

    def trim(self) -> None:
        """Free unused memory. It goes by way of the CPU: the device may have no room for a copy."""
        self.most_slots = 0
        for key in [key for key in self.tensors if self.tensors[key].shape[1] > self.size]:
            device = self.tensors[key].device
            self.tensors[key] = self.tensors[key][:, : self.size].to("cpu", copy=True)
            self.tensors[key] = self.tensors[key].to(device)
        self._bytes = sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def slot_bytes(self) -> int:
        return sum(tensor.nbytes // tensor.shape[1] for tensor in self.tensors.values())

    @property
    def state_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in next(iter(self.states.values()), {}).values())

    def bytes_in_use(self) -> int:
        return self._taken.count(1) * self.slot_bytes + len(self.states) * self.state_bytes

    def note_copies(self, *copies: Tensor) -> None:
        self.peak_bytes = max(self.peak_bytes, self._bytes + sum(copy.nbytes for copy in copies))

    def tensor(self, key: tuple[int, str], like: Tensor) -> Tensor:
        """The tensor of one layer's keys or values, grown to hold every slot."""
        held = self.tensors.get(key)
        written = 0 if held is None else min(self._written.get(key, 0), held.shape[1])
        if held is None or held.shape[1] < self.size:
            ahead = min(max(int(_GROWTH * self.size), _FIRST_SLOTS), self.most_slots)
            grown = like.new_empty(len(like), max(ahead, self.size), like.shape[-1])
            self.note_copies(grown)
            if held is not None:
                grown[:, :written] = held[:, :written]
            self._bytes += grown.nbytes - (0 if held is None else held.nbytes)
            held = self.tensors[key] = grown
        if written < self.size:
            # Attention reads whole pages, and a mask cannot hide a NaN.
            held[:, written : self.size] = 0
            self._written[key] = self.size
        return held


class CachedLayer(NamedTuple):
    """One layer's keys and values in the pool."""

    pool: KVPool
    keys: Tensor
    values: Tensor

    @property
    def heads(self) -> int:
        return len(self.keys)

    def read(self, slots: slice | Tensor) -> tuple[Tensor, Tensor]:
        """`[head, slot, d_head]`: views for a slice, and otherwise copies."""
        if isinstance(slots, slice):
            return self.keys[:, slots], self.values[:, slots]
        keys, values = (x.index_select(1, slots.to(x.device)) for x in (self.keys, self.values))
        self.pool.note_copies(keys, values)
        return keys, values

    def gather(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Copies `[row, head, key, d_head]` of the slots `[row, key]`, as transformers has them."""
        keys, values = (x.unflatten(1, slots.shape) for x in self.read(slots.flatten()))
        return keys.transpose(0, 1), values.transpose(0, 1)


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
        self.in_place: set[int] = set()
        """The layers whose attention kernel takes a `CachedLayer`."""
        self.served: set[int] = set()
        """Those of them that have stored keys of their own, and been given one."""

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        """Store the new keys and values, and return those that the rows attend to."""
        stored = self._store((layer_idx, "keys"), keys), self._store((layer_idx, "values"), values)
        layer = CachedLayer(self.pool, *stored)
        if layer_idx not in self.in_place:
            return layer.gather(self.slots)
        self.served.add(layer_idx)
        # It is no tensor, so a model that does more with its keys than attend fails its trial.
        return layer, layer

    def _store(self, key: tuple[int, str], new: Tensor) -> Tensor:
        new = new.transpose(0, 1).flatten(1, 2)
        if new.shape[1] > len(self.real):
            new = new.index_select(1, self.real.to(new.device))
        store = self.pool.tensor(key, new)
        store[:, self.targets.to(new.device)] = new
        return store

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
