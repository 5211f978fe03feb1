"""Running a sequence once, then many edited variants of it that reuse its cache."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from selfrec.analyses.causal.edits import TensorEdit, depth
from selfrec.core.errors import UsageError
from selfrec.core.layers import Layer
from selfrec.models.chat.encoding import common_length
from selfrec.models.engine.backends.kv import Slot
from selfrec.models.engine.backends.plain import Row
from selfrec.models.engine.reading import Reading
from selfrec.models.hooks import Hook, hook_name, residual_hook
from selfrec.models.model import HookedModel
from selfrec.models.tuning import skipping_blocks

FINAL = "final"
"""The name under which a trace keeps the input of the unembedding."""

# So few tokens cost less to run through every block than to give a pass of their own.
_FEW_TOKENS = 4


@dataclass(frozen=True)
class Trace:
    """One unpatched pass: its cached tokens, and the activations that were recorded."""

    reading: Reading
    slots: list[Slot]
    kept: dict[str, Tensor]
    """`[position, width]` by hook name."""


@dataclass(frozen=True)
class Variant:
    """An edited pass, and where to read it: at a layer, or else just before the unembedding."""

    trace: Trace
    edits: Sequence[TensorEdit]
    positions: Sequence[int]
    layer: Layer | None = None
    hooks: Sequence[str] = ()
    """Hooks to read, side by side, in place of the stream. None is before block `layer`."""

    @property
    def reads(self) -> Sequence[str]:
        return self.hooks or [FINAL if self.layer is None else residual_hook(self.layer)]

    def unedited(self) -> Tensor:
        return _side_by_side([self.trace.kept[name][list(self.positions)] for name in self.reads])


@dataclass(kw_only=True)
class _TracedRow(Row):
    reading: Reading
    number: int


class Tracer:
    """Reruns traces with edits, from the first edited token and block if the back end can."""

    def __init__(
        self,
        model: HookedModel,
        opening: Reading,
        keep: Sequence[str] = (),
        batch_size: int | None = None,
    ) -> None:
        """Traces reuse the prefix that they share with `opening`. `keep` names hooks to record."""
        self.model, self.backend = model, model.open_backend(batch_size)
        self.skips = model.choose_backend()[0] == "fast" and model.support.restarts
        self.names = list(dict.fromkeys([*map(residual_hook, model.layers), *keep]))
        self.opening = Trace(Reading([]), [], {})
        (self.opening,) = self._trace([opening])

    @contextmanager
    def traces(self, readings: Sequence[Reading]) -> Iterator[list[Trace]]:
        with self.backend.pool.scratch():
            yield self._trace(readings)

    def rerun(self, variants: Sequence[Variant]) -> list[Tensor]:
        """What each variant reads, as `[position, d_model]`."""
        found = [variant.unedited() for variant in variants]
        by_entry: dict[int, list[_TracedRow]] = defaultdict(list)
        for number, variant in enumerate(variants):
            edited = [position for edit in variant.edits for position in edit.positions]
            if edited and min(edited) <= max(variant.positions):
                stop = max(*edited, *variant.positions) + 1
                job = self._row(variant.trace, min(edited), stop, number)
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

    @torch.no_grad()
    def patterns(self, trace: Trace, positions: Sequence[int], layers: Sequence[Layer]) -> Tensor:
        """`[layer, head, query, key]` from these positions, to every token of the trace."""
        found: list[Tensor] = []
        job = self._row(trace, min(positions), max(positions) + 1)

        def keep(pattern: Tensor) -> None:
            rows = pattern[0, :, [position - len(job.past) for position in positions]].cpu()
            found.append(functional.pad(rows, (0, len(trace.reading.ids) - rows.shape[-1])))

        with self.backend.pool.scratch():
            self.backend.forward([job], [(hook_name("pattern", layer), keep) for layer in layers])
        return torch.stack(found).float()

    @torch.no_grad()
    def _trace(self, readings: Sequence[Reading]) -> list[Trace]:
        jobs = []
        for number, reading in enumerate(readings):
            self.model.require_fit(len(reading.ids))
            self.backend.edited_places.update(reading.edited_places)
            shared = min(shared_length(reading, self.opening.reading), len(reading.ids) - 1)
            jobs.append(self._row(Trace(reading, self.opening.slots, {}), shared, None, number))
        traces = {}

        def trace(batch: list[_TracedRow]) -> None:
            kept: dict[str, Tensor] = {}
            hooks = [(name, partial(kept.__setitem__, name)) for name in self.names]
            kept[FINAL] = self.backend.forward(batch, hooks)
            if silent := set(self.names) - set(kept):
                raise UsageError(f"The hook {min(silent)} never fires in {self.model.name}.")
            if not kept[FINAL].isfinite().all():
                raise self.model.overflow()
            for i, job in enumerate(batch):
                whole = {}
                for name, rows in kept.items():
                    own = rows[i, : len(job.ids)].flatten(1)
                    before = self.opening.kept.get(name, own)[: len(job.past)]
                    whole[name] = torch.cat([before, own])
                traces[job.number] = Trace(job.reading, [*job.past, *job.slots], whole)

        self.backend.in_batches(jobs, trace)
        return [traces[number] for number in range(len(jobs))]

    @torch.no_grad()
    def _rerun(
        self, every: Sequence[Variant], entry: int, found: list[Tensor], batch: list[_TracedRow]
    ) -> None:
        variants = [every[job.number] for job in batch]
        edits: dict[str, list[tuple[int, TensorEdit]]] = defaultdict(list)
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
        with self.backend.pool.scratch(), skipping_blocks(self.model.bridge, entry + 1, stream):
            read[FINAL] = self.backend.forward(batch, hooks)
        if edits:
            raise UsageError(f"The hook {min(edits)} never fires in {self.model.name}.")
        for i, (job, variant) in enumerate(zip(batch, variants, strict=True)):
            rows_read = torch.tensor(variant.positions) - len(job.past)
            parts = [read[name][i, rows_read[rows_read >= 0]].flatten(1) for name in variant.reads]
            found[job.number][rows_read >= 0] = _side_by_side(parts)

    def _row(self, trace: Trace, start: int, stop: int | None, number: int = 0) -> _TracedRow:
        """A row that computes at least these positions of the trace again."""
        reading = trace.reading
        if not self.backend.shares(len(reading.ids)):
            start, stop = 0, None
        start = self.backend.resume_at(trace.slots[:start])
        ids = reading.ids[start:stop]
        edits = reading.edits_in(start, start + len(ids))
        return _TracedRow(ids, edits, trace.slots[:start], reading=reading, number=number)


def shared_length(first: Reading, second: Reading) -> int:
    """The length of the prefix in which both have the same tokens and the same edits."""
    differing = {position for position, _ in first.edits.items() ^ second.edits.items()}
    return min([common_length(first.ids, second.ids), *differing])


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate along the width. The parts may be on different devices."""
    return torch.cat([part.to(parts[0].device) for part in parts], 1)
