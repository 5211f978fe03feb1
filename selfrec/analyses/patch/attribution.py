"""Estimating every cell's effect at once: a gradient of the metric, times the cell's change."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from selfrec.analyses.causal.tracer import Trace, Variant
from selfrec.analyses.patch.alignment import token_table
from selfrec.analyses.patch.cells import PairSweep, columns_of
from selfrec.analyses.patch.effects import Effects
from selfrec.analyses.patch.replacements import ByLayer, Replacer
from selfrec.core.errors import UsageError
from selfrec.core.layers import Layer
from selfrec.models.hooks import Hook, hook_name, residual_hook


@torch.no_grad()
def attributed(replacer: Replacer, sweep: PairSweep) -> Effects:
    """The passes are as many for a thousand cells as for one."""
    spec, model = replacer.spec, replacer.tracer.model
    model.require_gradients(", or use `method='exact'`")
    with replacer.tracer.traces(sweep.pair.readings) as traces:
        original, other = (
            float(
                readout.score(Variant(trace, [], readout.positions, readout.layer).unedited()[None])
            )
            for trace, readout in zip(traces, sweep.readouts, strict=True)
        )
        gradients = _gradients(replacer, sweep, traces)
        changes = {n: _changes(replacer, sweep, traces, n, gradients[n]) for n in spec.sides}
    return Effects((original, other), changes)


def _changes(
    replacer: Replacer, sweep: PairSweep, traces: Sequence[Trace], side: int, gradients: ByLayer
) -> np.ndarray:
    if not (positions := sweep.positions(side)):
        return np.zeros(len(sweep.patches))
    new, old = replacer.replacement(sweep, traces, side), replacer.read(traces[side], positions)
    by_site = {cell.site: at[side] for cell, at in sweep.patches.items()}

    @cache
    def products(layer: Layer, site: str) -> np.ndarray:
        rows = [new.rows[position] for position in by_site[site]]
        moves = new.values[layer][rows].float() - old[layer][rows].float()
        return (gradients[layer][by_site[site]].to(moves) * moves).sum(0).cpu().numpy()

    model, component, changes = replacer.tracer.model, replacer.spec.component, []
    for cell in sweep.patches:
        each = products(cell.layer, cell.site)
        changes.append(each[columns_of(model, component, cell.layer, cell.head, len(each))].sum())
    return np.array(changes, dtype=float)


def _gradients(replacer: Replacer, sweep: PairSweep, traces: Sequence[Trace]) -> dict[int, ByLayer]:
    """For each patched side, the mean gradient on the straight way to the other side.

    A whole word's change is far from small, so the gradient at either end says little of it. Every
    layer's stream is held to that way, since left to itself it wanders far from both sides.
    """
    steps = replacer.spec.steps or 0
    fractions = [(step + 0.5) / steps for step in range(steps)] or [0.0]
    partners = token_table(sweep.pair)[["position", "partner"]].dropna().to_numpy(int, copy=True).T
    found: dict[int, ByLayer] = {}
    for side in replacer.spec.sides:
        if steps and found and _share_the_way(sweep, partners):
            found[side] = found[0]
            continue
        own, other = traces[side].kept, traces[1 - side].kept
        mean: ByLayer = {}
        for fraction in fractions:
            streams = {}
            for name in map(residual_hook, replacer.tracer.model.layers):
                streams[name] = stream = own[name].clone()
                here, there = stream[partners[side]], other[name][partners[1 - side]]
                stream[partners[side]] = here.lerp(there, fraction)
            for layer, gradient in _gradient(replacer, sweep, side, streams).items():
                mean[layer] = mean.get(layer, 0) + gradient / len(fractions)
        found[side] = mean
    return found


def _share_the_way(sweep: PairSweep, partners: np.ndarray) -> bool:
    """Whether the way back passes through the same inputs, and reads the same metric."""
    first, second = sweep.pair.sides
    return (
        np.array_equal(*partners)
        and len(first.reading.ids) == len(second.reading.ids)
        and first.reading.edits == second.reading.edits
        and first.encoding.tails == second.encoding.tails
        and [span.positions for span in first.encoding.spans]
        == [span.positions for span in second.encoding.spans]
    )


@torch.enable_grad()
def _gradient(
    replacer: Replacer, sweep: PairSweep, side: int, streams: dict[str, Tensor]
) -> ByLayer:
    """`[position, width]` at each layer, with the residual stream set to `streams`."""
    tracer, component = replacer.tracer, replacer.spec.component
    reading, readout = sweep.pair.readings[side], sweep.readouts[side]
    kept: dict[str, Tensor] = {}

    def keep(name: str, value: Tensor) -> Tensor:
        kept[name] = value
        return value.clone()  # Or a reshaped view would lie off the path of the gradient.

    names = [hook_name(component, layer) for layer in replacer.layers]
    read = [] if readout.layer is None else [residual_hook(readout.layer)]
    hooks: list[tuple[str, Hook]] = [
        (name, partial(_set_to, values)) for name, values in streams.items()
    ]
    hooks += [(name, partial(keep, name)) for name in dict.fromkeys([*names, *read])]
    hidden = tracer.model.forward(reading, hooks)
    (score,) = readout.score((kept[read[0]] if read else hidden)[:, list(readout.positions)])
    if not score.requires_grad:
        raise UsageError("Attribution needs a metric that returns a tensor with its gradient.")
    slopes = torch.autograd.grad(score, [kept[name] for name in names], materialize_grads=True)
    if component == "pattern":
        slopes = tuple(rearrange(s, "row head query key -> row query head key") for s in slopes)
    return {n: s[0].flatten(1).float() for n, s in zip(replacer.layers, slopes, strict=True)}


def _set_to(values: Tensor, stream: Tensor) -> Tensor:
    """Gradients pass as if the stream had come to these values by itself."""
    return (stream + (values.view(stream.shape) - stream).detach()).requires_grad_()
