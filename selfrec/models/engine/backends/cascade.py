"""Cascade attention: a pass attends to keys and values where they lie in the pool.

The keys of a pass are split into tiles. Each tile is attended by itself, and the results are
merged by their log-sum-exp. The split follows from the rows' slots alone, and every tile takes
its mask from the model's own, so any layout, window or branch gives the same result.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from selfrec.models.engine.backends.kv import PADDING, CachedLayer

# Scores are kept in base 2, since `exp2` takes half the time of `exp` on a CPU.
_LOG2_E = math.log2(math.e)
_HIDDEN = -1e30
# In place of an index, where an array is padded. It picks a last entry that is added for it.
_NOTHING = -1


class Tile(NamedTuple):
    """Equally long blocks of keys, each with equally many rows that read it. It is one of these:

    - a stretch: one block, which all the rows under it read in one matrix product;
    - a run of pages: a block for each page, read by the row that has most of it;
    - the rest: a block for each row, of scattered tokens. Only these are copied.
    """

    slots: slice | np.ndarray
    readers: np.ndarray
    """`[block, reader]`: a row."""
    columns: np.ndarray
    """`[block, reader, key]`: where the reader's attention mask has that key."""


def split(slots: np.ndarray, new: int, page: int, least: int) -> list[Tile]:
    """Tiles for the slots `[row, key]`, whose last `new` columns are new. None if none would pay.

    A tile has a fixed cost, so it must spare a copy of at least `least` tokens.
    """
    if slots.size < least or slots.shape[1] <= 2 * new:
        return []  # With few cached tokens for each new one, the copy is cheap.
    row, column = np.nonzero(slots != PADDING)
    slot, rows = slots[row, column], len(slots)
    pages = slot // page
    reads = np.bincount(pages * rows + row, minlength=(pages.max() + 1) * rows).reshape(-1, rows)
    tile_of = np.full(len(reads), _NOTHING)
    # A query is copied to each of its pages, which pays only if a row has one new token.
    is_step = new == 1
    stretches = list(_stretches(reads, page, least, fewest_rows=2 if is_step else 1))
    for number, stretch in enumerate(stretches):
        tile_of[stretch], reads[stretch] = number, 0
    runs = list(_runs_of_pages(reads, page, least)) if is_step else []
    for number, run in enumerate(runs, start=len(stretches)):
        tile_of[run] = number
    tiles, tile_of = [], tile_of[pages]
    # Replies that begin alike have those few tokens in the page of one of them.
    tile_of[(tile_of >= len(stretches)) & (row != reads.argmax(1)[pages])] = _NOTHING
    for number in range(len(stretches) + len(runs)):
        at = np.flatnonzero(tile_of == number)
        build = _stretch if number < len(stretches) else partial(_run, page)
        tiles.append(build(row[at], column[at], slot[at]))
    if tiles and len(at := np.flatnonzero(tile_of == _NOTHING)):
        who, scattered = _by_row(row[at], slot[at], PADDING)
        tiles.append(Tile(scattered, who[:, None], _by_row(row[at], column[at])[1][:, None]))
    return tiles


def _run(page: int, row: np.ndarray, column: np.ndarray, slot: np.ndarray) -> Tile:
    first, blocks = slot.min() // page, slot.max() // page - slot.min() // page + 1
    block, key = np.divmod(slot - first * page, page)
    readers, columns = np.zeros((blocks, 1), dtype=int), np.full((blocks, 1, page), _NOTHING)
    readers[block, 0], columns[block, 0, key] = row, column
    return Tile(slice(first * page, (first + blocks) * page), readers, columns)


def _stretch(row: np.ndarray, column: np.ndarray, slot: np.ndarray) -> Tile:
    start, stop, is_reader = slot.min(), slot.max() + 1, np.bincount(row) > 0
    columns = np.full((1, is_reader.sum(), stop - start), _NOTHING)
    columns[0, is_reader.cumsum()[row] - 1, slot - start] = column
    return Tile(slice(start, stop), np.flatnonzero(is_reader)[None], columns)


def _runs_of_pages(reads: np.ndarray, page: int, least: int) -> Iterator[np.ndarray]:
    """Pages that are mostly one row's and lie close together. Those between are read in vain."""
    own = np.flatnonzero(2 * reads.max(1) > np.minimum(reads.sum(1), page))
    for run in np.split(own, np.flatnonzero((np.diff(own) - 1) * page > least) + 1):
        if len(run) * page >= least and 4 * len(run) > run[-1] - run[0]:
            yield run


def _stretches(reads: np.ndarray, page: int, least: int, fewest_rows: int) -> Iterator[slice]:
    """Each series of pages that the same rows read.

    A stretch goes on while most of its rows do, since a mask costs less than another tile.
    """
    counts, totals, stop = np.count_nonzero(reads, axis=1), reads.sum(1), 0
    is_filled = (2 * totals > counts * page) & (counts >= fewest_rows)
    for start in np.flatnonzero(is_filled).tolist():
        if start < stop:
            continue
        under, stop = reads[start] > 0, start + 1
        while stop < len(reads) and is_filled[stop - 1] and 3 * counts[stop] > 2 * counts[start]:
            if reads[stop, ~under].any():
                break
            stop += 1
        if totals[start:stop].sum() >= least:
            yield slice(start, stop)


