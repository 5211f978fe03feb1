"""What a model supports. Each answer is found by running the model, never from its name."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import product

import torch
from torch import Tensor

from selfrec.core.edits import Edit
from selfrec.core.errors import UsageError, first_line, require_range
from selfrec.core.layers import Layer, LayerChoice, choose_layers
from selfrec.core.places import Place, residual_stream
from selfrec.models.bridged import BridgedModel
from selfrec.models.engine.backends.attention import replaceable
from selfrec.models.engine.backends.fast import CacheTraits, FastBackend
from selfrec.models.engine.backends.plain import PlainBackend, Row
from selfrec.models.engine.reading import Engine
from selfrec.models.engine.tree import Reading
from selfrec.models.hooks import Hooks, hook_name, residual_hook, suspended
from selfrec.models.rounding import Gap
from selfrec.models.tuning import skipping_blocks

COMPONENTS = {
    "attention": "attention output that TransformerLens can edit",
    "mlp": "MLP output that TransformerLens can edit",
    "head": "attention heads that TransformerLens can edit",
    "pattern": "attention pattern that TransformerLens can read",
    "q": "queries that TransformerLens can edit token by token",
    "k": "keys that TransformerLens can edit token by token",
    "v": "values that TransformerLens can edit token by token",
    "edited pattern": "attention pattern that TransformerLens can edit",
    "scores": "attention scores that TransformerLens can edit",
}
# Enough tokens for one to attend to another.
_FEW = 3


class Support:
    def __init__(self, model: BridgedModel) -> None:
        self.model = model
        self._layers: dict[str, list[Layer]] = {"residual": model.layers}
        self._widths: dict[tuple[str, Layer], int] = {}
        self._heads: dict[tuple[str, Layer], int] = {}
        self.cache = CacheTraits()
        """Filled in by `fast_fault`."""

    def layers(self, component: str) -> list[Layer]:
        """The layers where the component's hook fires and, except for `pattern`, can edit it."""
        if component not in self._layers:
            self._layers[component] = self._working(component)
        return self._layers[component]

    def choose(self, choice: LayerChoice, *components: str) -> tuple[list[Layer], list[str]]:
        """The chosen layers that have all of these components, and a note of any that do not."""
        everywhere = self.model.layers[0 if components == ("residual",) else 1 :]
        chosen, notes = choose_layers(choice, everywhere), []
        for component in components:
            if lacking := [layer for layer in chosen if layer not in self.layers(component)]:
                lacks = f"{self.model.name} has no {COMPONENTS[component]} in {blocks(lacking)}"
                if not (chosen := [layer for layer in chosen if layer not in lacking]):
                    having = blocks(self.layers(component))
                    raise UsageError(f"{lacks}." + (f" Choose from {having}." if having else ""))
                notes.append(f"{lacks}, so these are left out.")
        return chosen, notes

    def width(self, place: Place) -> int:
        """The width of one token's activation there. A place that the model lacks is refused."""
        self.choose([place.layer], place.component)
        config = self.model.bridge.cfg
        whole = self._widths.get((place.component, place.layer), config.d_model)
        if place.head is None:
            return whole
        require_range("head", place.head, 0, config.n_heads - 1)
        return whole // config.n_heads

    def heads(self, component: str, layer: Layer) -> int:
        """The number of heads. With grouped-query attention, keys and values have fewer."""
        if component in ("k", "v") and layer in self.layers(component):
            return self._heads[component, layer]
        return self.model.bridge.cfg.n_heads

    def require_edits(self, edits: Sequence[Edit]) -> None:
        """Refuse an edit that does not fit this model, or that is not finite."""
        for edit in edits:
            place, name = edit.place, self.model.name
            foreign = f"The edit at {place} was made for another model than {name}"
            if edit.layer not in self.model.layers:
                raise UsageError(f"{foreign}, whose last layer is {self.model.layers[-1]}.")
            vectors = [vector for vector in (edit.write, edit.read) if vector is not None]
            if wrong := {len(vector) for vector in vectors} - {width := self.width(place)}:
                raise UsageError(f"{foreign}: its vector's width is {min(wrong)}, not {width}.")
            strengths = (dose.strength for dose in edit.doses)
            if not math.isfinite(sum(map(sum, vectors)) + sum(strengths) + edit.offset):
                raise UsageError(f"The edit at {place} holds a value that is not finite.")

    @cached_property
    def fast_fault(self) -> str | None:
        """Why the fast back end cannot be trusted with this model, or None if it can."""
        can_cascade = (True, False) if replaceable(self.model.bridge) else (False,)
        for cascades, branches in product(can_cascade, (True, False)):
            if (fault := self._try_fast(CacheTraits(branches, cascades))) is None:
                break
        return fault

    @cached_property
    def restarts(self) -> bool:
        """Whether a pass can start at any block. Some blocks pass on more than the stream."""
        layers = self.model.layers[1:]
        whole, streams = self._streams(layers)
        try:
            # Late blocks too, since those may read keys and values that an earlier one made.
            for count in {1, len(layers) // 2 + 1, max(len(layers) - 1, 1)}:
                with skipping_blocks(self.model.bridge, count, streams[count - 1]):
                    if not torch.allclose(self._forward(), whole, rtol=1e-4, atol=1e-5):
                        return False
        except Exception:  # A block that lacks its other inputs can fail in any way.
            return False
        return True

    def require_lens(self) -> None:
        """The logit lens assumes that only a norm lies between the stream and the unembedding."""
        model, last = self.model, self.model.layers[-1]
        (hidden,), streams = self._streams([last])
        with self._trying():
            normed = model.final_norm(streams[last][0]).to(hidden)
        if normed.shape != hidden.shape or not torch.allclose(normed, hidden, 2e-2, 1e-3):
            raise UsageError(
                f"{model.name} has more than a norm between its last block and its unembedding, "
                "so the logit lens would misread it."
            )

    @contextmanager
    def _trying(self) -> Iterator[None]:
        """Answers are cached, so they must describe the model without the user's hooks."""
        with torch.no_grad(), suspended(self.model.modules):
            yield

    def _forward(self, hooks: Hooks = (), rows: int = 1) -> Tensor:
        with self._trying():
            batch = [Row(self.model.trial_ids[:_FEW])] * rows
            return PlainBackend(self.model).forward(batch, hooks)

    def _streams(self, layers: Sequence[Layer]) -> tuple[Tensor, dict[Layer, Tensor]]:
        """The final hidden states of a short text, and its residual stream at these layers."""
        kept: dict[Layer, Tensor] = {}

        def keep(layer: Layer, stream: Tensor) -> None:
            kept[layer] = stream.clone()

        return self._forward([(residual_hook(n), partial(keep, n)) for n in layers]), kept

    def _try_fast(self, traits: CacheTraits) -> str | None:
        model = self.model
        backend = FastBackend(model, traits)
        backend.tile_small()
        try:
            with self._trying():
                gap = try_pieces(Engine(backend, residual_stream(model.layers)), model.trial_ids)
        except UsageError:
            raise
        except Exception as error:  # An unknown architecture can fail on our cache in any way.
            return f"It does not run on a shared cache ({first_line(error)})."
        if not backend.served_every_block():
            return "Some of its blocks cannot read their keys in place."
        pool = backend.pool
        self.cache = traits._replace(slot_bytes=pool.slot_bytes, state_bytes=pool.state_bytes)
        return f"Read on a shared cache, it shows {gap}." if gap.is_fault else None

    def _working(self, component: str) -> list[Layer]:
        """Write NaN at each hook. If the output stays finite, edits there are discarded."""
        points = self.model.hook_points
        layers = [n for n in self.model.layers[1:] if hook_name(component, n) in points]
        if component == "pattern":
            return list(self._filled(component, layers, None))
        poisoned = self._filled(component, layers, torch.nan)
        layers = [n for n, hidden in poisoned.items() if hidden.isnan().any()]
        if component in ("attention", "mlp"):
            # If zeros make all tokens equal, the hook held the whole stream and not one term of it.
            zeroed = self._filled(component, layers, 0.0)
            layers = [n for n, x in zeroed.items() if not torch.allclose(x[0], x[-1], atol=1e-5)]
        return layers

    def _has_heads(self, component: str, value: Tensor) -> bool:
        """Whether `[row, token, ...]` can be split into heads, if the component has heads."""
        config, parts = self.model.bridge.cfg, value.shape[2:-1]
        if component in ("k", "v"):
            return len(parts) == 1 and config.n_heads % parts[0] == 0
        if component == "q":
            gates = config.n_heads if getattr(config, "gated_q_proj", False) else 0
            return parts in ((config.n_heads,), (config.n_heads + gates,))
        return component != "head" or parts in ((config.n_heads,), ())

    def _filled(
        self, component: str, layers: list[Layer], filling: float | None
    ) -> dict[Layer, Tensor]:
        """The final hidden states when each layer's hook in turn is filled with a value.

        A layer whose hook does not fire once, in the usual shape, is left out.
        """
        heads = self.model.bridge.cfg.n_heads
        is_square = component in ("pattern", "edited pattern", "scores")
        shape = (heads, _FEW, _FEW) if is_square else (_FEW,)
        fired: list[int] = []

        def fill(row: int, value: Tensor) -> Tensor | None:
            if value.shape[1 : len(shape) + 1] != shape or not self._has_heads(component, value):
                return None
            self._heads[component, layers[row]] = value.shape[2]
            fired.append(row)
            self._widths[component, layers[row]] = value[0, 0].numel()
            rows = torch.tensor([row], device=value.device)
            return None if filling is None else value.index_fill(0, rows, filling)

        if not layers:
            return {}
        hooks = [(hook_name(component, n), partial(fill, row)) for row, n in enumerate(layers)]
        with warnings.catch_warnings(action="ignore"):  # TransformerLens warns of discarded edits.
            hidden = self._forward(hooks, len(layers))
        return {n: hidden[row] for row, n in enumerate(layers) if fired.count(row) == 1}


def try_pieces(engine: Engine, ids: Sequence[int]) -> Gap:
    """Read as games are read, in ragged pieces with branches, and compare with whole sequences."""
    cut, other = len(ids) // 3, [*ids[::-1]]
    early, late = ([*ids[:at], *other[:_FEW]] for at in (_FEW, 2 * cut))
    steps = [
        [ids[:cut], other[: 2 * cut], early],
        [ids[: cut + 1], other[: 2 * cut + 1]],
        [ids, other, early, late],
    ]
    for step in steps:
        engine.read(readings := [Reading(each, range(len(each))) for each in step])
    return engine.gap_from_reference(readings)


def blocks(layers: Sequence[Layer]) -> str:
    return f"block{'s' * (len(layers) > 1)} {', '.join(map(str, layers))}" if layers else ""
