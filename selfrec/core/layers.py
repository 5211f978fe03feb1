"""Naming and choosing layers of the residual stream."""

from collections.abc import Iterable, Sequence
from typing import Literal

from selfrec.core.errors import UsageError

Layer = int | Literal["embed"]
"""The residual stream after that block. `embed` is the input of block 0."""

LayerChoice = str | int | Iterable[Layer] | None


def choose_layers(choice: LayerChoice, offered: Sequence[Layer]) -> list[Layer]:
    """Resolve a list, or text such as `embed,0,10-12` or `all`, in the order of `offered`."""
    if choice is None or choice == "all":
        return list(offered)
    items = str(choice).split(",") if isinstance(choice, str | int) else list(map(str, choice))
    by_name = {str(layer): layer for layer in offered}
    chosen: set[Layer] = set()
    for item in items:
        ends = [end.strip() for end in item.split("-", 1)]
        if not all(end in by_name for end in ends):
            raise UsageError(f"There is no layer {item!r} here. Choose from: {', '.join(by_name)}.")
        first, last = (offered.index(by_name[end]) for end in (ends[0], ends[-1]))
        if first > last:
            raise UsageError(f"The layers {item!r} run backwards. Put the earlier one first.")
        chosen.update(offered[first : last + 1])
    if not chosen:
        raise UsageError(f"No layer was chosen. Choose from: {', '.join(by_name)}.")
    return [layer for layer in offered if layer in chosen]


def evenly_spaced(layers: Sequence[Layer], count: int) -> list[Layer]:
    """Up to `count` of them, with the first and the last."""
    places = {round(i * (len(layers) - 1) / (count - 1)) for i in range(count)}
    return [layers[place] for place in sorted(places)]
