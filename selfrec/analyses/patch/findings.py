"""From the effects of each pair to the tables, notes and chart of `patch`."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

import numpy as np
import pandas as pd

from selfrec import stats
from selfrec.analyses.patch.cells import Cell, PairSweep
from selfrec.analyses.patch.contrast import PromptContrast
from selfrec.analyses.patch.effects import Effects
from selfrec.analyses.patch.readouts import metric_name
from selfrec.analyses.patch.shortlist import check_largest
from selfrec.analyses.patch.spec import BY_HEAD, PatchSpec
from selfrec.core.findings import Chart, Findings
from selfrec.core.progress import progress

DIRECTIONS = ("into the original", "into the counterfactual")
_LARGEST, _SHORTLISTED = 8, 20
# Below this, a share of the score would be a share of noise.
_LEAST_SCORE = 0.05
_NAMES = {
    "residual": "the residual stream",
    "attention": "attention output",
    "mlp": "mlp output",
    "head": "heads",
    "q": "queries",
    "k": "keys",
    "v": "values",
    "pattern": "attention patterns",
}

Measure = Callable[[PairSweep], Effects]


def findings(
    spec: PatchSpec,
    sweeps: Sequence[PairSweep],
    sites: pd.DataFrame,
    measure: Measure,
    confirm: Measure | None,
) -> Findings:
    """`sites` holds further columns for each site. `confirm` measures the largest cells again."""
    found = _measure(sweeps, measure)
    each, contrast = found.drop_duplicates("pair"), sweeps[0].pair.contrast
    score = stats.mean(each["score"], each["group"]).interval()
    # One pair of the user's is not a sample of anything, so its score needs no interval.
    doubt = _doubt(score, is_sample=score.n > 1 or not isinstance(contrast, PromptContrast))
    effects = _summarise(found, with_shares=not doubt).join(sites, on="site")
    means = found.groupby("cell", sort=False)["effect"].mean()
    if confirm:
        largest = _shortlist(effects, means, sweeps, confirm, spec.component == "residual")
    else:
        largest = _largest(effects, "effect", _LARGEST, means)

    named = metric_name(spec.metric, contrast)
    summary = {"metric": named, "score": asdict(score)}
    notes = [f"The score {doubt}, so effects are given raw, not as shares of it."] if doubt else []
    if confirm:
        summary["agreement"], note = _agreement(largest)
        notes.append(note)
    if spec.component in BY_HEAD:
        effects.insert(0, "patch", effects["site"] + ", " + effects["direction"])
    tables = {
        "effects": effects.drop(columns="cell"),
        "largest": largest.drop(columns="cell").reset_index(drop=True),
        "score": pd.DataFrame([{"metric": named, **score.columns("swap_balanced_score")}]),
    }
    return Findings(tables, [_chart(spec, "token" in sites)], summary=summary, notes=notes)


def _measure(sweeps: Sequence[PairSweep], measure: Measure) -> pd.DataFrame:
    """A row for each pair, cell and direction."""
    rows = []
    for number, sweep in enumerate(progress("Patching", sweeps)):
        (original, other), changes = measure(sweep)
        # A bias toward one option is in both metrics, and cancels in the score.
        pair = {"pair": number, "group": sweep.pair.contrast.group_id}
        pair |= {"score": (original - other) / 2}
        for i, (cell, at) in enumerate(sweep.patches.items()):
            for side in (side for side in changes if at[side]):
                change = changes[side][i]
                row = {"cell": cell, "direction": DIRECTIONS[side], "change": change}
                rows.append(pair | row | {"effect": (change if side else 0 - change) / 2})
    return pd.DataFrame(rows)


def _summarise(found: pd.DataFrame, with_shares: bool) -> pd.DataFrame:
    rows = []
    for (cell, direction), pairs in found.groupby(["cell", "direction"], sort=False):
        effect = stats.mean(pairs["effect"], pairs["group"]).interval()
        row = {"cell": cell, "direction": direction, "layer": str(cell.layer), "head": cell.head}
        row |= {"site": cell.site, **effect.columns("effect")}
        if with_shares and abs(score := pairs["score"].mean()) >= _LEAST_SCORE:
            row["share"] = effect.estimate / score
        rows.append(row | {"change": pairs["change"].mean()})
    table = pd.DataFrame(rows)
    return table.drop(columns="head") if table["head"].isna().all() else table


def _doubt(score: stats.Interval, is_sample: bool) -> str | None:
    if is_sample and not (score.low > 0 or score.high < 0):
        return "is not clearly off zero"
    return f"is under {_LEAST_SCORE} in size" if abs(score.estimate) < _LEAST_SCORE else None


def _largest(rows: pd.DataFrame, column: str, count: int, means: pd.Series) -> pd.DataFrame:
    top = rows[rows["cell"].isin(set(means.abs().nlargest(count).index))]
    return top.sort_values(column, key=abs, ascending=False)


def _shortlist(
    effects: pd.DataFrame,
    estimates: pd.Series,
    sweeps: Sequence[PairSweep],
    confirm: Measure,
    is_stream: bool,
) -> pd.DataFrame:
    """The largest of the cells that were patched exactly, each beside its estimate."""
    rounds: list[pd.DataFrame] = []

    def exactly(cells: Sequence[Cell]) -> dict[Cell, float]:
        again = [
            replace(sweep, patches=patches)
            for sweep in sweeps
            if (patches := {cell: at for cell, at in sweep.patches.items() if cell in cells})
        ]
        rounds.append(_measure(again, confirm))
        return rounds[-1].groupby("cell", sort=False)["effect"].mean().to_dict()

    check_largest(estimates.to_dict(), exactly, is_stream)
    found = pd.concat(rounds)
    exact = _summarise(found, with_shares=False)[["cell", "direction", "effect"]]
    both = effects.merge(exact.rename(columns={"effect": "exact"}), on=["cell", "direction"])
    return _largest(both, "exact", _SHORTLISTED, found.groupby("cell", sort=False)["effect"].mean())


def _agreement(largest: pd.DataFrame) -> tuple[dict[str, float], str]:
    estimates, truths = largest["effect"], largest["exact"]
    error = float((estimates - truths).abs().max())
    varies = estimates.std() > 0 and truths.std() > 0
    correlation = float(estimates.corr(truths)) if varies else np.nan
    note = (
        f"Effects are estimates from gradients. On the {len(largest)} largest, exact patches "
        f"correlate {correlation:.2f} with them and differ by up to {error:.3g}."
    )
    return {"correlation": correlation, "largest_error": error, "n": len(largest)}, note


def _chart(spec: PatchSpec, has_tokens: bool) -> Chart:
    title = f"{'Patching' if spec.swaps else 'Ablating'} {_NAMES[spec.component]}"
    title += "" if spec.swaps else f" ({spec.replace_with})"
    if spec.receivers:
        ends = "the output" if spec.receivers == "output" else ", ".join(map(str, spec.receivers))
        title += f", along paths to {ends}"
    title += ", by attribution" if spec.method == "attribution" else ""
    rows = "token" if has_tokens else "site"
    y, facet = ("head", "patch") if spec.component in BY_HEAD else (rows, "direction")
    caption = "How much of the swap-balanced score each patch removes, as a mean over pairs."
    return Chart(title, "heatmap", "effects", "layer", y, "effect", facet, 0, caption)
