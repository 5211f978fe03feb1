"""What a model supports. Everything here is found by trying it, never from the model's name."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, partial, wraps
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from selfrec.core.errors import UsageError, first_line, require_range
from selfrec.core.layers import Layer, LayerChoice, choose_layers
from selfrec.core.places import Place, residual_stream
from selfrec.models.backends.fast import FastBackend
from selfrec.models.backends.plain import PlainBackend, Row
from selfrec.models.backends.tuning import skipping_blocks
from selfrec.models.engine.reading import Engine, Reading
from selfrec.models.hooks import hook_name, residual_hook
from selfrec.models.rounding import Gap, Values, compare

if TYPE_CHECKING:
    from selfrec.models.model import HookedModel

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

T = TypeVar("T")


def _trial(method: Callable[..., T]) -> Callable[..., T]:
    """What is found is remembered, so it must be true of the model without the user's hooks."""

    @wraps(method)
    def call(support: "Support", *arguments: Any) -> T:
        with torch.no_grad(), support.model.without_users_hooks():
            return method(support, *arguments)

    return call


class Support:
    def __init__(self, model: "HookedModel") -> None:
        self.model = model
        self._layers: dict[str, list[Layer]] = {"residual": model.layers}
        self._widths: dict[tuple[str, Layer], int] = {}
        self._heads: dict[tuple[str, Layer], int] = {}
        self._slot_bytes = self._state_bytes = 0
        self.takes_branches = False
        """Whether a pass can hold side branches. `fast_fault` finds out."""

    def layers(self, component: str) -> list[Layer]:
        """Where the component's hook fires and, but for `pattern`, an edit takes effect."""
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
        """How many numbers a token has there. A place that the model lacks is refused."""
        self.choose([place.layer], place.component)
        config = self.model.bridge.cfg
        whole = self._widths.get((place.component, place.layer), config.d_model)
        if place.head is None:
            return whole
        require_range("head", place.head, 0, config.n_heads - 1)
        return whole // config.n_heads

    def heads(self, component: str, layer: Layer) -> int:
        """Keys and values have fewer than the model, if neighbouring heads share them."""
        if component in ("k", "v") and layer in self.layers(component):
            return self._heads[component, layer]
        return self.model.bridge.cfg.n_heads

    def cache_bytes(self, tokens: int, ends: int) -> int:
        """What the fast back end keeps for a sequence, with this many places to go on from."""
        return max(1, tokens * self._slot_bytes + ends * self._state_bytes)

    @cached_property
    @_trial
    def fast_fault(self) -> str | None:
        """Why the fast back end cannot be trusted with this model, if it cannot."""
        self.takes_branches = self._fast_fault(branches=True) is None
        return None if self.takes_branches else self._fast_fault(branches=False)

    def _fast_fault(self, branches: bool) -> str | None:
        backend = FastBackend(self.model, branches=branches)
        stream = residual_stream(self.model.layers)
        try:
            gap = try_pieces(Engine(self.model, stream, backend=backend), self._ids)
        except UsageError:
            raise
        except Exception as error:  # Whatever an unknown architecture makes of our cache.
            return f"It does not run on a shared cache ({first_line(error)})."
        self._slot_bytes, self._state_bytes = backend.pool.slot_bytes, backend.pool.state_bytes
        return f"Read on a shared cache, it shows {gap}." if gap.is_fault else None

    @cached_property
    @_trial
    def restarts(self) -> bool:
        """Whether a pass can start at any block. Some blocks hand on more than the stream."""
        model, backend = self.model, PlainBackend(self.model)
        kept: dict[Layer, Tensor] = {}
        rows, layers = [Row((), self._ids[:_FEW], ())], model.layers[1:]
        whole = backend.forward(rows, [(residual_hook(n), partial(_keep, kept, n)) for n in layers])
        try:
            # From the last blocks too, where shared keys and values are read.
            for count in {1, len(layers) // 2 + 1, max(len(layers) - 1, 1)}:
                with skipping_blocks(model.bridge, count, kept[count - 1]):
                    if not torch.allclose(backend.forward(rows), whole, rtol=1e-4, atol=1e-5):
                        return False
        except Exception:  # Whatever the next block makes of a bare stream.
            return False
        return True

    @_trial
    def require_lens(self) -> None:
        """The logit lens takes a norm to be all that lies between a stream and its unembedding."""
        model, last = self.model, self.model.layers[-1]
        kept: dict[Layer, Tensor] = {}
        hooks = [(residual_hook(last), partial(_keep, kept, last))]
        hidden = PlainBackend(model).forward([Row((), self._ids[:_FEW], ())], hooks)[0]
        normed = model.final_norm(kept[last][0]).to(hidden)
        if normed.shape != hidden.shape or not torch.allclose(normed, hidden, 2e-2, 1e-3):
            raise UsageError(
                f"{model.name} has more than a norm between its last block and its unembedding, "
                "so the logit lens would misread it."
            )

    @property
    def _ids(self) -> list[int]:
        return self.model.trial_ids

    def _working(self, component: str) -> list[Layer]:
        """No weight can hide a NaN, so a row that stays finite had its edit discarded."""
        layers = [n for n in self.model.layers[1:] if self.model.has_hook(hook_name(component, n))]
        if component == "pattern":
            return list(self._filled(component, layers, None))
        layers = [
            n for n, x in self._filled(component, layers, torch.nan).items() if x.isnan().any()
        ]
        if component in ("attention", "mlp"):
            # If zeros leave every token alike, the hook held the whole stream, not one share of it.
            zeroed = self._filled(component, layers, 0.0)
            layers = [n for n, x in zeroed.items() if not torch.allclose(x[0], x[-1], atol=1e-5)]
        return layers

    def _splits(self, component: str, value: Tensor) -> bool:
        """Whether one head's part of `[row, token, ...]` can be told from the others'."""
        config, parts = self.model.bridge.cfg, value.shape[2:-1]
        if component in ("k", "v"):
            return len(parts) == 1 and config.n_heads % parts[0] == 0
        if component == "q":
            gates = config.n_heads if getattr(config, "gated_q_proj", False) else 0
            return parts in ((config.n_heads,), (config.n_heads + gates,))
        return component != "head" or parts in ((config.n_heads,), ())

    @_trial
    def _filled(
        self, component: str, layers: list[Layer], filling: float | None
    ) -> dict[Layer, Tensor]:
        """For each layer whose hook fires in the usual shape: the final stream, with it filled."""
        heads = self.model.bridge.cfg.n_heads
        is_square = component in ("pattern", "edited pattern", "scores")
        shape = (heads, _FEW, _FEW) if is_square else (_FEW,)
        fired: list[int] = []

        def fill(row: int, value: Tensor) -> Tensor | None:
            if value.shape[1 : len(shape) + 1] != shape or not self._splits(component, value):
                return None
            self._heads[component, layers[row]] = value.shape[2]
            fired.append(row)
            self._widths[component, layers[row]] = value[0, 0].numel()
            rows = torch.tensor([row], device=value.device)
            return None if filling is None else value.index_fill(0, rows, filling)

        if not layers:
            return {}
        hooks = [(hook_name(component, n), partial(fill, row)) for row, n in enumerate(layers)]
        with warnings.catch_warnings(action="ignore"):  # TransformerLens's, of discarded edits.
            rows = [Row((), self._ids[:_FEW], ())] * len(layers)
            hidden = PlainBackend(self.model).forward(rows, hooks)
        return {n: hidden[row] for row, n in enumerate(layers) if fired.count(row) == 1}


def try_pieces(engine: Engine, ids: Sequence[int]) -> Gap:
    """Read as games are read, in ragged pieces with branches, and compare with a whole reading."""
    cut, other = len(ids) // 3, [*ids[::-1]]
    early, late = ([*ids[:at], *other[:_FEW]] for at in (_FEW, 2 * cut))
    steps = [
        [ids[:cut], other[: 2 * cut], early],
        [ids[: cut + 1], other[: 2 * cut + 1]],
        [ids, other, early, late],
    ]
    for step in steps:
        engine.read(readings := [Reading(each, range(len(each))) for each in step])
    found = read_values(engine, readings)
    return compare(engine.model, found, lambda: read_values(engine.plain(), readings))


def read_values(engine: Engine, readings: Sequence[Reading]) -> Values:
    """The activations at the kept positions, and the log-probabilities of the tokens there."""
    paths = zip(readings, engine.read(readings), strict=True)
    sites = [(path, reading.ids[at], at) for reading, path in paths for at in reading.keep if at]
    kept = engine.activations([path[at] for path, _, at in sites])
    values = {str(place): rows for place, rows in kept.items()}
    before = engine.log_probs([path[at - 1] for path, _, at in sites])
    chances = [row[token] for row, (_, token, _) in zip(before, sites, strict=True)]
    return values | {"the log-probabilities": torch.stack(chances)}


def blocks(layers: Sequence[Layer]) -> str:
    return f"block{'s' * (len(layers) > 1)} {', '.join(map(str, layers))}" if layers else ""


def _keep(kept: dict[Layer, Tensor], layer: Layer, stream: Tensor) -> None:
    kept[layer] = stream.clone()
