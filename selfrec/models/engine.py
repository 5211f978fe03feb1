"""A prefix tree of everything a model has read, so that no token is computed twice."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import psutil
import torch

from selfrec.core.errors import UsageError
from selfrec.core.layers import Layer
from selfrec.models.chat import Encoding
from selfrec.models.interventions import Intervention
from selfrec.models.kv import KVPool, Row, batches, forward, rows_at_once
from selfrec.models.model import Hook, HookedModel, residual_hook

# Rows of logits held at once.
_LOGIT_ROWS = 256


@dataclass(frozen=True)
class Reading:
    """Ids to read, the positions whose residuals to keep, and an intervention's strengths."""

    ids: Sequence[int]
    keep: Collection[int] = ()
    strengths: dict[int, float] = field(default_factory=dict)

    def then(self, ids: Sequence[int]) -> "Reading":
        return Reading([*self.ids, *ids], self.keep, self.strengths)


class Node:
    """One token after one particular prefix."""

    __slots__ = ("children", "hidden", "lacking", "residual", "slot", "used", "wanted")
    residual: torch.Tensor
    """`[layer, d_model]` on the CPU, once it has been wanted and computed."""
    hidden: torch.Tensor
    """The input of the unembedding, once it has been computed."""

    def __init__(self) -> None:
        self.children: dict[Hashable, Node] = {}
        self.slot = 0
        self.used = 0
        self.wanted = False
        self.lacking = True


@dataclass
class _Stretch(Row):
    nodes: list[Node]
    strengths: list[float]


class Engine:
    """Reads batches of sequences, computing only what the tree lacks.

    Results depend on the ids and the intervention alone, never on what was read before, so
    capture during play equals a fresh read. Hooks that a user changes need a `forget` first.
    """

    def __init__(
        self,
        model: HookedModel,
        layers: Sequence[Layer] = (),
        batch_size: int | None = None,
        intervention: Intervention | None = None,
    ) -> None:
        self.model, self.layers = model, list(layers)
        self.batch_size, self.intervention = rows_at_once(batch_size), intervention
        self.pool = KVPool()
        self.budget = memory_budget(model.device)
        self.tokens_computed = 0
        self.forget()

    def forget(self) -> None:
        self._root = Node()
        self._cached: list[Node] = []
        self._clock = 0
        self.pool.clear()

    def reading(self, encoding: Encoding, keep: Collection[int] = ()) -> Reading:
        strengths = self.intervention.strengths(encoding) if self.intervention else {}
        return Reading(encoding.ids, keep, strengths)

    def read(self, readings: Sequence[Reading]) -> list[list[Node]]:
        """Each reading's nodes, with their hidden states and the residuals asked for."""
        self._clock += 1
        paths = [self._walk(reading) for reading in readings]
        if self.pool.bytes_in_use() > self.budget:
            self._evict()
        try:
            for wave in self._plan(readings, paths):
                for batch in batches(self.model, wave, self.batch_size):
                    self._compute(batch)
        except BaseException:
            self.forget()  # Slots were promised that nothing has been written to.
            raise
        return paths

    @torch.no_grad()
    def log_probs(self, nodes: Sequence[Node]) -> Iterator[torch.Tensor]:
        """The next token's log-probabilities after each node. Equal nodes get equal values."""
        for start in range(0, len(nodes), _LOGIT_ROWS):
            block = nodes[start : start + _LOGIT_ROWS]
            distinct = dict.fromkeys(block)
            logits = self.model.logits(torch.stack([node.hidden for node in distinct]))
            rows = dict(zip(distinct, logits.log_softmax(-1), strict=True))
            yield from (rows[node] for node in block)

    def _walk(self, reading: Reading) -> list[Node]:
        self.model.require_fit(len(reading.ids))
        keys: list[Hashable] = list(reading.ids)
        for position, strength in reading.strengths.items():
            keys[position] = (keys[position], strength)
        node, path = self._root, []
        for key in keys:
            child = node.children.get(key)
            if child is None:
                child = node.children[key] = Node()
            child.used = self._clock
            path.append(node := child)
        if self.layers:
            for position in reading.keep:
                if not path[position].wanted:
                    path[position].wanted = path[position].lacking = True
        return path

    def _evict(self) -> None:
        """Free the keys and values that this read does not use. Residuals stay."""
        for node in self._cached:
            if node.used < self._clock:
                self.pool.free.append(node.slot)
                node.slot = 0
        self._cached = [node for node in self._cached if node.slot]

    def _plan(self, readings: Sequence[Reading], paths: list[list[Node]]) -> list[list[_Stretch]]:
        """Stretches to compute, in waves. One that branches off another comes a wave later."""
        planned: dict[Node, int] = {}
        waves: dict[int, list[_Stretch]] = defaultdict(list)
        for reading, path in sorted(zip(readings, paths, strict=True), key=lambda p: -len(p[1])):
            lacking = [i for i, node in enumerate(path) if node.lacking and node not in planned]
            if not lacking:
                continue
            start = next(i for i, node in enumerate(path) if i == lacking[0] or not node.slot)
            span = range(start, lacking[-1] + 1)
            wave = 1 + max((planned.get(node, -1) for node in path[:start]), default=-1)
            nodes = path[span.start : span.stop]
            homeless = [node for node in nodes if not node.slot]
            for node, slot in zip(homeless, self.pool.take(len(homeless)), strict=True):
                node.slot = slot
            self._cached += homeless
            for node in nodes:
                planned.setdefault(node, wave)
            stretch = _Stretch(
                past=[node.slot for node in path[:start]],
                ids=reading.ids[span.start : span.stop],
                slots=[node.slot for node in nodes],
                nodes=nodes,
                strengths=[reading.strengths.get(i, 0.0) for i in span],
            )
            waves[wave].append(stretch)
        return [waves[wave] for wave in sorted(waves)]

    def _compute(self, batch: list[_Stretch]) -> None:
        width = max(len(row.ids) for row in batch)
        placed = [
            (i * width + j, n) for i, row in enumerate(batch) for j, n in enumerate(row.nodes)
        ]
        wanted = [(index, node) for index, node in placed if node.wanted]
        indices = torch.tensor([index for index, _ in wanted], device=self.model.device)
        kept: list[torch.Tensor] = []

        def keep(stream: torch.Tensor) -> None:
            # Indexing copies, so the pass's own tensors are not kept alive.
            kept.append(stream.flatten(0, 1)[indices.to(stream.device)].to(indices.device))

        hooks: list[tuple[str, Hook]] = []
        if self.intervention:
            strengths = [row.strengths + [0.0] * (width - len(row.ids)) for row in batch]
            hooks.append(self.intervention.hook(strengths))
        if wanted:
            hooks += [(residual_hook(layer), keep) for layer in self.layers]
        with self.model.hooks(hooks):
            hidden = forward(self.model, self.pool, batch).flatten(0, 1).unbind()

        for index, node in placed:
            node.hidden, node.lacking = hidden[index], False
        if wanted:
            for (_, node), residual in zip(wanted, torch.stack(kept, dim=1).cpu(), strict=True):
                node.residual = residual
        self.tokens_computed += len(placed)


