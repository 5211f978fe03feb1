"""A prefix tree of the tokens read so far, and planning the passes that compute what it lacks."""

from array import array
from bisect import bisect_left
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from selfrec.core.edits import TokenEdits
from selfrec.core.places import Place
from selfrec.models.chat.encoding import SharedPrefix
from selfrec.models.engine.backends.kv import Slot
from selfrec.models.engine.backends.plain import PlainBackend, Row

# Side branches of up to this many tokens in all share a row with the sequence that they leave.
_BRANCH_TOKENS = 12

Key = int | tuple[int, TokenEdits]
"""A token in the tree: its id, with its edits if it has any."""


class Node:
    """One token, with its edits, after one particular prefix."""

    __slots__ = ("children", "hidden", "is_kept", "is_pending", "kept", "slot")
    kept: torch.Tensor
    """Its activations at the engine's places, side by side and on the CPU, if `is_kept`."""
    hidden: torch.Tensor
    """The input of the unembedding, once it has been computed."""

    def __init__(self, is_pending: bool = True) -> None:
        self.children: dict[Hashable, Node] = {}
        self.slot: Slot = 0
        self.is_kept, self.is_pending = False, is_pending


@dataclass(frozen=True)
class Reading:
    """Token ids to read, the positions whose activations to keep, and the edits by position."""

    ids: Sequence[int]
    keep: Collection[int] = ()
    edits: Mapping[int, TokenEdits] = field(default_factory=dict)
    prefix: SharedPrefix | None = field(default=None, compare=False)
    edited_places: Collection[Place] = ()
    """Where its edits act, including any that match none of these tokens."""
    grows: bool = field(default=False, compare=False)
    """Whether a reply is being generated at its end."""

    def then(self, ids: Sequence[int]) -> "Reading":
        return replace(self, ids=[*self.ids, *ids])

    def keys(self, start: int = 0) -> list[Hashable]:
        """Cache keys include the edits, so tokens that are edited differently share no entry."""
        keys: list[Hashable] = list(self.ids[start:])
        for position, edits in self.edits.items():
            keys[position - start] = (keys[position - start], edits)
        return keys

    def edits_in(self, start: int, stop: int, offset: int = 0) -> dict[int, TokenEdits]:
        """The edits of these positions, by index in a row that has them from `offset` on."""
        edited = filter(self.edits.__contains__, range(start, stop))
        return {position - start + offset: self.edits[position] for position in edited}


Lookup = tuple[Reading, list[Node]]
"""A reading, and its path in the tree."""


@dataclass(kw_only=True)
class Segment(Row):
    """A row that computes a part of the tree: a run of tokens, and any short side branches."""

    nodes: list[Node]
    parent: Node | None
    branch_tokens: int = 0

    def add_branch(self, reading: Reading, path: list[Node], start: int, stop: int) -> None:
        self.forks = {**self.forks, len(self.nodes): self.nodes.index(path[start - 1])}
        self.edits = {**self.edits, **reading.edits_in(start, stop, len(self.nodes))}
        self.ids = [*self.ids, *reading.ids[start:stop]]
        self.nodes += path[start:stop]
        self.branch_tokens += stop - start

    def has_room(self, tokens: int, backend: PlainBackend) -> bool:
        length = len(self.past) + len(self.ids) + tokens
        return self.branch_tokens + tokens <= _BRANCH_TOKENS and backend.branches(length)


def walk(root: Node, reading: Reading, is_pending: bool = True) -> list[Node]:
    """The reading's path. Nodes that the tree lacks are added."""
    own = known = None if reading.edits else reading.prefix
    while known and known.root is not root:
        known = known.shorter
    path = list(known.nodes) if known else []
    node = path[-1] if path else root
    for key in reading.keys(len(path)):
        child = node.children.get(key)
        if child is None:
            child = node.children[key] = Node(is_pending)
        path.append(node := child)
    if own and own is not known:
        own.shorter, own.root, own.nodes = None, root, path[: own.length]
    return path


def cached_length(path: Sequence[Node]) -> int:
    """How many of its tokens are in the KV cache. They are always the first ones."""
    return bisect_left(path, True, key=lambda node: not node.slot)


def pending(reading: Reading, path: list[Node]) -> list[int]:
    """The positions that a reading needs and that are still to be computed."""
    last = len(path) - 1
    needed = (last, *reading.keep, *(position - 1 for position in reading.keep if position))
    return [position for position in needed if path[position].is_pending]


def plan(
    waiting: Sequence[Lookup], backend: PlainBackend, pasts: Mapping[Node, Sequence[Slot]]
) -> tuple[list[Segment], list[Lookup]]:
    """The segments that can be computed now, and the readings that must wait for them."""
    segments, later = [], []
    planned: dict[Node, Segment] = {}
    for reading, path in waiting:
        needed = [i for i in pending(reading, path) if path[i] not in planned]
        if not needed:
            continue
        known = min(cached_length(path), *needed)
        past = pasts.get(path[known - 1]) if known else None
        past = past or array("q", [node.slot for node in path[:known]])
        start, stop = backend.resume_at(past), max(needed) + 1
        if trunk := next(filter(None, map(planned.get, path[start:stop])), None):
            first = next(i for i in range(start, stop) if planned.get(path[i]) is not trunk)
            is_new = first > start and not any(node in planned for node in path[first:stop])
            if is_new and trunk.has_room(stop - first, backend):
                trunk.add_branch(reading, path, first, stop)
                planned |= dict.fromkeys(path[first:stop], trunk)
            else:
                later.append((reading, path))
            continue
        if not backend.rewinds:  # A pass must then end wherever another will begin.
            forks = (i + 1 for i in range(start, stop - 1) if len(path[i].children) > 1)
            if fork := next(forks, None):
                stop = fork
                later.append((reading, path))
        ids, edits = reading.ids[start:stop], reading.edits_in(start, stop)
        parent = path[start - 1] if start else None
        nodes, past = path[start:stop], past[:start]
        segments.append(Segment(ids, edits, past, grows=reading.grows, nodes=nodes, parent=parent))
        planned |= dict.fromkeys(nodes, segments[-1])
    return segments, later
