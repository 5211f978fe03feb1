"""Path patching: a change reaches only the receivers, and passes through no other head."""

from collections.abc import Iterator, Sequence
from functools import cache

from selfrec.analyses.causal.edits import Overwrite, TensorEdit, columns_of, depth, heads_sharing
from selfrec.analyses.causal.tracer import Trace, Tracer, Variant
from selfrec.analyses.patch.spec import PatchSpec, Receiver
from selfrec.core.errors import UsageError, require_range
from selfrec.core.layers import Layer
from selfrec.models.hooks import hook_name
from selfrec.models.model import HookedModel
from selfrec.models.support import blocks

# Each sender brings back its receivers' whole hooks, of which only a head's columns are kept.
_SENDERS_AT_ONCE = 64

Edits = list[TensorEdit]


class Paths:
    """With no `receivers`, the paths end in the model's output."""

    def __init__(self, model: HookedModel, spec: PatchSpec) -> None:
        self.model, self.component, self.receivers = model, spec.component, spec.path_ends
        for receiver in self.receivers:
            model.support.choose([receiver.layer], receiver.input)
            require_range("A receiver's head", receiver.head or 0, 0, model.bridge.cfg.n_heads - 1)
        last = max((receiver.layer for receiver in self.receivers), default=len(model.layers))
        self.frozen = [n for n in model.support.choose(None, "head")[0] if depth(n) <= last]
        self.hooks = list(dict.fromkeys(hook_name(r.input, r.layer) for r in self.receivers))
        self.needs = [*self.hooks, *(hook_name("head", layer) for layer in self.frozen)]
        """The hooks that a trace must keep."""

    def senders(self, layers: Sequence[Layer]) -> list[Layer]:
        """The layers that come before some receiver."""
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
        for receiver in self.receivers:
            if len(group := heads_sharing(model, receiver.input, receiver.place)) > 1:
                notes.append(
                    f"Heads {group[0]} to {group[-1]} of block {receiver.layer} share the "
                    f"receiver {receiver}, so the change reaches them all."
                )
        return notes

    def follow(self, tracer: Tracer, trace: Trace, senders: Sequence[TensorEdit]) -> list[Edits]:
        """For each sender, the edits that apply its change along the paths alone."""
        length = len(trace.reading.ids)

        @cache
        def freeze(layer: Layer, start: int) -> TensorEdit:
            own = trace.kept[hook_name("head", layer)]
            return Overwrite("head", layer, range(start, length), own[start:])

        passes = []
        for sender in senders:
            later = [layer for layer in self.frozen if depth(layer) > depth(sender.layer)]
            start = min(sender.positions, default=None)
            passes.append([] if start is None else [sender, *(freeze(n, start) for n in later)])
        if not self.receivers:
            return passes
        chunks = (passes[i : i + _SENDERS_AT_ONCE] for i in range(0, len(passes), _SENDERS_AT_ONCE))
        return [edits for chunk in chunks for edits in self._at_receivers(tracer, trace, chunk)]

    def _at_receivers(self, tracer: Tracer, trace: Trace, passes: list[Edits]) -> Iterator[Edits]:
        """For each pass, the edits that set the receivers to the values that they have in it.

        An MLP reads one token at a time, so setting its output is the same as setting its input.
        """
        length, first = len(trace.reading.ids), min(receiver.layer for receiver in self.receivers)
        variants = []
        for edits in passes:
            start = min(edits[0].positions) if edits else length
            variants.append(Variant(trace, edits, range(start, length), first, self.hooks))
        widths = [trace.kept[name].shape[1] for name in self.hooks]
        for variant, read in zip(variants, tracer.rerun(variants), strict=True):
            by_hook, edits = dict(zip(self.hooks, read.split(widths, dim=1), strict=True)), Edits()
            for each in self.receivers:
                values = by_hook[hook_name(each.input, each.layer)]
                columns = columns_of(self.model, each.input, each.place, values.shape[1])
                part = values[:, columns.start : columns.stop].clone()
                edits.append(Overwrite(each.input, each.layer, variant.positions, part, columns))
            yield edits

    def _precedes(self, layer: Layer, receiver: Receiver) -> bool:
        feeds_own_mlp = receiver.input == "mlp" and self.component in ("head", "attention")
        return depth(layer) < receiver.layer + feeds_own_mlp