def _by_row(
    row: np.ndarray, values: np.ndarray, padding: int = _NOTHING
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, and the values of each as one line of a padded table."""
    rows, counts = np.unique(row, return_counts=True)
    table = np.full((len(rows), counts.max()), padding)
    table[np.arange(counts.max()) < counts[:, None]] = values[np.argsort(row, kind="stable")]
    return rows, table


class _Placed(NamedTuple):
    """A tile on a device, under one attention mask."""

    slots: slice | Tensor
    readers: Tensor | None
    """`[block * reader]`, or None for every row in order."""
    bias: Tensor
    """`[block, reader, 1, query, key]`."""
    rows: Tensor | None
    """The distinct readers, likewise."""
    blocks: Tensor | None
    """`[row, block]`, if a row reads several."""


def _place(tiles: Sequence[Tile], mask: Tensor) -> list[_Placed]:
    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(mask.device)

    def chosen(rows: np.ndarray) -> Tensor | None:
        return None if np.array_equal(rows, np.arange(len(mask))) else on_device(rows)

    (by_row,) = mask.unbind(1)  # A mask for each head fails here, and so in the trial at loading.
    by_row = functional.pad(by_row.float().clamp(min=_HIDDEN) * _LOG2_E, (0, 1), value=_HIDDEN)
    placed = []
    for slots, readers, columns in tiles:
        bias = by_row.mT[on_device(readers)[..., None], on_device(columns)].mT.contiguous()
        rows, blocks = readers.ravel(), None
        if (np.diff(rows) <= 0).any():
            live = np.flatnonzero((columns != _NOTHING).any(-1))
            rows, table = _by_row(rows[live], live)
            blocks = on_device(table)
        where = slots if isinstance(slots, slice) else on_device(slots.ravel())
        placed.append(
            _Placed(where, chosen(readers.ravel()), bias[:, :, None], chosen(rows), blocks)
        )
    return placed


class Cascade:
    """The attention of one pass, for all of its layers."""

    def __init__(self, tiles: Sequence[Tile]) -> None:
        # A model has one mask, or a second for its layers with a sliding window.
        self._placed: Callable[[Tensor], list[_Placed]] = lru_cache(2)(partial(_place, tiles))

    def attend(
        self, query: Tensor, cached: CachedLayer, mask: Tensor, scale: float, softcap: float | None
    ) -> Tensor:
        """From `[row, head, token, d_head]` to `[row, token, head, d_head]`."""
        rows, heads, tokens, _ = query.shape
        # Query heads that share keys become extra queries, so the keys are never repeated.
        queries = query.unflatten(1, (cached.heads, -1)).transpose(0, 1).contiguous().flatten(2, 3)
        mixed = level = None
        for tile in self._placed(mask):
            asking = queries if tile.readers is None else queries.index_select(1, tile.readers)
            part, weight = _attend(asking, *cached.read(tile.slots), tile.bias, scale, softcap)
            if tile.blocks is not None:
                part, weight = _merge_blocks(part, weight, tile.blocks)
            if mixed is None and tile.rows is None:
                mixed, level = part, weight
                continue
            if mixed is None or level is None:
                mixed = part.new_zeros(*queries.shape[:-1], part.shape[-1])
                level = torch.full_like(mixed[..., :1], _HIDDEN)
            at = slice(None) if tile.rows is None else tile.rows
            level[:, at] = total = torch.logaddexp2(level[:, at], weight)
            mixed[:, at] = mixed[:, at].lerp_(part, (weight - total).exp2_())
        by_head = cast(Tensor, mixed).to(query.dtype).unflatten(2, (-1, tokens))
        return by_head.permute(1, 3, 0, 2, 4).reshape(rows, tokens, heads, -1)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """One tile's output for `[head, block * reader, query, d_head]`, and its log-sum-exp."""
    heads, blocks = len(keys), len(bias)
    keys, values = keys.unflatten(1, (blocks, -1)), values.unflatten(1, (blocks, -1))
    scores = _product(queries.view(heads, blocks, -1, queries.shape[-1]), keys.mT).float()
    if softcap:
        scores, scale = scores.mul_(scale / softcap).tanh_(), softcap
    by_token = scores.view(heads, *bias.shape[:2], -1, *bias.shape[-2:])
    torch.add(bias, by_token, alpha=scale * _LOG2_E, out=by_token)
    top = scores.amax(-1, keepdim=True)
    total = scores.sub_(top).exp2_().sum(-1, keepdim=True)
    mixed = _product(scores.to(values.dtype), values).float().div_(total)
    shape = (*queries.shape[:-1], -1)
    return mixed.view(shape), total.log2_().add_(top).view(shape)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for `[head, block, ...]`, where `right` may be a view of the pool."""
    if right.shape[1] == 1 or right.stride(0) == right.shape[1] * right.stride(1):
        return left @ right
    # To batch heads and blocks together, `matmul` would copy the view.
    result = left.new_empty(*left.shape[:-1], right.shape[-1])
    for head in zip(left, right, result, strict=True):
        torch.bmm(*head[:2], out=head[2])
    return result


def _merge_blocks(mixed: Tensor, level: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Merge the results of each row's blocks. A scattered sum on a GPU would not be repeatable."""
    levels = functional.pad(level, (0, 0, 0, 0, 0, 1), value=-math.inf)[:, blocks]
    top = levels.amax(2, keepdim=True)
    total = levels.sub_(top).exp2_().sum(2)
    parts = mixed.index_select(1, blocks.clamp(min=0).flatten()).unflatten(1, blocks.shape)
    return parts.mul_(levels).sum(2).div_(total), total.log2_().add_(top[:, :, 0])
