"""From the options of `patch` to a sweep for each pair, with notes of what is left out."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from selfrec.analyses.causal.pairs import Pair
from selfrec.analyses.patch import cells
from selfrec.analyses.patch.alignment import POSITIONS, stretches, token_table
from selfrec.analyses.patch.cells import Cell, PairSweep
from selfrec.analyses.patch.contrast import PromptContrast
from selfrec.analyses.patch.paths import Paths
from selfrec.analyses.patch.readouts import readouts
from selfrec.analyses.patch.spec import BY_HEAD, PatchSpec
from selfrec.core.errors import UsageError
from selfrec.core.layers import Layer, evenly_spaced
from selfrec.core.messages import Contrast
from selfrec.core.selection import require_known, select
from selfrec.models.model import HookedModel
from selfrec.run import Run

_DEFAULT_LAYERS = 8
_DEFAULT_STEPS = 4
_MOST_TOKENS_NAMED = 2


@dataclass(frozen=True)
class Plan:
    spec: PatchSpec
    """With its defaults filled in."""
    layers: list[Layer]
    paths: Paths | None
    sweeps: list[PairSweep]
    sites: pd.DataFrame
    """For cells of one token each, the `position` and `token` of each site."""
    notes: list[str]


def plan(run: Run | None, model: HookedModel, spec: PatchSpec, pairs: Sequence[Pair]) -> Plan:
    spec = _with_defaults(spec, pairs[0].contrast)
    paths = Paths(model, spec) if spec.receivers else None
    layers, notes = _layers(model, spec, paths, isinstance(pairs[0].contrast, PromptContrast))
    units = [(layer, head) for layer in layers for head in cells.choose_heads(model, spec, layer)]
    notes += _sharing_notes(model, spec, layers)
    if spec.component == "pattern":
        pairs = _lined_up(spec, pairs, notes)

    tables = [token_table(pair) for pair in pairs]
    every = pd.concat(tables)
    require_known(every, spec.sites or {})
    select(every, {column: [] for column in spec.by or ()})  # Refuses an unknown column.
    tables = [cells.chosen_tokens(*both, spec) for both in zip(pairs, tables, strict=True)]
    sweeps = []
    for pair, tokens in zip(pairs, tables, strict=True):
        sites = cells.positions_by_site(tokens, spec.swaps)
        if patches := {Cell(*unit, site): at for unit in units for site, at in sites.items()}:
            sweeps.append(PairSweep(pair, readouts(run, pair, spec.metric), patches))
    if not any(sweep.positions(side) for sweep in sweeps for side in spec.sides):
        roles = ", ".join(every["role"].unique())
        raise UsageError(f"No site to patch matches {spec.sites}. The roles are: {roles}.")
    chosen = pd.concat(tables)
    notes += _replacement_notes(spec, sweeps, chosen)
    return Plan(spec, layers, paths, sweeps, _site_columns(spec, chosen), notes)


def _with_defaults(spec: PatchSpec, contrast: Contrast) -> PatchSpec:
    sites = spec.sites
    by: tuple[str, ...] = ("position",) if isinstance(contrast, PromptContrast) else ("role",)
    if sites is None and (spec.receivers or spec.component in ("k", "v")):
        by = ()
    elif sites is None and spec.component in BY_HEAD and (end := contrast.original.end):
        names_tokens = set(spec.by or ()) & set(POSITIONS)
        sites, by = None if names_tokens else {"role": [end.role]}, ("role",)
    defaults: dict[str, object] = {"sites": sites, "by": by}
    if spec.method == "attribution":
        # One head's or MLP's change is small beside the stream, so the nearest gradient is best.
        defaults["steps"] = _DEFAULT_STEPS if spec.component == "residual" else 0
    return spec.model_copy(update={k: v for k, v in defaults.items() if getattr(spec, k) is None})


def _layers(
    model: HookedModel, spec: PatchSpec, paths: Paths | None, is_short: bool
) -> tuple[list[Layer], list[str]]:
    needed = "edited pattern" if spec.component == "pattern" else spec.component
    layers, notes = model.support.choose(spec.layers, needed)
    if paths:
        return paths.senders(layers), notes + paths.notes(layers)
    is_cheap = is_short or spec.component in BY_HEAD or spec.method == "attribution"
    return layers if spec.layers or is_cheap else evenly_spaced(layers, _DEFAULT_LAYERS), notes


def _sharing_notes(model: HookedModel, spec: PatchSpec, layers: Sequence[Layer]) -> list[str]:
    sizes = {len(cells.sharing(model, spec.component, layer, 0)) for layer in layers} - {1}
    return [
        f"Each {size} neighbouring heads share their keys and values. They are patched together, "
        "and listed under the first of them that was chosen."
        for size in sorted(sizes)
    ]


def _lined_up(spec: PatchSpec, pairs: Sequence[Pair], notes: list[str]) -> Sequence[Pair]:
    """A pattern has a weight for each token, so it fits only a prompt that has the same places."""
    if spec.replace_with == "zero":
        return pairs
    shapes = [[(stretches(p, i), len(p.readings[i].ids)) for i in (0, 1)] for p in pairs]
    fits = [own == other for own, other in shapes]
    if not any(fits) or not (spec.swaps or all(each == [shapes[0][0]] * 2 for each in shapes)):
        raise UsageError(
            "A pattern can be moved only between prompts that line up token for token, and these "
            "do not. Use words of equally many tokens, or patch `q` and `k`."
        )
    if not all(fits):
        notes.append(
            f"{fits.count(False)} of {len(pairs)} pairs are left out: their two sides do not line "
            "up token for token, so one's pattern does not fit the other."
        )
    return [pair for pair, fit in zip(pairs, fits, strict=True) if fit]


def _replacement_notes(
    spec: PatchSpec, sweeps: Sequence[PairSweep], tokens: pd.DataFrame
) -> list[str]:
    groups = {sweep.pair.contrast.group_id for sweep in sweeps}
    if spec.replace_with == "resample" and len(groups) < 2:
        raise UsageError("`replace_with='resample'` draws from other pairs, so give at least two.")
    if spec.replace_with == "mean" and len(groups) < 2:
        return ["With one pair, the mean lies halfway between its two sides. Give more pairs."]
    alone = int(tokens[["position", "partner"]].isna().any(axis=1).sum())
    if spec.swaps and alone:
        return [
            "Some stretches differ in length between the two sides, and are lined up from their "
            f"ends. Tokens that have no partner are left alone: {alone} in all."
        ]
    return []


def _site_columns(spec: PatchSpec, tokens: pd.DataFrame) -> pd.DataFrame:
    rows = {}
    for site, held in tokens.groupby("site") if set(spec.by or ()) & set(POSITIONS) else ():
        texts = [repr(text)[1:-1].strip() for text in held["token"].unique()]
        shown = "/".join(texts[:_MOST_TOKENS_NAMED]) + "/…" * (len(texts) > _MOST_TOKENS_NAMED)
        position = held["position"].iloc[0] if held["position"].nunique() == 1 else None
        rows[site] = {"position": position, "token": f"{site}: {shown}".removeprefix("position ")}
    return pd.DataFrame.from_dict(rows, orient="index")
