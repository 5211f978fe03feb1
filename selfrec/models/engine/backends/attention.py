"""Putting the fast back end's attention kernels in the place of a model's own."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import filterfalse
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn import functional

from selfrec.models.engine.backends.cascade import Cascade
from selfrec.models.engine.backends.kv import PassCache
from selfrec.models.tuning import replaced

_OURS = "selfrec"
_PARTS: WeakKeyDictionary[torch.nn.Module, list[torch.nn.Module]] = WeakKeyDictionary()


def replaceable(bridge: Any) -> list[Any]:
    """The attention bridges that wrap a module whose kernel can be ours. Ours have no sinks."""
    found = (getattr(block, "attn", None) for block in bridge.blocks)
    return [
        attention
        for attention in found
        if type(attention) is _register_kernel()
        and getattr(attention.original_component, "sinks", None) is None
    ]


@contextmanager
def our_attention(parts: Sequence[Any], kv: PassCache, cascade: Cascade | None) -> Iterator[None]:
    """Run these attention bridges through transformers' own module, and a kernel of ours.

    That is the cascade, or without one a fused kernel on gathered keys, which has no soft cap.
    The hook points inside attention do not fire on that path, so a block with a hook on any of
    them keeps the bridge's eager attention.
    """
    with ExitStack() as stack:
        config = None
        for attention in filterfalse(_is_hooked, parts):
            native = attention.original_component
            if cascade:
                kv.in_place.add(native.layer_idx)
            elif vars(native).get("attn_logit_softcapping") is not None:
                continue
            if config is None:
                config = copy.copy(native.config)
                config._attn_implementation_internal, config.selfrec_cascade = _OURS, cascade
            stack.enter_context(replaced(native, "config", config))
            stack.enter_context(replaced(attention, "forward", native))
        yield


def _is_hooked(attention: Any) -> bool:
    if attention not in _PARTS:
        # These two are called on either path, and transformers keeps a hook of its own there.
        outer = (attention, attention.original_component)
        _PARTS[attention] = [part for part in attention.modules() if part not in outer]
    return any(
        part._forward_hooks or part._forward_pre_hooks or part._backward_hooks
        for part in _PARTS[attention]
    )


@cache
def _register_kernel() -> Any:
    """Register the kernel, and return the one class of attention bridge that can use it."""
    from transformer_lens.model_bridge.generalized_components import (
        PositionEmbeddingsAttentionBridge,
    )
    from transformers import AttentionInterface

    AttentionInterface.register(_OURS, _attend)
    return PositionEmbeddingsAttentionBridge


def _attend(
    module: Any,
    query: torch.Tensor,
    key: Any,
    value: Any,
    attention_mask: torch.Tensor,
    scaling: float | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    if cascade := module.config.selfrec_cascade:
        scale = scaling or query.shape[-1] ** -0.5
        return cascade.attend(query, key, attention_mask, scale, softcap), None
    # Query heads that share keys become extra query rows, so the keys are never repeated.
    batch, heads, length, width = query.shape
    groups = heads // key.shape[1]
    mixed = functional.scaled_dot_product_attention(
        query.reshape(batch, -1, groups * length, width),
        key,
        value,
        attn_mask=attention_mask.repeat(1, 1, groups, 1),
        scale=scaling,
    )
    return mixed.reshape(batch, heads, length, -1).transpose(1, 2), None
