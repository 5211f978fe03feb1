"""Putting a network behind a TransformerLens bridge, and checking that it is the same model."""

import copy
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import ModuleList
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformer_lens.utilities.attn_implementation import force_eager_attention

from selfrec.core.errors import UsageError
from selfrec.core.layers import Layer
from selfrec.models.engine.tree import Reading
from selfrec.models.hooks import residual_hook
from selfrec.models.loading import adapters, quantised
from selfrec.models.model import HookedModel
from selfrec.models.rounding import Values, compare
from selfrec.models.weights import device_of


def copy_of(network: Any) -> Any:
    """Copy the modules and share the weights, since a bridge rewires the modules that it wraps."""
    int8 = [
        x for layer in quantised.int8_layers(network) for x in (layer.state.CB, layer.state.SCB)
    ]
    hooks = (vars(part).get("_hf_hook") for part in network.modules())
    offloaded = [getattr(hook, "weights_map", None) for hook in hooks]
    shared = *network.parameters(), *network.buffers(), *int8, *offloaded
    copied = copy.deepcopy(network, {id(each): each for each in shared}).eval()
    force_eager_attention(copied)
    return copied


@torch.no_grad()
def logits_of(network: Any, ids: list[int]) -> Tensor:
    """The logits `[token, vocabulary]` that plain transformers gives."""
    device = device_of(network.get_input_embeddings())
    return network(torch.tensor([ids], device=device), use_cache=False).logits[0].float()


def bridge_over(network: Any, tokenizer: Any, name: str, ids: list[int]) -> Any:
    """Bridge it without `boot_transformers`, which installs packages for multimodal models."""
    if adapters.adapted_layers(network):
        trial = copy_of(network)
        layers = adapters.adapted_layers(trial)
        if _calls_all(bridge := _bridge(trial, tokenizer, name), layers, ids):
            return bridge
        adapters.merge(network)
    return _bridge(network, tokenizer, name)


def split_weights(network: Any) -> tuple[set[Tensor], set[Tensor]]:
    """The weights of the joint layers that a bridge has split, and those of the pieces."""
    joint, pieces = [], []
    for part in network.modules():
        if "split_qkv_matrix" in vars(part):
            joint += [layer for name, layer in part.named_children() if name == "qkv"]
            pieces += [part.q, part.k, part.v]
        if "split_gate_up_matrix" in vars(part):
            layers = part.original_component.children()
            joint += [layer for layer in layers if not hasattr(layer, "original_component")]
            pieces += [part.gate, getattr(part, "in")]
    return set(ModuleList(joint).parameters()), set(ModuleList(pieces).parameters())


@torch.no_grad()
def require_faithful(model: HookedModel, expected: Tensor | None) -> None:
    """Refuse a model with no one residual stream, or whose bridge computes something else."""
    ids = model.trial_ids
    streams: dict[Layer, list[Tensor]] = {layer: [] for layer in model.layers}
    hidden = model.forward(Reading(ids), [(residual_hook(n), streams[n].append) for n in streams])
    for layer in model.layers:
        if (seen := [tuple(stream.shape) for stream in streams[layer]]) != [
            (1, len(ids), model.bridge.cfg.d_model)
        ]:
            passes = ", ".join(f"{n} of shape {list(s)}" for s, n in Counter(seen).items())
            raise UsageError(
                f"{model.name} has no single residual stream to keep. At layer {layer}, "
                f"{len(ids)} tokens give {passes or 'no tensor'}."
            )
    if not hidden.isfinite().all():
        raise model.overflow()

    def read(count: int = len(ids)) -> Values:
        return {"the logits": model.logits(model.forward(Reading(ids[:count]))[0])}

    if expected is None:
        expected = logits_of(model.bridge.original_model, ids)
    if (gap := compare(model, {"the logits": expected}, read)).is_fault:
        raise UsageError(
            f"{model.name}, as we read it through TransformerLens, is not the model that "
            f"transformers runs: there is {gap}. Its results could not be trusted."
        )
    half = len(ids) // 2
    if (gap := compare(model, {"the logits": expected[:half]}, partial(read, half))).is_fault:
        raise UsageError(f"{model.name} is not causal: later tokens make {gap} of earlier ones.")


def _bridge(network: Any, tokenizer: Any, name: str) -> Any:
    kinds = [kind.__name__ for kind in type(network).__mro__]
    if not (
        architecture := next((kind for kind in kinds if kind in SUPPORTED_ARCHITECTURES), None)
    ):
        raise UsageError(f"TransformerLens does not support {name}'s architecture, {kinds[0]}.")
    with (
        warnings.catch_warnings(action="ignore"),  # It warns of its own hook aliases.
        # Those libraries only prepare images, which we never pass.
        patch.object(SUPPORTED_ARCHITECTURES[architecture], "required_libraries", []),
        _explaining_splits(network, name),
    ):
        bridge = build_bridge_from_module(
            network,
            architecture,
            hf_config=copy.deepcopy(network.config),
            # The bridge edits its tokenizer's special tokens.
            tokenizer=copy.deepcopy(tokenizer),
            model_name=name,
        )
    if not hasattr(bridge, "blocks"):
        raise UsageError(f"{name} ({architecture}) has no single stack of blocks.")
    return bridge.eval()


@contextmanager
def _explaining_splits(network: Any, name: str) -> Iterator[None]:
    """A quantised model can fail here only where the bridge splits its joint layers."""
    try:
        yield
    except RuntimeError as error:
        if not getattr(network, "is_quantized", False):
            raise
        raise UsageError(
            f"{name} cannot be run quantised: TransformerLens splits its joint layers, such as "
            "that of queries, keys and values, and needs their weights unquantised. Leave out "
            "`quantize`, and use `dtype='bfloat16'` if memory is short."
        ) from error


def _calls_all(bridge: Any, layers: list[Any], ids: list[int]) -> bool:
    """Whether a pass calls every adapted layer. Splitting a joint layer bypasses its adapter."""
    called = set()
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda part, _: called.add(part)))
        logits_of(bridge.original_model, ids)
    return called == set(layers)
