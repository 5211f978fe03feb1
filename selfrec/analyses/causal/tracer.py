"""Running a sequence once, then many edited versions of it for the least work."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from selfrec.analyses.causal.edits import Edit, depth
from selfrec.core.errors import UsageError
from selfrec.core.layers import Layer
from selfrec.models.backends.choice import choose_backend, open_backend
from selfrec.models.backends.plain import Memory, Row
from selfrec.models.backends.tuning import skipping_blocks
from selfrec.models.chat.encoding import common_length
from selfrec.models.engine.reading import Reading
from selfrec.models.hooks import Hook, hook_name, residual_hook
from selfrec.models.interventions import Intervention
from selfrec.models.model import HookedModel

FINAL = "final"
"""The name under which a trace keeps the input of the unembedding."""

# So few tokens cost less to run through every block than a pass of their own does.
_FEW_TOKENS = 4


@dataclass(frozen=True)
class Trace:
    reading: Reading
    memories: list[Memory]
    kept: dict[str, Tensor]
    """`[position, width]` by hook name."""


@dataclass(frozen=True)
class Variant:
    """An edited pass, and where to read it: at a layer, or else just before the unembedding."""

    trace: Trace
    edits: Sequence[Edit]
    positions: Sequence[int]
    layer: Layer | None = None
    hooks: Sequence[str] = ()
    """To read side by side in place of the stream. None of them comes before block `layer`."""

    @property
    def reads(self) -> Sequence[str]:
        return self.hooks or [FINAL if self.layer is None else residual_hook(self.layer)]

    def unedited(self) -> Tensor:
        return _side_by_side([self.trace.kept[name][list(self.positions)] for name in self.reads])


@dataclass
class _Job(Row):
    reading: Reading
    number: int = 0


class Tracer:
    """An edited pass starts as near to the first edited token and block as the back end can."""

    def __init__(
        self,
        model: HookedModel,
        opening: Reading,
        keep: Sequence[str] = (),
        intervention: Intervention | None = None,
        batch_size: int | None = None,
    ) -> None:
        """Later traces reuse as much of `opening` as they share. `keep` names further hooks."""
        self.model, self.intervention = model, intervention
        self.backend = open_backend(model, batch_size)
        self.skips = choose_backend(model).name == "fast" and model.support.restarts
        self.names = list(dict.fromkeys([*map(residual_hook, model.layers), *keep]))
        self.anchor = Trace(Reading([]), [], {})
        (self.anchor,) = self._trace([opening])

    @contextmanager
    def traces(self, readings: Sequence[Reading]) -> Iterator[list[Trace]]:
        with self.backend.scratch():
            yield self._trace(readings)

    def rerun(self, variants: Sequence[Variant]) -> list[Tensor]:
        """What each variant reads, as `[position, d_model]`."""
        found = [variant.unedited() for variant in variants]
        by_entry: dict[int, list[_Job]] = defaultdict(list)
        for number, variant in enumerate(variants):
            edited = [position for edit in variant.edits for position in edit.positions]
            if edited and min(edited) <= max(variant.positions):
                stop = max(*edited, *variant.positions) + 1
                job = self._job(variant.trace, min(edited), stop, number)
                entry = min(edit.entry for edit in variant.edits)
                if variant.layer is not None:
                    entry = min(entry, depth(variant.layer) - 1)
                by_entry[max(entry, -1) if self.skips else -1].append(job)
        for entry, jobs in list(by_entry.items()):
            if entry >= 0 and sum(len(job.ids) for job in jobs) <= _FEW_TOKENS:
                by_entry[-1] += by_entry.pop(entry)
        for entry, jobs in by_entry.items():
            self.backend.in_batches(jobs, partial(self._rerun, variants, entry, found))
        return found

    def attention(self, trace: Trace, position: int, layers: Sequence[Layer]) -> Tensor:
        """`[layer, head, key]` from one position."""
        return self.patterns(trace, [position], layers)[:, :, 0, : position + 1]

    def patterns(self, trace: Trace, positions: Sequence[int], layers: Sequence[Layer]) -> Tensor:
        """`[layer, head, query, key]` from these positions, to every token of the trace."""
        found: list[Tensor] = []
        job = self._job(trace, min(positions), max(positions) + 1)

        def keep(pattern: Tensor) -> None:
            rows = pattern[0, :, [position - len(job.past) for position in positions]].cpu()
            found.append(functional.pad(rows, (0, len(trace.reading.ids) - rows.shape[-1])))

        with self.backend.scratch():
            self._forward([job], [(hook_name("pattern", layer), keep) for layer in layers])
        return torch.stack(found).float()

    def _trace(self, readings: Sequence[Reading]) -> list[Trace]:
        jobs = []
        for number, reading in enumerate(readings):
            self.model.require_fit(len(reading.ids))
            self.model.require_known(max(reading.ids))
            shared = min(shared_length(reading, self.anchor.reading), len(reading.ids) - 1)
            jobs.append(self._job(Trace(reading, self.anchor.memories, {}), shared, None, number))
        traces = {}

        def trace(batch: list[_Job]) -> None:
            kept: dict[str, Tensor] = {}
            hooks = [(name, partial(kept.__setitem__, name)) for name in self.names]
            kept[FINAL] = self._forward(batch, hooks)
            if silent := set(self.names) - set(kept):
                raise UsageError(f"The hook {min(silent)} never fires in {self.model.name}.")
            if not kept[FINAL].isfinite().all():
                raise self.model.overflow()
            for i, job in enumerate(batch):
                whole = {}
                for name, rows in kept.items():
                    own = rows[i, : len(job.ids)].flatten(1)
                    before = self.anchor.kept.get(name, own)[: len(job.past)]
                    whole[name] = torch.cat([before, own])
                traces[job.number] = Trace(job.reading, [*job.past, *job.memories], whole)

        self.backend.in_batches(jobs, trace)
        return [traces[number] for number in range(len(jobs))]

    def _rerun(
        self, every: Sequence[Variant], entry: int, found: list[Tensor], batch: list[_Job]
    ) -> None:
        variants = [every[job.number] for job in batch]
        edits: dict[str, list[tuple[int, Edit]]] = defaultdict(list)
        for i, variant in enumerate(variants):
            for edit in variant.edits:
                edits[hook_name(edit.component, edit.layer)].append((i, edit))

        def edited(name: str, tensor: Tensor) -> Tensor:
            tensor, past = tensor.contiguous().clone(), max(len(job.past) for job in batch)
            for i, edit in edits.pop(name, ()):
                start = len(batch[i].past)
                edit.change(tensor[i], [p - start for p in edit.positions], past - start)
            return tensor

        stream = None
        if entry >= 0:
            name = residual_hook(entry)
            rows = [v.trace.kept[name][len(j.past) :] for v, j in zip(variants, batch, strict=True)]
            stream = edited(name, torch.nn.utils.rnn.pad_sequence(rows, batch_first=True))
            stream = stream[:, : max(len(job.ids) for job in batch)]
        read: dict[str, Tensor] = {}
        hooks: list[tuple[str, Hook]] = [(name, partial(edited, name)) for name in edits]
        for name in {name for variant in variants for name in variant.reads} - {FINAL}:
            hooks.append((name, partial(read.__setitem__, name)))
        with self.backend.scratch(), skipping_blocks(self.model.bridge, entry + 1, stream):
            read[FINAL] = self._forward(batch, hooks)
        if edits:
            raise UsageError(f"The hook {min(edits)} never fires in {self.model.name}.")
        for i, (job, variant) in enumerate(zip(batch, variants, strict=True)):
            rows_read = torch.tensor(variant.positions) - len(job.past)
            parts = [read[name][i, rows_read[rows_read >= 0]].flatten(1) for name in variant.reads]
            found[job.number][rows_read >= 0] = _side_by_side(parts)

    @torch.no_grad()
    def _forward(self, batch: list[_Job], hooks: Sequence[tuple[str, Hook]]) -> Tensor:
        steering = []
        if self.intervention:
            width = max(len(job.ids) for job in batch)
            strengths = [
                [job.reading.strengths.get(len(job.past) + i, 0.0) for i in range(width)]
                for job in batch
            ]
            steering.append(self.intervention.hook(strengths))
        return self.backend.forward(batch, [*steering, *hooks])

    def _job(self, trace: Trace, start: int, stop: int | None, number: int = 0) -> _Job:
        """A row that covers at least these positions."""
        reading = trace.reading
        if not self.backend.shares(len(reading.ids)):
            start, stop = 0, None
        start = self.backend.resume_at(trace.memories[:start])
        return _Job(trace.memories[:start], reading.ids[start:stop], (), reading, number)


def shared_length(first: Reading, second: Reading) -> int:
    """How many opening tokens give the same activations in both."""
    differing = {position for position, _ in first.strengths.items() ^ second.strengths.items()}
    return min([common_length(first.ids, second.ids), *differing])


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """They may come from blocks on different devices."""
    return torch.cat([part.to(parts[0].device) for part in parts], 1)