def games_at_once(engine: Engine, tokens: int) -> int:
    """How many games of this many tokens fit their keys and values in the engine's budget."""
    config = engine.model.bridge.cfg
    width = (config.n_key_value_heads or config.n_heads) * config.d_head
    per_token = 2 * config.n_layers * width * getattr(torch, engine.model.dtype).itemsize
    most = 32 if engine.model.device.type == "cpu" else 512  # More is no faster.
    return max(1, min(most, engine.budget // (per_token * tokens)))


def memory_budget(device: torch.device) -> int:
    """Bytes that keys and values may take: a quarter of what is free, up to 4 GiB on a CPU."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] // 4
    return min(psutil.virtual_memory().available // 4, 2**32)


@torch.no_grad()
def check_cache(model: HookedModel) -> None:
    """Refuse a model on which a ragged, cached batch differs from the bridge's plain pass."""
    ids = model.chat.encode_text("Is this the same model, read in pieces, as when read whole?")[:14]
    expected = model.bridge(torch.tensor([ids], device=model.device))[0, -1].float()
    if not expected.isfinite().all():
        raise model.overflow()
    engine, longer = Engine(model), ids[::-1]
    try:
        engine.read([Reading(ids[:3]), Reading(longer[:9])])
        path, _ = engine.read([Reading(ids), Reading(longer)])
        found = model.logits(path[-1].hidden[None])[0].to(expected.device)
    except (AttributeError, TypeError, RuntimeError, IndexError) as error:
        raise UsageError(f"{model.name} cannot be run on a shared cache: {error}") from error
    tolerance = 1e-3 if model.dtype == "float32" else 0.2
    if (found - expected).norm() > tolerance * expected.norm():
        raise UsageError(
            f"{model.name} gives other logits on a cache than on a fresh read, so its "
            "activations could not be trusted. Its architecture is not supported."
        )
