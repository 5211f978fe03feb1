"""Patching each cell exactly, with the other side's activations, an ablation or the user's own."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from selfrec.analyses.causal.edits import Overwrite, OverwritePattern, TensorEdit, columns_of
from selfrec.analyses.causal.pairs import Pair
from selfrec.analyses.causal.tracer import Trace, Tracer, Variant, shared_length
from selfrec.analyses.patch.contrast import (
    RelativePosition,
    position_at,
    relative_positions,
    segments,
)
from selfrec.analyses.patch.sweep import PairSweep, Sweep
from selfrec.core.errors import UsageError
from selfrec.core.layers import Layer
from selfrec.core.places import Place
from selfrec.core.progress import progress
from selfrec.core.seeds import derive_rng
from selfrec.models.hooks import hook_name

ByLayer = dict[Layer, Tensor]
"""`[token, width]` at each layer."""


class Effects(NamedTuple):
    metrics: Sequence[float]
    """Of the original and of the counterfactual, unpatched."""
    changes: dict[int, np.ndarray]
    """For each side that was patched, how far each cell moves its metric."""


class Patcher:
    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.spec, self.model = sweep, sweep.spec, sweep.model
        component, paths = self.spec.component, sweep.paths
        # Patterns are large, and are read only for the tokens that are patched.
        keep = [hook_name(component, layer) for layer in sweep.layers if component != "pattern"]
        keep += paths.needs if paths else []
        opening = sweep.pairs[0].pair.readings[0]
        self.tracer = Tracer(self.model, opening, keep, self.spec.batch_size)
        self.checksum = 0.0
        """Of all that the user's `replace_with` has returned."""

    @torch.no_grad()
    def exact(self, job: PairSweep) -> Effects:
        """A pass for each cell and side."""
        tracer, paths, variants = self.tracer, self.sweep.paths, []
        with tracer.traces(job.pair.readings) as traces:
            for side, (trace, readout) in enumerate(zip(traces, job.readouts, strict=True)):
                edits = self._edits(job, traces, side) if side in self.spec.sides else []
                passes = paths.follow(tracer, trace, edits) if paths else [[edit] for edit in edits]
                at, layer = readout.positions, readout.layer
                variants.append([Variant(trace, each, at, layer) for each in ([], *passes)])
            read = tracer.rerun([*variants[0], *variants[1]])
        halves = read[: len(variants[0])], read[len(variants[0]) :]
        metrics = [
            np.array(readout.score(torch.stack(half)).tolist())
            for readout, half in zip(job.readouts, halves, strict=True)
        ]
        changes = {side: metrics[side][1:] - metrics[side][0] for side in self.spec.sides}
        return Effects([each[0] for each in metrics], changes)

    def replacement(self, job: PairSweep, traces: Sequence[Trace], side: int) -> ByLayer:
        """New values for `job.positions(side)`. Means and samples come from all pairs' sides."""
        positions = job.positions(side)
        match self.spec.replace_with:
            case "zero":
                own = self.read(traces[side], positions)
                return {layer: torch.zeros_like(values) for layer, values in own.items()}
            case "mean":
                row_of, means = self._means
                rows = [row_of[relative] for relative in _relative(job, side)]
                return {layer: mean[rows] for layer, mean in means.items()}
            case "resample":
                return self._read_relative(*self._donor(job.pair, side), _relative(job, side))
        both = (zip(at[side], at[1 - side], strict=True) for at in job.sites.values())
        partners = dict(chain(*both))
        other = self.read(traces[1 - side], [partners[p] for p in positions])
        if not callable(function := self.spec.replace_with):
            return other
        own = self.read(traces[side], positions)
        new = {layer: values.clone() for layer, values in own.items()}
        for cell in job.cells:
            layer, at = cell.place.layer, np.searchsorted(positions, job.sites[cell.site][side])
            columns = columns_of(self.model, self.spec.component, cell.place, own[layer].shape[1])
            part = at.tolist(), slice(columns.start, columns.stop)
            values = _replaced(function, own[layer][part], other[layer][part], cell.place)
            new[layer][part] = values
            mixed = values.cpu().double() @ torch.arange(len(columns)).double().cos()
            self.checksum += float((mixed + 1).square().sum())
        return new

    def read(self, trace: Trace, positions: Sequence[int]) -> ByLayer:
        """A pattern's values are a token's weights on every key, head after head."""
        component, layers = self.spec.component, self.sweep.layers
        if component == "pattern":
            patterns = self.tracer.patterns(trace, positions, layers)
            flat = rearrange(patterns, "layer head query key -> layer query (head key)")
            return dict(zip(layers, flat, strict=True))
        return {n: trace.kept[hook_name(component, n)][list(positions)] for n in layers}

    def _edits(self, job: PairSweep, traces: Sequence[Trace], side: int) -> list[TensorEdit]:
        """One for each cell."""
        component, positions = self.spec.component, job.positions(side)
        new = self.replacement(job, traces, side) if positions else {}
        # Within the shared prefix a token would only be given its own value.
        shared = shared_length(*job.pair.readings) if self.spec.swaps else 0

        @cache
        def for_all_heads(layer: Layer, site: str) -> tuple[list[int], Tensor]:
            idle = {a for a, b in zip(*job.sites[site], strict=False) if a == b < shared}
            at = [position for position in job.sites[site][side] if position not in idle]
            return at, new[layer][np.searchsorted(positions, at)] if at else torch.empty(0, 0)

        edits: list[TensorEdit] = []
        for cell in job.cells:
            layer, head = cell.place.layer, cell.place.head
            at, values = for_all_heads(layer, cell.site)
            columns = columns_of(self.model, component, cell.place, values.shape[1])
            if component == "pattern":
                weights = values[:, columns.start : columns.stop]
                edits.append(OverwritePattern(component, layer, at, weights, head or 0))
            else:
                edits.append(Overwrite(component, layer, at, values, columns))
        return edits

    @cached_property
    def _means(self) -> tuple[dict[RelativePosition, int], ByLayer]:
        jobs, means = self.sweep.pairs, dict[Layer, Tensor]()
        every = sorted({at for job in jobs for n in self.spec.sides for at in _relative(job, n)})
        prompts = [(job.pair, side) for job in jobs for side in (0, 1)]
        for pair, side in progress("Averaging", prompts):
            for layer, values in self._read_relative(pair, side, every).items():
                means[layer] = means.get(layer, 0) + values.float() / len(prompts)
        return {relative: row for row, relative in enumerate(every)}, means

    def _donor(self, pair: Pair, side: int) -> tuple[Pair, int]:
        """One side of a pair from another group."""
        own = pair.contrast
        others = [j.pair for j in self.sweep.pairs if j.pair.contrast.group_id != own.group_id]
        rng = derive_rng("resample", self.spec.seed, own.game_id, side)
        return others[rng.integers(len(others))], int(rng.integers(2))

    def _read_relative(self, pair: Pair, side: int, wanted: Sequence[RelativePosition]) -> ByLayer:
        parts = segments(pair, side)
        with self.tracer.traces([pair.readings[side]]) as (trace,):
            return self.read(trace, [position_at(parts, relative) for relative in wanted])


def _replaced(function: Callable[..., Any], own: Tensor, other: Tensor, place: Place) -> Tensor:
    """The function gets float32 tensors, and its result is cast back to the model's precision."""
    new = function(own.float(), other.float(), place)
    if not isinstance(new, Tensor) or new.shape != own.shape:
        found = list(new.shape) if isinstance(new, Tensor) else type(new).__name__
        raise UsageError(
            f"`replace_with` must return a tensor of the shape that it got, {list(own.shape)} at "
            f"{place}, not {found}."
        )
    if not (new := new.detach().to(own)).isfinite().all():
        raise UsageError(f"`replace_with` returned values that are not finite at {place}.")
    return new


def _relative(job: PairSweep, side: int) -> list[RelativePosition]:
    known = relative_positions(segments(job.pair, side))
    return [known[position] for position in job.positions(side)]
