"""Replacing parts of the bridge for one pass: faster linear layers, and skipped blocks.

Outside these context managers the bridge is as TransformerLens made it.
"""

import math
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import psutil
import torch
from torch.nn import functional

# For a smaller matrix, the call to oneDNN costs more than it saves.
_LEAST_ONEDNN_WEIGHTS = 2**16
# Packed weights spare a copy at each call. With many rows that counts for little, and oneDNN then
# beats PyTorch's own kernel only with AVX-512.
_MOST_ONEDNN_ROWS = math.inf if torch.backends.cpu.get_cpu_capability() == "AVX512" else 256


@contextmanager
def replaced(module: torch.nn.Module, name: str, value: Any) -> Iterator[None]:
    """Shadow an attribute in `__dict__`, since a bridge forwards `setattr` to what it wraps."""
    attributes = vars(module)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


class PackedLinears:
    """Float32 linear layers on an x86 CPU, through oneDNN with weights in its own layout.

    The packed copies belong to one back end, like its KV cache: both go stale if weights change.
    If memory cannot hold the weights twice, they are used unpacked.
    """

    def __init__(self, bridge: Any) -> None:
        linears = [
            part
            for part in bridge.blocks.modules()
            if type(part) is torch.nn.Linear and _suits_onednn(part.weight)
        ]
        fits = sum(x.weight.nbytes for x in linears) < psutil.virtual_memory().available // 4
        pack = _packed if fits else torch.Tensor.detach
        self.forwards = {
            linear: partial(_onednn_linear, weight=pack(linear.weight.detach()), bias=linear.bias)
            for linear in linears
        }

    @contextmanager
    def in_place(self, rows: int) -> Iterator[None]:
        with ExitStack() as stack:
            for linear, forward in self.forwards.items() if rows <= _MOST_ONEDNN_ROWS else ():
                stack.enter_context(replaced(linear, "forward", forward))
            yield


def _suits_onednn(weight: torch.Tensor) -> bool:
    plain = weight.device.type == "cpu" and weight.dtype == torch.float32
    return plain and weight.numel() >= _LEAST_ONEDNN_WEIGHTS and _has_onednn()


@cache
def _has_onednn() -> bool:
    """Whether oneDNN works here. Its operators are private to torch, so they are tested."""
    if platform.machine() not in ("x86_64", "AMD64"):
        return False
    rows = torch.arange(16.0).view(4, 4)
    try:
        return _onednn_linear(rows, _packed(rows)).equal(rows @ rows.T)
    except (AttributeError, RuntimeError, TypeError):
        return False


def _packed(weight: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight)


def _onednn_linear(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(hidden, weight, bias, "none", [], "")


@contextmanager
def skipping_blocks(bridge: Any, count: int, stream: torch.Tensor | None) -> Iterator[None]:
    """Skip the first `count` blocks, and use `stream` as their output."""
    with ExitStack() as stack:
        for block in bridge.blocks[:count]:
            stack.enter_context(replaced(block, "forward", lambda *_, **__: stream))
        yield


@contextmanager
def float32_head(bridge: Any) -> Iterator[None]:
    """Unembed in float32. In bfloat16 a logit difference takes only a few distinct values."""
    head = bridge.unembed.original_component
    with ExitStack() as stack:
        # A head that is adapted, quantised or offloaded is more than its `weight`.
        if type(head) is torch.nn.Linear and not head.weight.is_meta:
            stack.enter_context(replaced(head, "forward", partial(_float32_linear, head)))
        yield


def _float32_linear(linear: torch.nn.Linear, hidden: torch.Tensor) -> torch.Tensor:
    hidden = hidden.to(linear.weight.device, torch.float32)
    if _suits_onednn(linear.weight) and not torch.is_grad_enabled():
        return _onednn_linear(hidden, linear.weight, linear.bias)
    # In slices, so that a large vocabulary is never held twice.
    rows = len(linear.weight) if linear.weight.dtype == torch.float32 else 8192
    slices = [functional.linear(hidden, part.float()) for part in linear.weight.split(rows)]
    logits = slices[0] if len(slices) == 1 else torch.cat(slices, dim=-1)
    return logits if linear.bias is None else logits + linear.bias
