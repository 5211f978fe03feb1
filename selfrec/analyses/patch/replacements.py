"""What a patch puts in: the other side's activations, or an ablation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from einops import rearrange
from torch import Tensor

from selfrec.analyses.causal.pairs import Pair
from selfrec.analyses.causal.tracer import Trace, Tracer
from selfrec.analyses.patch.alignment import Landmark, landmarks, position_at, stretches
from selfrec.analyses.patch.cells import PairSweep
from selfrec.analyses.patch.spec import PatchSpec
from selfrec.core.layers import Layer
from selfrec.core.progress import progress
from selfrec.core.seeds import derive_rng
from selfrec.models.hooks import hook_name

ByLayer = dict[Layer, Tensor]
"""`[token, width]` at each layer."""


@dataclass(frozen=True)
class Replacement:
    """New values for some tokens of one side."""

    rows: dict[int, int]
    """By position."""
    values: ByLayer

    def at(self, layer: Layer, positions: Sequence[int]) -> Tensor:
        return self.values[layer][[self.rows[position] for position in positions]]


class Replacer:
    """Means and samples are drawn from both sides of all the sweeps' pairs."""

    def __init__(self, tracer: Tracer, spec: PatchSpec, sweeps: Sequence[PairSweep]) -> None:
        self.tracer, self.spec, self.sweeps = tracer, spec, sweeps
        self.layers = list(dict.fromkeys(cell.layer for cell in sweeps[0].patches))

    def replacement(self, sweep: PairSweep, traces: Sequence[Trace], side: int) -> Replacement:
        positions = sweep.positions(side)
        rows = {position: row for row, position in enumerate(positions)}
        if not positions:
            return Replacement(rows, {})
        match self.spec.replace_with:
            case "counterfactual":
                pairs = (zip(at[side], at[1 - side], strict=True) for at in sweep.patches.values())
                partners = dict(both for each in pairs for both in each)
                values = self.read(traces[1 - side], [partners[p] for p in positions])
            case "zero":
                own = self.read(traces[side], positions)
                values = {layer: torch.zeros_like(value) for layer, value in own.items()}
            case "mean":
                known, means = self._means
                wanted = [known[landmark] for landmark in _landmarks(sweep, side)]
                values = {layer: mean[wanted] for layer, mean in means.items()}
            case "resample":
                values = self._read_like(*self._donor(sweep.pair, side), _landmarks(sweep, side))
        return Replacement(rows, values)

    def read(self, trace: Trace, positions: Sequence[int]) -> ByLayer:
        """A pattern's values are a token's weights on every key, head after head."""
        if self.spec.component == "pattern":
            patterns = self.tracer.patterns(trace, positions, self.layers)
            flat = rearrange(patterns, "layer head query key -> layer query (head key)")
            return dict(zip(self.layers, flat, strict=True))
        kept = {layer: trace.kept[hook_name(self.spec.component, layer)] for layer in self.layers}
        return {layer: values[list(positions)] for layer, values in kept.items()}

    @cached_property
    def _means(self) -> tuple[dict[Landmark, int], ByLayer]:
        wanted = (_landmarks(sweep, side) for sweep in self.sweeps for side in self.spec.sides)
        every = sorted({landmark for each in wanted for landmark in each})
        means: ByLayer = {}
        prompts = [(sweep.pair, side) for sweep in self.sweeps for side in (0, 1)]
        for pair, side in progress("Averaging", prompts):
            for layer, values in self._read_like(pair, side, every).items():
                means[layer] = means.get(layer, 0) + values.float() / len(prompts)
        return {landmark: row for row, landmark in enumerate(every)}, means

    def _donor(self, pair: Pair, side: int) -> tuple[Pair, int]:
        """One side of a pair from another group."""
        own = pair.contrast
        others = [s.pair for s in self.sweeps if s.pair.contrast.group_id != own.group_id]
        rng = derive_rng("resample", self.spec.seed, own.game_id, side)
        return others[rng.integers(len(others))], int(rng.integers(2))

    def _read_like(self, pair: Pair, side: int, wanted: Sequence[Landmark]) -> ByLayer:
        parts = stretches(pair, side)
        with self.tracer.traces([pair.readings[side]]) as (trace,):
            return self.read(trace, [position_at(parts, landmark) for landmark in wanted])


def _landmarks(sweep: PairSweep, side: int) -> list[Landmark]:
    known = landmarks(stretches(sweep.pair, side))
    return [known[position] for position in sweep.positions(side)]
