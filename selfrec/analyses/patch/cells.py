"""What a sweep patches: its layers and heads, at groups of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from selfrec.analyses.causal.pairs import Pair
from selfrec.analyses.patch.alignment import POSITIONS
from selfrec.analyses.patch.readouts import Readout
from selfrec.analyses.patch.spec import BY_HEAD, PatchSpec
from selfrec.core.errors import UsageError
from selfrec.core.layers import Layer
from selfrec.core.selection import select
from selfrec.models.model import HookedModel


@dataclass(frozen=True)
class Cell:
    """One patch, and one square of the heatmap."""

    layer: Layer
    head: int | None
    site: str


class Positions(NamedTuple):
    """A cell's tokens. When the two sides swap values, they are partners in this order."""

    original: list[int]
    counterfactual: list[int]


@dataclass(frozen=True)
class PairSweep:
    """What to patch in one pair, and how to read each side."""

    pair: Pair
    readouts: Sequence[Readout]
    patches: dict[Cell, Positions]

    def positions(self, side: int) -> list[int]:
        """Every token of that side that some cell patches."""
        by_site = {cell.site: at for cell, at in self.patches.items()}
        return sorted({position for at in by_site.values() for position in at[side]})


def choose_heads(model: HookedModel, spec: PatchSpec, layer: Layer) -> Sequence[int | None]:
    """Of heads that share their keys and values, the first stands for them all."""
    if spec.component not in BY_HEAD:
        return [None]
    wanted = range(model.bridge.cfg.n_heads) if spec.heads is None else spec.heads
    require_heads(model, wanted)
    by_group: dict[range, int] = {}
    for head in wanted:
        by_group.setdefault(sharing(model, spec.component, layer, head), head)
    return list(by_group.values())


def require_heads(model: HookedModel, heads: Sequence[int]) -> None:
    count = model.bridge.cfg.n_heads
    if not heads or not set(heads) <= set(range(count)):
        raise UsageError(f"{model.name} has heads 0 to {count - 1}, not {list(heads)}.")


def sharing(model: HookedModel, component: str, layer: Layer, head: int) -> range:
    """The heads that have this head's part of the component, itself among them."""
    size = model.bridge.cfg.n_heads // model.support.heads(component, layer)
    return range(head - head % size, head - head % size + size)


def columns_of(
    model: HookedModel, component: str, layer: Layer, head: int | None, width: int
) -> range:
    """Where a head's part lies among a token's `width` values."""
    if head is None:
        return range(width)
    group = head // len(sharing(model, component, layer, head))
    each = width // model.support.heads(component, layer)
    columns = range(group * each, (group + 1) * each)
    # Here one projection gives each head its query, and then a gate on its output.
    is_gated = component == "q" and getattr(model.bridge.cfg, "gated_q_proj", False)
    return columns[: model.bridge.cfg.d_head] if is_gated else columns


def chosen_tokens(pair: Pair, tokens: pd.DataFrame, spec: PatchSpec) -> pd.DataFrame:
    """The rows of the pair's token table that `sites` selects, each with its cell's `site`."""
    sites, by = spec.sites or {}, spec.by or ()
    # Patching the answer position moves the answer whatever its turn, so it is kept apart.
    is_answer = tokens["role"] == (end.role if (end := pair.contrast.original.end) else None)
    takes_answer = not sites or bool({"role", *POSITIONS} & set(sites))
    if absent := set(sites) - set(tokens):
        tokens = tokens.assign(**dict.fromkeys(absent))
    chosen = select(tokens, sites) & (takes_answer | ~is_answer)
    if set(by) & set(POSITIONS):
        chosen &= tokens["position"].notna()
    names = []
    for token, answers in zip(tokens[chosen].to_dict("records"), is_answer[chosen], strict=True):
        columns = ["role"] if answers and by and "role" not in by else by
        parts = [f"{c} {token[c]}".removeprefix("role ") for c in columns if pd.notna(token.get(c))]
        names.append(", ".join(parts) or ("other" if by else "all"))
    return tokens[chosen].assign(site=names)


def positions_by_site(tokens: pd.DataFrame, swaps: bool) -> dict[str, Positions]:
    """A token with no partner can be ablated, but has nothing to swap with."""
    tokens = tokens.drop_duplicates(["site", "position", "partner"])
    if swaps:
        tokens = tokens.dropna(subset=["position", "partner"])
    return {
        str(site): Positions(*(rows[side].dropna().tolist() for side in ("position", "partner")))
        for site, rows in tokens.groupby("site", sort=False)
    }
