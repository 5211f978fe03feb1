"""Progress bars, on standard error."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


def progress(
    description: str, items: Iterable[Any] | None = None, *, total: float | None = None
) -> tqdm:
    """A bar that stays out of sight for quick work, and is sparing in a log file."""
    return tqdm(
        items,
        desc=description,
        total=total,
        delay=1,
        leave=False,
        mininterval=0.2 if sys.stderr.isatty() else 10,
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
    )
