"""Which stretches of tokens to compute next, so that each is computed once."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from selfrec.models.backends.plain import Memory, PlainBackend, Row
from selfrec.models.engine.tree import Node, Reading, remembered

Walked = tuple[Reading, list[Node]]

# Side branches of up to this many tokens in all are computed with the stretch that they leave.
_BRANCH_TOKENS = 12


@dataclass
class Stretch(Row):
    nodes: list[Node]
    strengths: list[float]
    follows: Node | None
    branch_tokens: int = field(default=0, init=False)

    def branch(self, after: Node, reading: Reading, nodes: list[Node], start: int) -> None:
        """Add the reading's `nodes`, which begin at its position `start`."""
        places = range(start, start + len(nodes))
        self.forks = {**self.forks, len(self.nodes): self.nodes.index(after)}
        self.ids = [*self.ids, *reading.ids[places.start : places.stop]]
        self.strengths += [reading.strengths.get(i, 0.0) for i in places]
        self.nodes += nodes
        self.branch_tokens += len(nodes)


def plan(
    waiting: Sequence[Walked], backend: PlainBackend, pasts: Mapping[Node, Sequence[Memory]]
) -> tuple[list[Stretch], list[Walked]]:
    """The stretches that can be computed now, and the readings that must wait for them."""
    wave, later = [], []
    planned: dict[Node, Stretch] = {}
    for reading, path in waiting:
        needed = [i for i in lacking(reading, path) if path[i] not in planned]
        if not needed:
            continue
        known = min(remembered(path), *needed)
        past = pasts.get(path[known - 1]) if known else None
        past = past or array("q", [node.memory for node in path[:known]])
        start, stop = backend.resume_at(past), max(needed) + 1
        if trunk := next(filter(None, map(planned.get, path[start:stop])), None):
            first = next(i for i in range(start, stop) if planned.get(path[i]) is not trunk)
            nodes = path[first:stop]
            if first > start and _takes(backend, trunk, nodes, planned):
                trunk.branch(path[first - 1], reading, nodes, first)
                planned |= dict.fromkeys(nodes, trunk)
            else:
                later.append((reading, path))
            continue
        if not backend.rewinds:  # So a pass must end wherever another will begin.
            forks = (i + 1 for i in range(start, stop - 1) if len(path[i].children) > 1)
            if fork := next(forks, None):
                stop = fork
                later.append((reading, path))
        strengths = [reading.strengths.get(i, 0.0) for i in range(start, stop)]
        follows, nodes = path[start - 1] if start else None, path[start:stop]
        wave.append(Stretch(past[:start], reading.ids[start:stop], (), nodes, strengths, follows))
        planned |= dict.fromkeys(nodes, wave[-1])
    return wave, later


def lacking(reading: Reading, path: list[Node]) -> list[int]:
    """Of the positions that a reading needs, those still to be computed."""
    last = len(path) - 1
    needed = (last, *reading.keep, *(position - 1 for position in reading.keep if position))
    return [position for position in needed if path[position].lacking]


def _takes(
    backend: PlainBackend, trunk: Stretch, nodes: list[Node], planned: Mapping[Node, Stretch]
) -> bool:
    return (
        trunk.branch_tokens + len(nodes) <= _BRANCH_TOKENS
        and backend.branches(len(trunk.past) + len(trunk.ids) + len(nodes))
        and not any(node in planned for node in nodes)
    )
