"""Applying edits to activations."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from selfrec.core.edits import Edit, TokenEdits
from selfrec.core.places import Place
from selfrec.models.hooks import Hooks, hook_name

Targets = list[tuple[int, int, float]]
"""The row, index and strength of each token that an edit acts on."""


def edit_hooks(rows: Sequence[Mapping[int, TokenEdits]], places: Iterable[Place]) -> Hooks:
    """The hooks for one pass, given each row's edits by token. `places` get a hook in any case."""
    targets: dict[tuple[int, Edit], Targets] = defaultdict(list)
    for row, by_token in enumerate(rows):
        for token, edits in by_token.items():
            for order, (edit, strength) in enumerate(edits):
                targets[order, edit].append((row, token, strength))
    by_hook: dict[str, list[tuple[Edit, Targets]]] = defaultdict(list)
    by_hook |= {hook_name(place.component, place.layer): [] for place in places}
    # Edits need not commute, so each token gets its own in order, whatever else is in the batch.
    for order, edit in sorted(targets, key=lambda key: key[0]):
        by_hook[hook_name(edit.component, edit.layer)].append((edit, targets[order, edit]))
    return [(name, partial(_edited, edits)) for name, edits in by_hook.items()]


def apply(edit: Edit, activations: Tensor, strengths: Sequence[float], at: Any = ...) -> None:
    """Edit `activations[at]` in place. Their last axis holds all heads, side by side."""
    if edit.head is not None:
        activations = activations.narrow(-1, edit.head * len(edit.write), len(edit.write))
    activations[at] = moved(edit, activations, strengths, at)


def moved(edit: Edit, activations: Tensor, strengths: Sequence[float], at: Any = ...) -> Tensor:
    """`activations[at]` after the edit, with a strength for each. They are as wide as `write`."""
    amount = torch.tensor(strengths, dtype=torch.float32, device=activations.device)
    level: Tensor | float = edit.offset
    if edit.read is not None:
        level = (activations.float() @ amount.new_tensor(edit.read))[at] + edit.offset
    change = (amount * level)[..., None] * amount.new_tensor(edit.write)
    return (activations[at] + change).to(activations.dtype)


def _edited(edits: Sequence[tuple[Edit, Targets]], value: Tensor) -> Tensor:
    activations = value.flatten(2).clone()
    for edit, targets in edits:
        rows, tokens, strengths = zip(*targets, strict=True)
        apply(edit, activations, strengths, at=(list(rows), list(tokens)))
    return activations.reshape(value.shape)
