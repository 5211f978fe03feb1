"""Path patching: a change reaches only the receivers, and passes through no other head."""

from collections.abc import Sequence
from functools import cache

import torch

from selfrec.analyses.causal.edits import Overwrite, TensorEdit, depth
from selfrec.analyses.causal.tracer import Trace, Tracer, Variant
from selfrec.analyses.patch.cells import columns_of, require_heads, sharing
from selfrec.analyses.patch.spec import PatchSpec, Receiver
from selfrec.core.errors import UsageError
from selfrec.core.layers import Layer
from selfrec.models.hooks import hook_name
from selfrec.models.model import HookedModel
from selfrec.models.support import blocks

# Each sender brings back its receivers' whole hooks, of which only a head's columns are kept.
_SENDERS_AT_ONCE = 64


class Paths:
    """With no `receivers`, the paths end in the model's output."""

    def __init__(self, model: HookedModel, spec: PatchSpec) -> None:
        self.model, self.component = model, spec.component
        self.receivers = () if spec.path_ends == "output" else spec.path_ends or ()
        for receiver in self.receivers:
            model.support.choose([receiver.layer], receiver.input)
            if receiver.head is not None:
                require_heads(model, [receiver.head])
        last = max((receiver.layer for receiver in self.receivers), default=len(model.layers))
        self.held = [
            layer for layer in model.support.choose(None, "head")[0] if depth(layer) <= last
        ]
        self.hooks = list(dict.fromkeys(hook_name(r.input, r.layer) for r in self.receivers))

    @property
    def needs(self) -> list[str]:
        """The hooks that a trace must keep."""
        return [*self.hooks, *(hook_name("head", layer) for layer in self.held)]

    def senders(self, layers: Sequence[Layer]) -> list[Layer]:
        """Those that come before some receiver."""
        if not self.receivers:
            return list(layers)
        found = [n for n in layers if any(self._precedes(n, each) for each in self.receivers)]
        if not found:
            raise UsageError("No chosen layer comes before a receiver, so there is no path.")
        return found

    def notes(self, chosen: Sequence[Layer]) -> list[str]:
        model, notes = self.model, []
        if late := [layer for layer in chosen if layer not in self.senders(chosen)]:
            notes.append(f"No path leads from {blocks(late)} to a receiver, so these are left out.")
        if free := [n for n in model.layers[1:] if n not in model.support.layers("head")]:
            notes.append(f"No heads can be held in {blocks(free)}, so paths pass through them.")
        for kind, layer, head in self.receivers:
            if head is not None and len(group := sharing(model, kind, layer, head)) > 1:
                notes.append(
                    f"Heads {group[0]} to {group[-1]} of block {layer} share the receiver "
                    f"{kind}.{layer}.{head}, so the change reaches them all."
                )
        return notes

    def follow(
        self, tracer: Tracer, trace: Trace, senders: Sequence[TensorEdit]
    ) -> list[list[TensorEdit]]:
        """For each sender, the edits that give the model what gets through of its change."""
        length = len(trace.reading.ids)

        @cache
        def holding(layer: Layer, start: int) -> TensorEdit:
            own = trace.kept[hook_name("head", layer)]
            return Overwrite("head", layer, range(start, length), own[start:])

        alone = []
        for sender in senders:
            later = [layer for layer in self.held if depth(layer) > depth(sender.layer)]
            start = min(sender.positions, default=None)
            alone.append([] if start is None else [sender, *(holding(n, start) for n in later)])
        if not self.receivers:
            return alone
        chunks = (alone[i : i + _SENDERS_AT_ONCE] for i in range(0, len(alone), _SENDERS_AT_ONCE))
        return [edits for chunk in chunks for edits in self._received(tracer, trace, chunk)]

    def _received(
        self, tracer: Tracer, trace: Trace, alone: list[list[TensorEdit]]
    ) -> list[list[TensorEdit]]:
        length, first = len(trace.reading.ids), min(receiver.layer for receiver in self.receivers)
        variants = [
            Variant(trace, edits, range(min(edits[0].positions), length), first, self.hooks)
            for edits in filter(None, alone)
        ]
        widths = [trace.kept[name].shape[1] for name in self.hooks]
        found = []
        for variant, read in zip(variants, tracer.rerun(variants), strict=True):
            by_hook = dict(zip(self.hooks, read.split(widths, dim=1), strict=True))
            found.append(
                [self._giving(receiver, variant.positions, by_hook) for receiver in self.receivers]
            )
        given = iter(found)
        return [next(given) if edits else [] for edits in alone]

    def _giving(
        self, receiver: Receiver, positions: Sequence[int], by_hook: dict[str, torch.Tensor]
    ) -> TensorEdit:
        """An MLP reads one token at a time, so giving it its new output is giving it its input."""
        kind, layer, head = receiver
        values = by_hook[hook_name(kind, layer)]
        columns = columns_of(self.model, kind, layer, head, values.shape[1])
        part = values[:, columns.start : columns.stop].clone()
        return Overwrite(kind, layer, positions, part, columns)

    def _precedes(self, layer: Layer, receiver: Receiver) -> bool:
        feeds_own_mlp = receiver.input == "mlp" and self.component in ("head", "attention")
        return depth(layer) < receiver.layer + feeds_own_mlp
