"""Choosing which of attribution's cells to patch exactly, so that the largest are among them."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from selfrec.analyses.causal.edits import depth
from selfrec.analyses.patch.cells import Cell

ROUND = 8
_CHECKED_SHARE, _MOST_CHECKED = 0.2, 48

ByCell = Mapping[Cell, float]


def check_largest(
    estimates: ByCell, exactly: Callable[[Sequence[Cell]], ByCell], is_stream: bool
) -> None:
    """Calls `exactly` on a few cells at a time: a fifth of them in all, within limits.

    In the residual stream a site's error changes slowly from layer to layer, and is largest at the
    first. So each check also corrects the estimates around it, before the next cells are chosen.
    """
    budget = min(
        len(estimates), max(ROUND, min(int(_CHECKED_SHARE * len(estimates)), _MOST_CHECKED))
    )
    by_site: dict[str, list[Cell]] = {}
    for cell in _by_size(estimates) if is_stream else ():
        by_site.setdefault(cell.site, []).append(cell)
    stacks = [sorted(cells, key=lambda cell: depth(cell.layer)) for cells in by_site.values()]

    firsts = [stack[0] for stack in stacks[: max(0, budget - 3 * ROUND)]]
    known = dict(exactly(firsts)) if firsts else {}
    while len(known) < budget:
        best = {**estimates}
        for stack in stacks:
            best |= _corrected(stack, estimates, known)
        unchecked = [cell for cell in _by_size(best) if cell not in known]
        known |= exactly(unchecked[: min(ROUND, budget - len(known))])


def _corrected(stack: Sequence[Cell], estimates: ByCell, known: ByCell) -> ByCell:
    """One site's cells. The error is taken to fade to nothing at the last layer."""
    errors = {len(stack) - 1: 0.0}
    errors |= {i: known[cell] - estimates[cell] for i, cell in enumerate(stack) if cell in known}
    at = sorted(errors)
    between = np.interp(np.arange(len(stack)), at, [errors[i] for i in at])
    return {cell: estimates[cell] + error for cell, error in zip(stack, between, strict=True)}


def _by_size(effects: ByCell) -> list[Cell]:
    return sorted(effects, key=lambda cell: -abs(effects[cell]))
