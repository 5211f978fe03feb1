"""From the options of `patch` to the cells to patch in each pair, with notes on what is skipped."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, product
from typing import NamedTuple

import pandas as pd

from selfrec.analyses.causal.edits import heads_sharing
from selfrec.analyses.causal.pairs import Pair
from selfrec.analyses.patch.contrast import PromptContrast, segments, token_table
from selfrec.analyses.patch.paths import Paths
from selfrec.analyses.patch.readouts import Readout, readouts
from selfrec.analyses.patch.spec import BY_HEAD, POSITIONS, PatchSpec
from selfrec.core.errors import UsageError, require_range
from selfrec.core.layers import Layer, evenly_spaced
from selfrec.core.messages import Contrast
from selfrec.core.places import Place
from selfrec.core.selection import require_known, select
from selfrec.models.model import HookedModel
from selfrec.run import Run

_DEFAULT_LAYERS = 8
_DEFAULT_STEPS = 4
_MOST_TOKENS_NAMED = 2


@dataclass(frozen=True)
class Cell:
    """One patch, and one square of the heatmap. For q, k, v and patterns, the place is the head."""

    place: Place
    site: str


class PairSweep(NamedTuple):
    """What to patch in one pair, and how to read each side's metric."""

    pair: Pair
    readouts: Sequence[Readout]
    cells: Sequence[Cell]
    sites: dict[str, list[list[int]]]
    """Each site's positions in the original and in the counterfactual, which swap in this order."""

    def positions(self, side: int) -> list[int]:
        """Every token of that side that some cell patches."""
        sites = {cell.site for cell in self.cells}
        return sorted({position for site in sites for position in self.sites[site][side]})


