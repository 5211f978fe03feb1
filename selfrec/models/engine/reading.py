"""Reading batches of sequences so that no token is computed twice."""

from array import array
from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from einops import rearrange

from selfrec.core.places import Place
from selfrec.models.backends.choice import open_backend
from selfrec.models.backends.plain import MAX_BATCH_SIZE, Memory, OutOfMemory, PlainBackend
from selfrec.models.chat.encoding import Encoding
from selfrec.models.engine.planning import Stretch, Walked, lacking, plan
from selfrec.models.engine.tree import Node, remembered, walk
from selfrec.models.engine.tree import Reading as Reading
from selfrec.models.hooks import Hook, hook_name
from selfrec.models.interventions import Intervention

if TYPE_CHECKING:
    from selfrec.models.model import HookedModel

# Rows of logits held at once.
_LOGIT_ROWS = 256
# A game may go on from its last token, or branch off at one of the forks just before.
_ENDS_KEPT = 3


class Engine:
    """Reads batches of sequences, computing only what the tree lacks.

    Results depend on the ids and the intervention alone, never on what was read before, so
    capture during play equals a fresh read. Hooks that a user changes need a new engine.
    """

    def __init__(
        self,
        model: "HookedModel",
        places: Sequence[Place] = (),
        batch_size: int | None = None,
        intervention: Intervention | None = None,
        backend: PlainBackend | None = None,
    ) -> None:
        self.model, self.places, self.intervention = model, list(places), intervention
        self.backend = backend or open_backend(model, batch_size)
        self.tokens_computed = 0
        self._widths: list[int] = []
        self.forget()

    def plain(self) -> "Engine":
        """Its like on the plain back end, a sequence at a time: what it must agree with."""
        backend = PlainBackend(self.model, batch_size=1)
        return Engine(self.model, self.places, None, self.intervention, backend)

    def forget(self) -> None:
        self._root = Node()
        self._cached: list[Node] = []
        self._pasts: dict[Node, Sequence[Memory]] = {}
        """The memories up to each node at which the last passes ended."""
        self.longest = Reading([])
        """Of the sequences read since."""
        self.backend.clear()

    def reading(self, encoding: Encoding, keep: Collection[int] = ()) -> Reading:
        strengths = self.intervention.strengths(encoding) if self.intervention else {}
        return Reading(encoding.ids, keep, strengths, encoding.bookmark)

    def read(self, readings: Sequence[Reading]) -> list[list[Node]]:
        """Each reading's nodes, with activations where it keeps them.

        The last node has its hidden state, and so has the one before each that is kept.
        """
        alone: dict[Hashable, Node] = {}
        paths = [self._walk(reading, alone) for reading in readings]
        while unread := [both for both in zip(readings, paths, strict=True) if lacking(*both)]:
            if all(map(self._compute_group, self._within_budget(unread))):
                break
        return paths

    def advance(self, steps: Sequence[tuple[Node, int]], keep: bool) -> list[Node] | None:
        """The nodes of one unsteered token after each node, with no look at what came before.

        It is a shortcut for nodes at which the last pass ended. None says that `read` is needed.
        """
        backend, pasts = self.backend, self._pasts
        if not all(node in pasts and token not in node.children for node, token in steps):
            return None
        length = 1 + max((len(pasts[node]) for node, _ in steps), default=0)
        room = backend.budget - self.model.support.cache_bytes(len(steps), len(steps))
        if length > self.model.context or not backend.shares(length):
            return None
        if backend.bytes_in_use() > room:
            return None
        wave = []
        for node, token in dict.fromkeys(steps):
            child = node.children[token] = Node()
            child.wanted = keep and bool(self.places)
            wave.append(Stretch(pasts[node], [token], (), [child], [0.0], node))
        if not self._compute_wave(wave):
            return None
        return [node.children[token] for node, token in steps]

    def note_length(self, reading: Reading) -> None:
        if len(reading.ids) > len(self.longest.ids):
            self.longest = reading

    def activations(self, nodes: Sequence[Node]) -> dict[Place, torch.Tensor]:
        """`[node, width]` at each place, for nodes that a reading kept."""
        if not (nodes and self.places):
            return {place: torch.empty(0, self.model.support.width(place)) for place in self.places}
        stacked = torch.stack([node.kept for node in nodes])
        parts = stacked.split(self._widths, dim=1)
        return {place: part.contiguous() for place, part in zip(self.places, parts, strict=True)}

    @torch.no_grad()
    def logits(self, nodes: Sequence[Node]) -> Iterator[torch.Tensor]:
        """`[node, vocabulary]` for the next token, in blocks. Equal nodes get equal values."""
        for start in range(0, len(nodes), _LOGIT_ROWS):
            block = nodes[start : start + _LOGIT_ROWS]
            distinct = {node: row for row, node in enumerate(dict.fromkeys(block))}
            logits = self.model.logits(torch.stack([node.hidden for node in distinct]))
            yield logits if len(distinct) == len(block) else logits[[distinct[n] for n in block]]

    def log_probs(self, nodes: Sequence[Node]) -> Iterator[torch.Tensor]:
        for logits in self.logits(nodes):
            yield from logits.log_softmax(-1)

    def log_probs_of(self, tokens: Sequence[int], nodes: Sequence[Node]) -> list[float]:
        """Of each token after its node."""
        wanted = torch.tensor(tokens, dtype=torch.long, device=self.model.device).split(_LOGIT_ROWS)
        found = (
            logits.log_softmax(-1).gather(1, ids[:, None].to(logits.device))[:, 0].tolist()
            for logits, ids in zip(self.logits(nodes), wanted, strict=False)
        )
        return [value for block in found for value in block]

    def _walk(self, reading: Reading, alone: dict[Hashable, Node]) -> list[Node]:
        """A sequence that shares nothing gets a root of its own in `alone`, for this read."""
        self.model.require_fit(len(reading.ids))
        if self.backend.shares(len(reading.ids)):
            path = walk(self._root, reading)
        else:
            path = walk(alone.setdefault(tuple(reading.keys()), Node()), reading, lacking=False)
            for position in (0, *reading.keep):
                path[position - 1].lacking = True
        if self.places:
            for position in reading.keep:
                if not path[position].wanted:
                    path[position].wanted = path[position].lacking = True
        self.note_length(reading)
        return path

    def _within_budget(self, unread: list[Walked]) -> Iterator[list[Walked]]:
        """Groups that each fit in the budget, or are one sequence. Room is made for each."""
        backend, size = self.backend, self.model.support.cache_bytes
        new = sum(len(path) - remembered(path) for _, path in unread if backend.shares(len(path)))
        if not new or backend.bytes_in_use() + size(new, len(unread)) <= backend.budget:
            yield unread
            return
        groups: list[list[Walked]] = [[]]
        nodes: set[Node] = set()
        for both in unread:
            nodes.update(both[1])
            if groups[-1] and size(len(nodes), len(groups[-1]) + 1) > backend.budget:
                groups.append([])
                nodes = set(both[1])
            groups[-1].append(both)
        for group in groups:
            paths = [path for _, path in group]
            new = len({node for path in paths for node in path[remembered(path) :]})
            if backend.bytes_in_use() + size(new, len(group)) > backend.budget:
                self._evict(paths)
            yield group

    def _evict(self, paths: list[list[Node]]) -> None:
        """Have the back end forget what these do not use. Activations stay."""
        used = {node for path in paths for node in path}
        idle = [node for node in self._cached if node not in used]
        self._pasts.clear()
        self.backend.release(node.memory for node in idle)
        for node in idle:
            node.memory = 0
        self._cached = [node for node in self._cached if node.memory]
        if not self.backend.rewinds:
            ends = {node.memory for node in self._cached}
            for path in paths:
                past = [node.memory for node in path if node.memory]
                for _ in range(_ENDS_KEPT):
                    past = past[: self.backend.resume_at(past)]
                    ends.discard(past.pop() if past else 0)
            self.backend.release_ends(ends)

    def _compute_group(self, group: list[Walked]) -> bool:
        waiting = sorted(group, key=lambda both: -len(both[1]))
        while waiting:
            wave, waiting = plan(waiting, self.backend, self._pasts)
            if not self._compute_wave(wave):
                return False
        return True

    def _compute_wave(self, wave: list[Stretch]) -> bool:
        """False if the cache filled the device. It is then empty, and the budget is smaller."""
        backend, batch_size, budget = self.backend, self.backend.batch_size, self.backend.budget

        def compute(batch: list[Stretch]) -> None:
            self._compute(batch)
            if not backend.rewinds and backend.bytes_in_use() > 2 * backend.budget:
                tips = (row for row in batch if len(row.nodes[-1].children) < 2)
                backend.release_ends(memory for row in tips for memory in row.memories[-1:])

        try:
            backend.in_batches(wave, compute)
        except BaseException as error:
            if not (isinstance(error, OutOfMemory) and budget):
                self.forget()  # The back end was left halfway.
                raise
            backend.batch_size, backend.budget = (
                batch_size,
                min(budget, backend.bytes_in_use()) // 2,
            )
            self._evict([])
            backend.clear()
            backend.trim()
            return False
        passed = (row.follows for row in wave if row.follows and len(row.follows.children) < 2)
        backend.release_ends(node.memory for node in passed)
        # Only now, since any row of the wave may have been reading the older memories.
        replaced = [node.memory for row in wave for node in row.nodes if node.memory]
        backend.release(replaced)
        self._pasts = {
            row.nodes[-1]: array("q", row.past) + array("q", row.memories)
            for row in wave
            if row.memories and not (replaced or row.forks)
        }
        for row in wave:
            for node, memory in zip(row.nodes, row.memories, strict=False):
                if not node.memory:
                    self._cached.append(node)
                node.memory = memory
        return True

    @torch.no_grad()
    def _compute(self, batch: list[Stretch]) -> None:
        width = max(len(row.ids) for row in batch)
        self.model.require_known(max(max(row.ids) for row in batch))
        placed = [
            (i * width + j, node)
            for i, row in enumerate(batch)
            for j, node in enumerate(row.nodes)
            if node.lacking
        ]
        wanted = [(index, node) for index, node in placed if node.wanted]
        indices = torch.tensor([index for index, _ in wanted], device=self.model.device)
        kept: dict[Place, torch.Tensor] = {}

        def keep(place: Place, value: torch.Tensor) -> None:
            tokens = rearrange(value, "row token ... -> (row token) (...)")
            # Indexing copies, so the pass's own tensors are not kept alive.
            kept[place] = tokens[indices.to(value.device)].to(indices.device)

        hooks: list[tuple[str, Hook]] = []
        if self.intervention:
            strengths = [row.strengths + [0.0] * (width - len(row.ids)) for row in batch]
            hooks.append(self.intervention.hook(strengths))
        if wanted:
            hooks += [(hook_name(p.component, p.layer), partial(keep, p)) for p in self.places]
        hidden = self.backend.forward(batch, hooks).flatten(0, 1)[[index for index, _ in placed]]

        if wanted:
            parts = [kept[place] for place in self.places]
            self._widths = [part.shape[1] for part in parts]
            for (_, node), joined in zip(wanted, torch.cat(parts, dim=1).cpu(), strict=True):
                node.kept = joined
        for (_, node), state in zip(placed, hidden.unbind(), strict=True):
            node.hidden, node.lacking = state, False
        self.tokens_computed += sum(len(row.ids) for row in batch)


def games_at_once(engine: Engine, tokens: int) -> int:
    most = 64 if engine.model.device.type == "cpu" else 512  # More is no faster.
    return min(most, sequences_that_fit(engine, tokens))


def sequences_that_fit(engine: Engine, tokens: int) -> int:
    """How many of this many tokens the back end can keep within its budget."""
    if not engine.backend.shares(tokens):
        return MAX_BATCH_SIZE
    each = engine.model.support.cache_bytes(tokens, ends=2 * _ENDS_KEPT)
    return max(1, engine.backend.budget // each)
