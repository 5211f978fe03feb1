"""Where a model runs, and in which dtype."""

import time
from functools import cache
from typing import Any

import torch

from selfrec.core.errors import UsageError, first_line, warn
from selfrec.models.weights import device_of

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_MUCH_SLOWER = 2


def usable_device(device: str | None) -> str:
    """Check a device, or choose the default. The result is a `device_map`, so it may be `auto`."""
    if device is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.zeros(1, device="cuda" if device == "auto" else device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(
            f"The device {device!r} cannot be used here: {first_line(error)}"
        ) from None
    return device


def one_device(device: str | None) -> torch.device:
    """The device for work that cannot be spread over several, such as fitting a probe."""
    return torch.device(usable_device(None if device == "auto" else device))


def require_as_loaded(name: str, embedder: Any, device: str | None, dtype: str | None) -> None:
    """A model that is loaded already is never moved or cast."""
    held, where = embedder.weight.dtype, device_of(embedder)
    if dtype and held != DTYPES[dtype]:
        raise UsageError(f"{name} is loaded in {held}, not {dtype}. Leave out the dtype.")
    if device and device != "auto" and device not in (where.type, str(where)):
        raise UsageError(f"{name} is loaded on {where}, not {device}. Leave out the device.")


def warn_if_emulated(device: str, dtype: str) -> None:
    if device == "cpu" and dtype != "float32":
        ratio = speed_of(device) / speed_of(device, dtype)
        if ratio > _MUCH_SLOWER:
            warn(
                f"This CPU has no instructions for {dtype}, and multiplies it {ratio:.0f} times as "
                "slowly as float32. Use `dtype='float32'` if the model fits in memory."
            )


@cache
def speed_of(device: str, dtype: str = "float32") -> float:
    """Operations in a second, from the quickest of a few products.

    Torch cannot be asked which dtypes a CPU has instructions for.
    """
    side = 512 if device == "cpu" else 4096
    matrix, times = torch.ones(side, side, device=device, dtype=DTYPES[dtype]), []
    for _ in range(5):
        start = time.perf_counter()
        torch.nn.functional.linear(matrix, matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * side**3 / min(times)