class Sweep:
    """All that one call patches. Its `spec` has the defaults filled in."""

    def __init__(
        self, run: Run | None, model: HookedModel, spec: PatchSpec, contrasts: Sequence[Contrast]
    ) -> None:
        pairs = [Pair.of(model, contrast) for contrast in contrasts]
        self.model, self.spec = model, (spec := _with_defaults(spec, contrasts[0]))
        self.paths = Paths(model, spec) if spec.receivers else None
        self.notes: list[str] = []
        self.layers = self._choose_layers(isinstance(contrasts[0], PromptContrast))
        places = self._choose_places()
        if spec.component == "pattern" and spec.replace_with != "zero":
            pairs = self._aligned(pairs)

        tables = [token_table(pair) for pair in pairs]
        every = pd.concat(tables)
        require_known(every, spec.sites or {})
        select(every, {column: [] for column in spec.by or ()})  # Refuses an unknown column.
        tables = [self._choose_tokens(*both) for both in zip(pairs, tables, strict=True)]
        self.tokens, self.pairs = pd.concat(tables), list[PairSweep]()
        for pair, tokens in zip(pairs, tables, strict=True):
            if sites := _positions_by_site(tokens, not spec.ablates):
                cells = [Cell(place, site) for place in places for site in sites]
                self.pairs.append(PairSweep(pair, readouts(run, pair, spec.metric), cells, sites))
        if not any(pair.positions(side) for pair in self.pairs for side in spec.sides):
            roles = ", ".join(every["role"].unique())
            raise UsageError(f"No site to patch matches {spec.sites}. The roles are: {roles}.")
        self._check_replacements()

    @property
    def answer_sites(self) -> list[str]:
        """The sites that hold the answer's own position."""
        return list(self.tokens.loc[self.tokens["is_answer"], "site"].unique())

    def site_columns(self) -> pd.DataFrame:
        """If each cell is one token, the `position` and `token` of each site."""
        rows = {}
        for site, held in self.tokens.groupby("site") if self.spec.by_token else ():
            texts = [repr(text)[1:-1].strip() for text in held["token"].unique()]
            shown = "/".join(texts[:_MOST_TOKENS_NAMED]) + "/…" * (len(texts) > _MOST_TOKENS_NAMED)
            at = held["position"].iloc[0] if held["position"].nunique() == 1 else None
            rows[site] = {"position": at, "token": f"{site}: {shown}".removeprefix("position ")}
        return pd.DataFrame.from_dict(rows, orient="index")

    def _choose_layers(self, is_short: bool) -> list[Layer]:
        spec = self.spec
        needed = "edited pattern" if spec.component == "pattern" else spec.component
        layers, self.notes = self.model.support.choose(spec.layers, needed)
        if self.paths:
            self.notes += self.paths.notes(layers)
            return self.paths.senders(layers)
        is_cheap = is_short or spec.component in BY_HEAD or spec.method == "attribution"
        return layers if spec.layers or is_cheap else evenly_spaced(layers, _DEFAULT_LAYERS)

    def _choose_places(self) -> list[Place]:
        """Of heads that share their keys and values, the first stands for them all."""
        component, count = self.spec.component, self.model.bridge.cfg.n_heads
        if component in ("residual", "attention", "mlp"):
            return [Place(component, layer) for layer in self.layers]
        places: dict[tuple[Layer, range], Place] = {}
        for layer, head in product(self.layers, self.spec.heads or range(count)):
            require_range("`heads`", head, 0, count - 1)
            place = Place("head", layer, head)
            places.setdefault((layer, heads_sharing(self.model, component, place)), place)
        self.notes += [
            f"Each {size} neighbouring heads share their keys and values. They are patched "
            "together, and listed under the first of them that was chosen."
            for size in sorted({len(group) for _, group in places} - {1})
        ]
        return list(places.values())

    def _aligned(self, pairs: Sequence[Pair]) -> list[Pair]:
        """A pattern has a weight for each token, so it fits only a prompt of the same shape."""
        shapes = [[(segments(p, i), len(p.readings[i].ids)) for i in (0, 1)] for p in pairs]
        fits = [own == other for own, other in shapes]
        all_alike = all(each == [shapes[0][0]] * 2 for each in shapes)
        if not any(fits) or (self.spec.ablates and not all_alike):
            raise UsageError(
                "A pattern can be moved only between prompts that line up token for token, and "
                "these do not. Use words of equally many tokens, or patch `q` and `k`."
            )
        if not all(fits):
            self.notes.append(
                f"{fits.count(False)} of {len(pairs)} pairs are left out: their two sides do not "
                "line up token for token, so one's pattern does not fit the other."
            )
        return list(compress(pairs, fits))

    def _choose_tokens(self, pair: Pair, tokens: pd.DataFrame) -> pd.DataFrame:
        """The rows of the pair's token table that `sites` selects, each with its cell's `site`."""
        sites, by = self.spec.sites or {}, self.spec.by or ()
        # Patching the answer position moves the answer whatever its turn, so it is kept apart.
        is_answer = tokens["role"] == (end.role if (end := pair.contrast.original.end) else None)
        takes_answer = not sites or bool({"role", *POSITIONS} & set(sites))
        if absent := set(sites) - set(tokens):
            tokens = tokens.assign(**dict.fromkeys(absent))
        chosen = select(tokens, sites) & (takes_answer | ~is_answer)
        if self.spec.by_token:
            chosen &= tokens["position"].notna()
        names = []
        for row, answers in zip(tokens[chosen].to_dict("records"), is_answer[chosen], strict=True):
            columns = ["role"] if answers and by and "role" not in by else by
            parts = [f"{c} {row[c]}".removeprefix("role ") for c in columns if pd.notna(row.get(c))]
            names.append(", ".join(parts) or ("other" if by else "all"))
        return tokens[chosen].assign(site=names, is_answer=is_answer[chosen])

    def _check_replacements(self) -> None:
        is_one_group = len({each.pair.contrast.group_id for each in self.pairs}) < 2
        alone = int(self.tokens[["position", "partner"]].isna().any(axis=1).sum())
        if self.spec.replace_with == "resample" and is_one_group:
            raise UsageError(
                "`replace_with='resample'` draws from other pairs, so give at least two."
            )
        if self.spec.replace_with == "mean" and is_one_group:
            self.notes.append(
                "With one pair, the mean lies halfway between its two sides. Give more pairs."
            )
        if alone and not self.spec.ablates:
            self.notes.append(
                "Some spans differ in length between the two sides, and are lined up from "
                f"their ends. Tokens that have no partner are left alone: {alone} in all."
            )


def _with_defaults(spec: PatchSpec, contrast: Contrast) -> PatchSpec:
    sites = spec.sites
    by: tuple[str, ...] = ("position",) if isinstance(contrast, PromptContrast) else ("role",)
    if sites is None and (spec.receivers or spec.component in ("k", "v")):
        by = ()
    elif sites is None and spec.component in BY_HEAD and (end := contrast.original.end):
        sites, by = None if spec.by_token else {"role": [end.role]}, ("role",)
    defaults: dict[str, object] = {"sites": sites, "by": by}
    if spec.method == "attribution":
        # One head's or MLP's change is small beside the stream, so the nearest gradient is best.
        defaults["steps"] = _DEFAULT_STEPS if spec.component == "residual" else 0
    return spec.model_copy(update={k: v for k, v in defaults.items() if getattr(spec, k) is None})


def _positions_by_site(tokens: pd.DataFrame, needs_partner: bool) -> dict[str, list[list[int]]]:
    """A token with no partner can be ablated, but has nothing to swap with."""
    tokens = tokens.drop_duplicates(["site", "position", "partner"])
    if needs_partner:
        tokens = tokens.dropna(subset=["position", "partner"])
    return {
        str(site): [rows[side].dropna().tolist() for side in ("position", "partner")]
        for site, rows in tokens.groupby("site", sort=False)
    }
