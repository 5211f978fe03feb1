"""A prefix tree of tokens, and the readings that are looked up in it."""

from bisect import bisect_left
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace

import torch


class Node:
    """One token after one particular prefix."""

    __slots__ = ("children", "hidden", "kept", "lacking", "memory", "wanted")
    kept: torch.Tensor
    """The engine's places end to end, on the CPU, once it has been wanted and computed."""
    hidden: torch.Tensor
    """The input of the unembedding, once it has been computed."""

    def __init__(self, lacking: bool = True) -> None:
        self.children: dict[Hashable, Node] = {}
        self.memory = 0
        self.wanted = False
        self.lacking = lacking


@dataclass(eq=False)
class Bookmark:
    """Says that readings open with the same `length` tokens, so that those are looked up once."""

    length: int
    earlier: "Bookmark | None" = None
    """Of a shorter part of that opening."""
    root: Node | None = None
    nodes: Sequence[Node] = ()


@dataclass(frozen=True)
class Reading:
    """Ids to read, the positions whose activations to keep, and an intervention's strengths."""

    ids: Sequence[int]
    keep: Collection[int] = ()
    strengths: dict[int, float] = field(default_factory=dict)
    bookmark: Bookmark | None = field(default=None, compare=False)

    def then(self, ids: Sequence[int]) -> "Reading":
        return replace(self, ids=[*self.ids, *ids])

    def keys(self, start: int = 0) -> list[Hashable]:
        """A token that is steered is another token."""
        keys: list[Hashable] = list(self.ids[start:])
        for position, strength in self.strengths.items():
            keys[position - start] = (keys[position - start], strength)
        return keys


def walk(root: Node, reading: Reading, lacking: bool = True) -> list[Node]:
    """The reading's nodes. Those that the tree lacks are added."""
    own = known = None if reading.strengths else reading.bookmark
    while known and known.root is not root:
        known = known.earlier
    path = list(known.nodes) if known else []
    node = path[-1] if path else root
    for key in reading.keys(len(path)):
        child = node.children.get(key)
        if child is None:
            child = node.children[key] = Node(lacking)
        path.append(node := child)
    if own and own is not known:
        own.earlier, own.root, own.nodes = None, root, path[: own.length]
    return path


def remembered(path: Sequence[Node]) -> int:
    """How many of its tokens the back end holds. They are always the first ones."""
    return bisect_left(path, True, key=lambda node: not node.memory)
