"""Putting the fast back end's attention kernels in the place of a model's own."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn import functional

from selfrec.models.engine.backends.cascade import Cascade
from selfrec.models.engine.backends.kv import PassCache
from selfrec.models.tuning import Swap, bridge_class

_OURS = "selfrec"


def replaceable(bridge: Any) -> list[Any]:
    """The attention bridges whose kernel might be ours. The trial at loading decides.

    Other kinds compute with split copies of their module's weights, or do more than attend.
    """
    opaque, rotary = map(bridge_class, ("AttentionBridge", "PositionEmbeddingsAttentionBridge"))
    found: Iterator[Any] = (getattr(block, "attn", None) for block in bridge.blocks)
    return [
        part
        for part in found
        if (type(part) is opaque or isinstance(part, rotary))
        and getattr(part.original_component, "sinks", None) is None
    ]


def our_attention(parts: Iterable[Any], kv: PassCache, cascade: Cascade | None) -> Iterator[Swap]:
    """Run these attention bridges through transformers' own module, and a kernel of ours.

    That is the cascade, or without one a fused kernel on gathered keys, which has no soft cap.
    The hook points inside attention do not fire on that path, so the parts must be unhooked.
    """
    from transformers import AttentionInterface  # Late, as TransformerLens is.

    AttentionInterface.register(_OURS, _attend)
    config = None
    for attention in parts:
        native = attention.original_component
        if cascade:
            kv.in_place.add(native.layer_idx)
        elif vars(native).get("attn_logit_softcapping") is not None:
            continue
        if config is None:
            config = copy.copy(native.config)
            config._attn_implementation_internal, config.selfrec_cascade = _OURS, cascade
        yield from ((native, "config", config), (attention, "forward", native))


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
    if softcap:
        raise NotImplementedError("The fused kernel has no soft cap.")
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
