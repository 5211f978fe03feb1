"""The exact effect of patching each cell of a sweep."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from selfrec.analyses.causal.edits import Overwrite, OverwritePattern, TensorEdit
from selfrec.analyses.causal.tracer import Trace, Variant, shared_length
from selfrec.analyses.patch.cells import PairSweep, columns_of
from selfrec.analyses.patch.paths import Paths
from selfrec.analyses.patch.replacements import Replacer


class Effects(NamedTuple):
    metrics: tuple[float, float]
    """Of the original and of the counterfactual, unpatched."""
    changes: dict[int, np.ndarray]
    """For each side that was patched, how far each cell moves its metric."""


@torch.no_grad()
def exact(replacer: Replacer, paths: Paths | None, sweep: PairSweep) -> Effects:
    tracer, variants = replacer.tracer, []
    with tracer.traces(sweep.pair.readings) as traces:
        for side, (trace, readout) in enumerate(zip(traces, sweep.readouts, strict=True)):
            edits = _edits(replacer, sweep, traces, side) if side in replacer.spec.sides else []
            passes = paths.follow(tracer, trace, edits) if paths else [[edit] for edit in edits]
            variants.append(
                [Variant(trace, each, readout.positions, readout.layer) for each in ([], *passes)]
            )
        read = tracer.rerun([*variants[0], *variants[1]])
    halves = read[: len(variants[0])], read[len(variants[0]) :]
    original, other = metrics = [
        np.array(readout.score(torch.stack(half)).tolist())
        for readout, half in zip(sweep.readouts, halves, strict=True)
    ]
    changes = {side: metrics[side][1:] - metrics[side][0] for side in replacer.spec.sides}
    return Effects((original[0], other[0]), changes)


def _edits(
    replacer: Replacer, sweep: PairSweep, traces: Sequence[Trace], side: int
) -> list[TensorEdit]:
    """One for each cell."""
    model, spec = replacer.tracer.model, replacer.spec
    replacement = replacer.replacement(sweep, traces, side)
    # Within the shared opening a token would only be given its own value.
    shared = shared_length(*sweep.pair.readings) if spec.swaps else 0
    for_all_heads: dict[tuple[object, str], tuple[list[int], Tensor]] = {}
    edits: list[TensorEdit] = []
    for cell, at in sweep.patches.items():
        if (key := (cell.layer, cell.site)) not in for_all_heads:
            idle = {a for a, b in zip(*at, strict=False) if a == b < shared}
            moved = [position for position in at[side] if position not in idle]
            values = replacement.at(cell.layer, moved) if moved else torch.empty(0, 0)
            for_all_heads[key] = moved, values
        moved, values = for_all_heads[key]
        columns = columns_of(model, spec.component, cell.layer, cell.head, values.shape[1])
        if spec.component == "pattern":
            weights = values[:, columns.start : columns.stop]
            edits.append(OverwritePattern("pattern", cell.layer, moved, weights, cell.head or 0))
        else:
            edits.append(Overwrite(spec.component, cell.layer, moved, values, columns))
    return edits
