"""Reading weights, including those that accelerate offloads, which are empty between passes."""

from collections.abc import Iterable
from typing import Any

import torch
import xxhash
from torch import Tensor

from selfrec.core.seeds import digest


def weight_of(module: Any, name: str = "weight") -> Tensor:
    """A module's weight with its values, fetched from the offload store if need be."""
    weight = getattr(module, name)
    return module._hf_hook.weights_map[name].to(weight.dtype) if weight.is_meta else weight


def device_of(module: Any) -> torch.device:
    """The device on which the module computes."""
    weight = module.weight
    return torch.device(module._hf_hook.execution_device) if weight.is_meta else weight.device


def checksum(tensors: Iterable[Tensor]) -> str:
    """A hash of each row's bits summed as integers, which is exact and fast on any device."""
    each = []
    for tensor in tensors:
        if not tensor.is_meta:
            rows = torch.atleast_2d(tensor.data).contiguous()
            bits = rows.view({1: torch.uint8, 2: torch.int16}.get(rows.itemsize, torch.int32))
            sums = bits.sum(-1, dtype=torch.int32).cpu().numpy()
            each.append(xxhash.xxh3_64_hexdigest(sums.tobytes()))
    return digest(sorted(each))
