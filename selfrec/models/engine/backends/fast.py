"""The fast back end: ragged batches of new tokens, on a cache that every sequence shares."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import rearrange, repeat
from torch import Tensor

from selfrec.models.bridged import BridgedModel
from selfrec.models.engine.backends.attention import our_attention, replaceable
from selfrec.models.engine.backends.cascade import Cascade, split
from selfrec.models.engine.backends.kv import PADDING, KVPool, PassCache, RecurrentPassCache, Slot
from selfrec.models.engine.backends.plain import PlainBackend, R, Row
from selfrec.models.hooks import Hooks
from selfrec.models.tuning import (
    PackedLinears,
    Swap,
    direct_linears,
    gated_mlps,
    is_unhooked,
    replaced,
)

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# Starting one more pass costs about as much as this many tokens of padding.
_PASS_COST = {"cpu": 64, "other": 2048}
# One more tile of the cascade costs about as much as gathering this many tokens' keys and values.
_TILE_COST = {"cpu": 256, "other": 16384}
# A key that is read in place costs a row only its scores, which take under an eighth of the memory.
_IN_PLACE_SAVING = 8


class CacheTraits(NamedTuple):
    """What a trial of the fast back end found out about a model."""

    branches: bool = False
    """Whether a row can hold side branches."""
    cascades: bool = False
    """Whether our attention kernels serve it, so that keys and values can be read in place."""
    slot_bytes: int = 0
    state_bytes: int = 0


class FastBackend(PlainBackend):
    """Keeps keys and values in one pool. A sequence too long to share is read whole, uncached."""

    def __init__(
        self, model: BridgedModel, traits: CacheTraits, batch_size: int | None = None
    ) -> None:
        super().__init__(model, batch_size)
        self.traits = traits
        self.pool = KVPool(2 * self.budget // self.cache_bytes(1, 0))
        self.tile_cost = _TILE_COST[self.hardware]
        self._attentions = replaceable(model.bridge) if traits.cascades else []
        self._served: set[int] = set()
        self._mlps = gated_mlps(model.bridge)
        self.rewinds = set(getattr(model.config, "layer_types", None) or ()) <= _ATTENTION_LAYERS
        self.longest = _longest_shared(model.config)
        can_branch = traits.branches and self.rewinds
        self._longest_branched = _longest_branched(model.config) if can_branch else 0

    def tile_small(self) -> None:
        """Make pages and tiles so small that a short text has some of every kind. For trials."""
        self.pool, self.tile_cost = KVPool(self.pool.most_slots, page=2), 4

    def served_every_block(self) -> bool:
        """Whether each block that is to cascade has done so, on keys of its own.

        A block that borrows another's could not be hooked: the bridge's attention needs tensors.
        """
        return len(self._served) == len(self._attentions)

    def branches(self, length: int) -> bool:
        return length <= min(self._longest_branched, self.longest, self.model.context)

    def shares(self, length: int) -> bool:
        return length <= self.longest

    def resume_at(self, past: Sequence[Slot]) -> int:
        if self.rewinds:
            return len(past)
        return next((n for n in range(len(past), 0, -1) if past[n - 1] in self.pool.states), 0)

    def batches(self, rows: Sequence[R]) -> Iterator[list[R]]:
        # A pass with branches uses our own mask, which has no sliding window.
        kinds: dict[tuple[bool, bool], list[R]] = defaultdict(list)
        for row in rows:
            kinds[self._is_shared(row), self.branches(len(row.past) + len(row.ids))].append(row)
        for (is_shared, _), alike in kinds.items():
            yield from self._ragged(alike) if is_shared and self.rewinds else super().batches(alike)

    def cache_bytes(self, tokens: int, states: int) -> int:
        return max(1, tokens * self.traits.slot_bytes + states * self.traits.state_bytes)

    def _run(self, rows: Sequence[Row], hooks: Hooks) -> Tensor:
        if not self._is_shared(rows[0]):
            return super()._run(rows, hooks)
        with self.pool.scratch(only_on_error=True):
            for row in rows:
                after = row.past[-1] if row.past else PADDING
                row.slots = self.pool.take(len(row.ids), after, row.grows and self.traits.cascades)
            return self._on_pool(rows, hooks)

    def _on_pool(self, rows: Sequence[Row], hooks: Hooks) -> Tensor:
        past, new = max(len(row.past) for row in rows), max(len(row.ids) for row in rows)
        slots = np.full((len(rows), past + new), PADDING)
        ids = np.zeros((len(rows), new), dtype=np.int64)
        for i, row in enumerate(rows):
            slots[i, past - len(row.past) : past] = row.past
            slots[i, past : past + len(row.ids)] = row.slots
            ids[i, : len(row.ids)] = row.ids
        model = self.model
        table = torch.from_numpy(slots).to(model.device)
        mask, steps = (table != PADDING).long(), np.arange(new)
        if any(row.forks for row in rows):
            visible = np.stack([_visible(row, new) for row in rows])
            mask, steps = _with_branches(mask, visible, model.embedding.dtype), visible.sum(-1) - 1
        starts = np.array([len(row.past) for row in rows])
        positions = (starts[:, None] + steps) * (slots[:, past:] != PADDING)
        kind = PassCache if self.rewinds else RecurrentPassCache
        cache = kind(self.pool, table, past, len(model.layers) - 1)
        if isinstance(cache, RecurrentPassCache):
            cache.resume([self.pool.states[row.past[-1]] for row in rows if row.past])
        tiles = split(slots, new, self.pool.page, self.tile_cost) if self.traits.cascades else []
        with torch.no_grad(), self._linears.in_place(ids.size):
            hidden = self._pass(
                torch.from_numpy(ids).to(model.device),
                hooks,
                replaced(self._shortcuts(cache, Cascade(tiles) if tiles else None)),
                attention_mask=mask,
                position_ids=torch.from_numpy(positions).to(model.device),
                past_key_values=cache,
            )
        self._served |= cache.served
        if isinstance(cache, RecurrentPassCache):
            cache.keep([row.slots[-1] for row in rows])
        return hidden

    def _shortcuts(self, cache: PassCache, cascade: Cascade | None) -> Iterator[Swap]:
        """A generator, so that it looks for hooks only once those of the pass are set."""
        attentions = list(filter(is_unhooked, self._attentions))
        yield from our_attention(attentions, cache, cascade)
        yield from direct_linears([*attentions, *filter(is_unhooked, self._mlps)])

    @cached_property
    def _linears(self) -> PackedLinears:
        return PackedLinears(self.model.bridge)

    def _save_memory(self, rows: int) -> bool:
        had_room = self.pool.most_slots > 0
        self.pool.trim()
        return had_room or super()._save_memory(rows)

    def _fits(self, rows: int, width: int, keys: int) -> bool:
        kept = self.cache_bytes(rows * width, rows)
        return kept <= self.budget and super()._fits(rows, width, keys)

    def _keys_held(self, rows: Sequence[Row]) -> int:
        keys = super()._keys_held(rows)
        gathers = not self.traits.cascades or any(
            place.component not in ("residual", "mlp") for place in self.edited_places
        )
        is_step = all(row.grows and len(row.ids) == 1 for row in rows)
        return keys // _IN_PLACE_SAVING if is_step and not gathers else keys

    def _is_shared(self, row: Row) -> bool:
        return self.shares(len(row.past) + len(row.ids))

    def _ragged(self, rows: Sequence[R]) -> Iterator[list[R]]:
        """Batches of rows of similar length, so that little is padding."""
        as_long = Counter(len(row.ids) for row in rows)
        if len(as_long) == 1:
            yield from self._evenly(rows)
            return
        rows = sorted(rows, key=lambda row: -len(row.ids))
        start = 0
        while start < len(rows):
            width, end, past, padding = len(rows[start].ids), start + 1, len(rows[start].past), 0
            while end < len(rows):
                past, length = max(past, len(rows[end].past)), len(rows[end].ids)
                # Taking only some rows of a length would add padding and spare no pass.
                if length < len(rows[end - 1].ids):
                    padding += (width - length) * as_long[length]
                fits = self._fits(end - start + 1, width, past + width)
                if not fits or padding > _PASS_COST[self.hardware]:
                    break
                if past + width > min(self.model.context, self.longest):
                    break
                end += 1
            yield rows[start:end]
            start = end


def _visible(row: Row, width: int) -> np.ndarray:
    """The causal mask `[query, key]` of a row's new tokens. No branch sees another."""
    visible = np.tri(width, dtype=bool)
    for start, follows in row.forks.items():
        visible[start:, :start] = visible[follows, :start]
    return visible


def _with_branches(real: Tensor, visible: np.ndarray, dtype: torch.dtype) -> Tensor:
    """The additive attention mask, given which keys are `real` and not padding."""
    new = visible.shape[1]
    allowed = repeat(real.bool(), "row key -> row query key", query=new).clone()
    allowed[:, :, -new:] &= torch.from_numpy(visible).to(real.device)
    mask = torch.zeros_like(allowed, dtype=dtype).masked_fill(~allowed, torch.finfo(dtype).min)
    return rearrange(mask, "row query key -> row 1 query key")


def _longest_branched(config: Any) -> float:
    """A branch's keys are out of order, so it needs rotary positions and no window in effect."""
    if not getattr(config, "rope_parameters", None):
        return 0
    windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    return min(filter(None, windows), default=math.inf)


def _longest_shared(config: Any) -> float:
    """Past this length LongRoPE changes the rotation of every position, cached ones included."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [rope, *(kind for kind in rope.values() if isinstance(kind, dict))]
    return min(
        (k["original_max_position_embeddings"] for k in kinds if k.get("rope_type") == "longrope"),
        default=math.inf,
    )
