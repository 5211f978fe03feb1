"""The engine: it reads batches of sequences, and computes only what the prefix tree lacks."""

from array import array
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

import torch
from einops import rearrange

from selfrec.core.places import Place
from selfrec.core.progress import count_tokens
from selfrec.models.engine.backends.kv import Slot
from selfrec.models.engine.backends.plain import MAX_BATCH_SIZE, OutOfMemory, PlainBackend
from selfrec.models.engine.tree import (
    Key,
    Lookup,
    Node,
    Segment,
    cached_length,
    pending,
    plan,
    walk,
)
from selfrec.models.engine.tree import Reading as Reading
from selfrec.models.hooks import hook_name
from selfrec.models.rounding import Gap, Values, compare

# Rows of logits held at once.
_LOGIT_ROWS = 256
# Recurrent states kept for each sequence: a game goes on from its end, or from a fork near it.
_STATES_KEPT = 3


class Engine:
    """Reads sequences on a back end, and captures their activations at `places`.

    Results depend on the ids and the edits alone, never on what was read before, so capture
    during play equals a fresh read. If the user changes a hook, a new engine is needed.
    """

    def __init__(self, backend: PlainBackend, places: Sequence[Place] = ()) -> None:
        self.backend, self.model, self.places = backend, backend.model, list(places)
        self.tokens_computed = 0
        self._widths: list[int] = []
        self.forget()

    def reference(self) -> "Engine":
        """An uncached reference engine with a batch size of 1."""
        return Engine(PlainBackend(self.model, batch_size=1), self.places)

    def forget(self) -> None:
        self._root = Node()
        self._cached: list[Node] = []
        self._pasts: dict[Node, Sequence[Slot]] = {}
        """For each node at which the last passes ended, the slots of its whole path."""
        self.longest = Reading([])
        """The longest sequence read since `forget`, for the audit."""
        self.backend.pool.clear()

    def read(self, readings: Sequence[Reading]) -> list[list[Node]]:
        """Each reading's path, with activations at the positions that it keeps.

        The last node has its hidden state, and so has the one before each that is kept.
        """
        unshared: dict[Hashable, Node] = {}
        lookups = [(reading, self._walk(reading, unshared)) for reading in readings]
        while unread := [lookup for lookup in lookups if pending(*lookup)]:
            if all(map(self._compute_group, self._within_budget(unread))):
                break
        return [path for _, path in lookups]

    def advance(self, steps: Sequence[tuple[Node, Key]], keep: bool) -> list[Node] | None:
        """One decoding step: append a token to each node, without walking its prefix.

        It works only from nodes at which the last pass ended. Otherwise it returns None, and the
        caller must use `read`.
        """
        backend, pasts = self.backend, self._pasts
        if not all(node in pasts and key not in node.children for node, key in steps):
            return None
        length = 1 + max((len(pasts[node]) for node, _ in steps), default=0)
        fits = length <= self.model.context and backend.shares(length)
        if not (fits and backend.has_room(len(steps), len(steps))):
            return None
        segments = []
        for node, key in dict.fromkeys(steps):
            token, edits = (key, {}) if isinstance(key, int) else (key[0], {0: key[1]})
            child = node.children[key] = Node()
            child.is_kept = keep and bool(self.places)
            segments.append(
                Segment([token], edits, pasts[node], grows=True, nodes=[child], parent=node)
            )
        if not self._compute_segments(segments):
            return None
        return [node.children[key] for node, key in steps]

    def prune(self, readings: Sequence[Reading]) -> None:
        """Forget every token that is in none of these readings."""
        paths = [walk(self._root, each) for each in readings if self.backend.shares(len(each.ids))]
        self._evict(paths)
        used = {node for path in paths for node in path}
        for node in (self._root, *used):
            node.children = {key: child for key, child in node.children.items() if child in used}

    def note_length(self, reading: Reading) -> None:
        if len(reading.ids) > len(self.longest.ids):
            self.longest = reading

    def activations(self, nodes: Sequence[Node]) -> dict[Place, torch.Tensor]:
        """`[node, width]` at each place, for one or more nodes that a reading kept."""
        if not self.places:
            return {}
        parts = torch.stack([node.kept for node in nodes]).split(self._widths, dim=1)
        return {place: part.contiguous() for place, part in zip(self.places, parts, strict=True)}

    @torch.no_grad()
    def logits(self, nodes: Sequence[Node]) -> Iterator[torch.Tensor]:
        """`[node, vocabulary]` for the next token, in blocks. Equal nodes get equal values."""
        for start in range(0, len(nodes), _LOGIT_ROWS):
            block = nodes[start : start + _LOGIT_ROWS]
            distinct = {node: row for row, node in enumerate(dict.fromkeys(block))}
            logits = self.model.logits(torch.stack([node.hidden for node in distinct]))
            yield logits if len(distinct) == len(block) else logits[[distinct[n] for n in block]]

    def log_probs_of(self, tokens: Sequence[int], nodes: Sequence[Node]) -> list[float]:
        """The log-probability of each token after its node."""
        wanted = torch.tensor(tokens, dtype=torch.long, device=self.model.device).split(_LOGIT_ROWS)
        found = (
            logits.log_softmax(-1).gather(1, ids[:, None].to(logits.device))[:, 0].tolist()
            for logits, ids in zip(self.logits(nodes), wanted, strict=False)
        )
        return [value for block in found for value in block]

    def values(self, readings: Sequence[Reading]) -> Values:
        """The activations at the kept positions, and the log-probabilities of the tokens there."""
        paths = zip(readings, self.read(readings), strict=True)
        sites = [(path, each.ids[at], at) for each, path in paths for at in each.keep if at]
        kept = self.activations([path[at] for path, _, at in sites])
        tokens, before = [token for _, token, _ in sites], [path[at - 1] for path, _, at in sites]
        values = {str(place): rows for place, rows in kept.items()}
        return values | {"the log-probabilities": torch.tensor(self.log_probs_of(tokens, before))}

    def gap_from_reference(self, readings: Sequence[Reading]) -> Gap:
        return compare(self.model, self.values(readings), lambda: self.reference().values(readings))

    def sequences_that_fit(self, tokens: int) -> int:
        """How many sequences of this length the cache can hold within its budget."""
        if not self.backend.shares(tokens):
            return MAX_BATCH_SIZE
        return max(1, self.backend.budget // self.backend.cache_bytes(tokens, 2 * _STATES_KEPT))

    def _walk(self, reading: Reading, unshared: dict[Hashable, Node]) -> list[Node]:
        """A sequence that the back end cannot share gets a root of its own, for this read only."""
        self.model.require_fit(len(reading.ids))
        self.backend.edited_places.update(reading.edited_places)
        if self.backend.shares(len(reading.ids)):
            path = walk(self._root, reading)
        else:
            path = walk(unshared.setdefault(tuple(reading.keys()), Node()), reading, False)
            for position in (0, *reading.keep):
                path[position - 1].is_pending = True
        for position in reading.keep if self.places else ():
            if not path[position].is_kept:
                path[position].is_kept = path[position].is_pending = True
        self.note_length(reading)
        return path

    def _within_budget(self, unread: list[Lookup]) -> Iterator[list[Lookup]]:
        """Split into groups that fit the cache's budget, and evict to make room for each."""
        backend = self.backend
        new = sum(len(p) - cached_length(p) for _, p in unread if backend.shares(len(p)))
        if not new or backend.has_room(new, len(unread)):
            yield unread
            return
        groups: list[list[Lookup]] = [[]]
        nodes: set[Node] = set()
        for reading, path in unread:
            nodes.update(path)
            if groups[-1] and backend.cache_bytes(len(nodes), len(groups[-1]) + 1) > backend.budget:
                groups.append([])
                nodes = set(path)
            groups[-1].append((reading, path))
        for group in groups:
            paths = [path for _, path in group]
            new = len({node for path in paths for node in path[cached_length(path) :]})
            if not backend.has_room(new, len(group)):
                self._evict(paths)
            yield group

    def _evict(self, paths: list[list[Node]]) -> None:
        """Free the keys, values and states that these paths do not use. Activations stay."""
        used = {node for path in paths for node in path}
        idle = [node for node in self._cached if node not in used]
        self._pasts.clear()
        self.backend.pool.release(node.slot for node in idle)
        for node in idle:
            node.slot = 0
        self._cached = [node for node in self._cached if node.slot]
        if not self.backend.rewinds:
            ends = {node.slot for node in self._cached}
            for path in paths:
                past = [node.slot for node in path if node.slot]
                for _ in range(_STATES_KEPT):
                    past = past[: self.backend.resume_at(past)]
                    ends.discard(past.pop() if past else 0)
            self.backend.pool.drop_states(ends)

    def _compute_group(self, group: list[Lookup]) -> bool:
        waiting = sorted(group, key=lambda lookup: -len(lookup[1]))
        while waiting:
            segments, waiting = plan(waiting, self.backend, self._pasts)
            if not self._compute_segments(segments):
                return False
        return True

    def _compute_segments(self, segments: list[Segment]) -> bool:
        """False if the cache filled the device. It is then emptied, and its budget halved."""
        backend, batch_size, budget = self.backend, self.backend.batch_size, self.backend.budget
        try:
            backend.in_batches(segments, self._compute_batch)
        except BaseException as error:
            if not (isinstance(error, OutOfMemory) and budget):
                self.forget()  # The cache may be half written.
                raise
            backend.batch_size = batch_size
            backend.budget = min(budget, backend.pool.bytes_in_use()) // 2
            self._evict([])
            backend.pool.clear()
            backend.pool.trim()
            return False
        parents = (row.parent for row in segments if row.parent and len(row.parent.children) < 2)
        backend.pool.drop_states(node.slot for node in parents)
        # Recomputed tokens give up their old slots only now, since any row may have read them.
        replaced = [node.slot for row in segments for node in row.nodes if node.slot]
        backend.pool.release(replaced)
        self._pasts = {
            row.nodes[-1]: array("q", row.past) + array("q", row.slots)
            for row in segments
            if row.slots and not (replaced or row.forks)
        }
        for row in segments:
            for node, slot in zip(row.nodes, row.slots, strict=False):
                if not node.slot:
                    self._cached.append(node)
                node.slot = slot
        return True

    @torch.no_grad()
    def _compute_batch(self, batch: list[Segment]) -> None:
        backend, width = self.backend, max(len(row.ids) for row in batch)
        placed = [
            (i * width + j, node)
            for i, row in enumerate(batch)
            for j, node in enumerate(row.nodes)
            if node.is_pending
        ]
        wanted = [(index, node) for index, node in placed if node.is_kept]
        indices = torch.tensor([index for index, _ in wanted], device=self.model.device)
        kept: dict[Place, torch.Tensor] = {}

        def keep(place: Place, value: torch.Tensor) -> None:
            tokens = rearrange(value, "row token ... -> (row token) (...)")
            # Indexing copies, so the pass's own tensors are not kept alive.
            kept[place] = tokens[indices.to(value.device)].to(indices.device)

        hooks = [(hook_name(p.component, p.layer), partial(keep, p)) for p in self.places if wanted]
        hidden = backend.forward(batch, hooks).flatten(0, 1)[[index for index, _ in placed]]
        if wanted:
            parts = [kept[place] for place in self.places]
            self._widths = [part.shape[1] for part in parts]
            for (_, node), joined in zip(wanted, torch.cat(parts, dim=1).cpu(), strict=True):
                node.kept = joined
        for (_, node), state in zip(placed, hidden.unbind(), strict=True):
            node.hidden, node.is_pending = state, False
        self.tokens_computed += sum(len(row.ids) for row in batch)
        count_tokens(len(placed), written=sum(row.grows for row in batch))
        if not backend.rewinds and backend.pool.bytes_in_use() > 2 * backend.budget:
            tips = (row for row in batch if len(row.nodes[-1].children) < 2)
            backend.pool.drop_states(slot for row in tips for slot in row.slots[-1:])


def games_at_once(engine: Engine, tokens: int) -> int:
    most = 64 if engine.model.device.type == "cpu" else 512  # More is no faster.
    return min(most, engine.sequences_that_fit(tokens))
