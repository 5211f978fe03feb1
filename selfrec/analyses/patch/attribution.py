"""Attribution patching: each cell's effect is estimated as the gradient times its change.

The cells with the largest estimates are then patched exactly, as a check.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from selfrec.analyses.causal.edits import columns_of, depth
from selfrec.analyses.causal.tracer import Trace, Variant
from selfrec.analyses.patch.contrast import segments, token_table
from selfrec.analyses.patch.patcher import ByLayer, Effects, Patcher
from selfrec.analyses.patch.sweep import Cell, PairSweep
from selfrec.core.errors import UsageError
from selfrec.core.layers import Layer
from selfrec.models.hooks import Hook, hook_name, residual_hook

_ROUND = 8
_CHECKED_SHARE, _MOST_CHECKED = 0.2, 48

ByCell = Mapping[Cell, float]


@torch.no_grad()
def estimate(patcher: Patcher, job: PairSweep) -> Effects:
    """It takes as many passes for a thousand cells as for one."""
    patcher.model.require_gradients(", or use `method='exact'`")
    with patcher.tracer.traces(job.pair.readings) as traces:
        metrics = [
            float(each.score(Variant(trace, [], each.positions, each.layer).unedited()[None]))
            for trace, each in zip(traces, job.readouts, strict=True)
        ]
        gradients = _integrated_gradients(patcher, job, traces)
        changes = {n: _changes(patcher, job, traces, n, each) for n, each in gradients.items()}
    return Effects(metrics, changes)


def _changes(
    patcher: Patcher, job: PairSweep, traces: Sequence[Trace], side: int, gradients: ByLayer
) -> np.ndarray:
    if not (positions := job.positions(side)):
        return np.zeros(len(job.cells))
    new, old = patcher.replacement(job, traces, side), patcher.read(traces[side], positions)

    @cache
    def products(layer: Layer, site: str) -> np.ndarray:
        rows = np.searchsorted(positions, at := job.sites[site][side])
        moves = new[layer][rows].float() - old[layer][rows].float()
        return (gradients[layer][at].to(moves) * moves).sum(0).cpu().numpy()

    changes = []
    for cell in job.cells:
        each = products(cell.place.layer, cell.site)
        columns = columns_of(patcher.model, patcher.spec.component, cell.place, len(each))
        changes.append(each[columns].sum())
    return np.array(changes, dtype=float)


def _integrated_gradients(
    patcher: Patcher, job: PairSweep, traces: Sequence[Trace]
) -> dict[int, ByLayer]:
    """For each patched side, the mean gradient along the straight line to the other side.

    Changing a whole word is no small step, so the gradient at either end predicts it badly. The
    stream is interpolated at every layer, since otherwise later layers drift far from both sides.
    """
    steps = patcher.spec.steps or 0
    fractions = [(step + 0.5) / steps for step in range(steps)] or [0.0]
    partners = token_table(job.pair)[["position", "partner"]].dropna().to_numpy(int, copy=True).T
    found: dict[int, ByLayer] = {}
    for side in patcher.spec.sides:
        if steps and found and _is_symmetric(job, partners):
            found[side] = found[0]
            continue
        own, other = traces[side].kept, traces[1 - side].kept
        mean = found.setdefault(side, {})
        for fraction in fractions:
            streams = {}
            for name in map(residual_hook, patcher.model.layers):
                streams[name] = stream = own[name].clone()
                here, there = stream[partners[side]], other[name][partners[1 - side]]
                stream[partners[side]] = here.lerp(there, fraction)
            for layer, gradient in _gradient(patcher, job, side, streams).items():
                mean[layer] = mean.get(layer, 0) + gradient / len(fractions)
    return found


def _is_symmetric(job: PairSweep, partners: np.ndarray) -> bool:
    """Whether the line back passes through the same inputs, and reads the same metric."""
    first, second = (
        (len(s.reading.ids), s.reading.edits, s.encoding.tails, segments(job.pair, n))
        for n, s in enumerate(job.pair.sides)
    )
    return np.array_equal(*partners) and first == second


@torch.enable_grad()
def _gradient(patcher: Patcher, job: PairSweep, side: int, streams: dict[str, Tensor]) -> ByLayer:
    """`[position, width]` at each layer, with the residual stream set to `streams`."""
    component, layers, readout = patcher.spec.component, patcher.sweep.layers, job.readouts[side]
    kept: dict[str, Tensor] = {}

    def keep(name: str, value: Tensor) -> Tensor:
        kept[name] = value
        return value.clone()  # Or a reshaped view would lie off the path of the gradient.

    names = [hook_name(component, layer) for layer in layers]
    read = [] if readout.layer is None else [residual_hook(readout.layer)]
    hooks: list[tuple[str, Hook]] = [(name, partial(_set_to, x)) for name, x in streams.items()]
    hooks += [(name, partial(keep, name)) for name in dict.fromkeys([*names, *read])]
    hidden = patcher.model.forward(job.pair.readings[side], hooks)
    (score,) = readout.score((kept[read[0]] if read else hidden)[:, list(readout.positions)])
    if not score.requires_grad:
        raise UsageError("Attribution needs a metric that returns a tensor with its gradient.")
    slopes = torch.autograd.grad(score, [kept[name] for name in names], materialize_grads=True)
    if component == "pattern":
        slopes = tuple(rearrange(s, "row head query key -> row query head key") for s in slopes)
    return {layer: s[0].flatten(1).float() for layer, s in zip(layers, slopes, strict=True)}


def _set_to(values: Tensor, stream: Tensor) -> Tensor:
    """A straight-through overwrite: the values change, and gradients pass as before."""
    return (stream + (values.view(stream.shape) - stream).detach()).requires_grad_()


def check_largest(
    estimates: ByCell, exactly: Callable[[Sequence[Cell]], ByCell], is_stream: bool
) -> None:
    """Call `exactly` on the largest cells, a few at a time: a fifth of them in all, within limits.

    In the residual stream a site's error changes slowly from layer to layer, and is largest at the
    first. So each check also corrects the estimates around it, before the next cells are chosen.
    """
    share = int(_CHECKED_SHARE * len(estimates))
    budget = min(len(estimates), max(_ROUND, min(share, _MOST_CHECKED)))
    by_site: dict[str, list[Cell]] = {}
    for cell in _by_size(estimates) if is_stream else ():
        by_site.setdefault(cell.site, []).append(cell)
    sites = [sorted(cells, key=lambda cell: depth(cell.place.layer)) for cells in by_site.values()]

    firsts = [cells[0] for cells in sites[: max(0, budget - 3 * _ROUND)]]
    known = dict(exactly(firsts)) if firsts else {}
    while len(known) < budget:
        best = {**estimates}
        for cells in sites:
            best |= _corrected(cells, estimates, known)
        unchecked = [cell for cell in _by_size(best) if cell not in known]
        known |= exactly(unchecked[: min(_ROUND, budget - len(known))])


def _corrected(cells: Sequence[Cell], estimates: ByCell, known: ByCell) -> ByCell:
    """One site's cells, by layer. The error is interpolated, and taken as zero at the last."""
    errors = {len(cells) - 1: 0.0}
    errors |= {i: known[cell] - estimates[cell] for i, cell in enumerate(cells) if cell in known}
    at = sorted(errors)
    between = np.interp(np.arange(len(cells)), at, [errors[i] for i in at])
    return {cell: estimates[cell] + error for cell, error in zip(cells, between, strict=True)}


def _by_size(effects: ByCell) -> list[Cell]:
    return sorted(effects, key=lambda cell: -abs(effects[cell]))
