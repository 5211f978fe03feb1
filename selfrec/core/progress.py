"""Progress bars, on standard error."""

import sys
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

from tqdm.auto import tqdm


def progress(
    description: str, items: Iterable[Any] | None = None, *, total: float | None = None
) -> tqdm:
    """A bar that appears after a second, and updates rarely when it is written to a log."""
    return tqdm(
        items,
        desc=description,
        total=total,
        delay=1,
        leave=False,
        mininterval=0.2 if sys.stderr.isatty() else 10,
        # So that `step_counter` can redraw without advancing, and not skew the time remaining.
        miniters=0,
        smoothing=0,
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
    )


def step_counter(bar: tqdm) -> Callable[[], None]:
    """A callback that counts steps beside the bar, since one batch can take minutes."""
    steps = count(1)

    def advance() -> None:
        bar.set_postfix_str(f"step {next(steps)} of this batch", refresh=False)
        bar.update(0)

    return advance
