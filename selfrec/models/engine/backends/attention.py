"""The fast back end's attention kernel. It gets its keys and values from `kv.PassCache`."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn import functional

from selfrec.models.tuning import replaced

_FUSED = "selfrec_fused"
_PARTS: WeakKeyDictionary[torch.nn.Module, list[torch.nn.Module]] = WeakKeyDictionary()


@contextmanager
def fused_attention(bridge: Any) -> Iterator[None]:
    """Run each block's attention through transformers' own module and one fused kernel.

    The hook points inside attention do not fire on that path, so a block with a hook on any of
    them keeps the bridge's eager attention. So do soft caps and sinks, which the kernel lacks.
    """
    fusable = _register_kernel()
    with ExitStack() as stack:
        config = None
        for block in bridge.blocks:
            attention: Any = getattr(block, "attn", None)
            if type(attention) is not fusable or _is_hooked(attention):
                continue
            native = attention.original_component
            if any(
                getattr(native, x, None) is not None for x in ("attn_logit_softcapping", "sinks")
            ):
                continue
            if config is None:
                config = copy.copy(native.config)
                config._attn_implementation_internal = _FUSED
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

    AttentionInterface.register(_FUSED, _attend)
    return PositionEmbeddingsAttentionBridge


def _attend(
    _module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor,
    scaling: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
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
