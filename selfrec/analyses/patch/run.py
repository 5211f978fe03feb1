"""From a run or a pair of prompts to the tables, notes and chart of `patch`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version

import numpy as np
import pandas as pd

from selfrec import stats
from selfrec.analyses.causal.conditions import mean_of
from selfrec.analyses.causal.pairs import contrasts
from selfrec.analyses.causal.spec import SCORE
from selfrec.analyses.patch.attribution import check_largest, estimate
from selfrec.analyses.patch.contrast import PromptContrast
from selfrec.analyses.patch.patcher import Effects, Patcher
from selfrec.analyses.patch.readouts import identify, metric_name
from selfrec.analyses.patch.spec import BY_HEAD, PatchSpec
from selfrec.analyses.patch.sweep import Cell, PairSweep, Sweep
from selfrec.analyses.probe.trained import Probe
from selfrec.core.errors import UsageError
from selfrec.core.findings import Chart
from selfrec.core.fingerprints import fingerprint, metric_data_fingerprint
from selfrec.core.messages import Contrast
from selfrec.core.progress import progress
from selfrec.core.seeds import digest
from selfrec.models.loading import Loading
from selfrec.models.model import HookedModel
from selfrec.results import Result
from selfrec.run import Run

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


def patch(run: Run | None, own: Contrast | Iterable[Contrast] | None, spec: PatchSpec) -> Result:
    chosen = _contrasts(run, spec, own)
    model = _load(run, spec)
    sweep = Sweep(run, model, spec, chosen)
    patcher, spec, notes = Patcher(sweep), sweep.spec, sweep.notes
    is_exact = spec.method == "exact"
    # Before the function runs, since it may change the data that it holds.
    function = spec.replace_with if callable(spec.replace_with) else None
    code = function and [fingerprint(function), metric_data_fingerprint(function)]
    found = _measure(sweep.pairs, patcher.exact if is_exact else partial(estimate, patcher))

    score = mean_of(found.drop_duplicates("pair"), "score")
    metric = metric_name(spec.metric, chosen[0])
    summary = {"metric": metric, "score": asdict(score), "answer_sites": sweep.answer_sites}
    # One pair of the user's is not a sample of anything, so its score needs no interval.
    if doubt := _doubt(score, is_sample=score.n > 1 or not isinstance(chosen[0], PromptContrast)):
        notes.append(f"The score {doubt}, so effects are given raw, not as shares of it.")
    effects = _by_cell(found, with_shares=not doubt).join(sweep.site_columns(), on="site")
    if is_exact:
        largest = _largest(effects, "effect", _LARGEST, found)
    else:
        largest = _checked_exactly(patcher, effects, found)
        summary["agreement"], note = _agreement(largest)
        notes.append(note)
    if spec.component in BY_HEAD:
        effects.insert(0, "patch", effects["site"] + ", " + effects["direction"])

    settings = spec.settings(
        layers=sweep.layers,
        metric=identify(spec.metric),
        contrasts=None if own is None else _digest(chosen),
    )
    if not isinstance(spec.metric, Probe) and (data := metric_data_fingerprint(spec.metric)):
        settings["metric_data"] = data
    if function:  # Two functions can share their code, and differ only in a network's weights.
        mark = digest([code, f"{patcher.checksum:.3e}"])
        settings["replace_with"] = f"{_replacement(spec)}, {mark}"
    result = Result(
        name=_name(spec, own is not None),
        tables={
            "effects": effects.drop(columns="cell"),
            "largest": largest.drop(columns="cell").reset_index(drop=True),
            "score": pd.DataFrame([{"metric": metric, **score.columns(SCORE)}]),
        },
        charts=[_chart(spec)],
        summary=summary,
        notes=notes,
        settings=settings,
    )
    if run:
        return result
    settings |= {"model": model.name, "revision": model.revision, "dtype": model.dtype}
    return replace(result, settings=settings, version=version("selfrec"))


def _contrasts(
    run: Run | None, spec: PatchSpec, own: Contrast | Iterable[Contrast] | None
) -> list[Contrast]:
    if own is not None:
        chosen = list(own) if isinstance(own, Iterable) else [own]
    elif run:
        chosen = contrasts(run, run.games, spec.games)
    else:
        raise UsageError("Give a run, or a pair of prompts and a `model`.")
    if not chosen:
        raise UsageError("The list of contrasts is empty.")
    if not all(isinstance(each, Contrast) for each in chosen):
        raise UsageError("Make contrasts with `selfrec.contrast()` or `run.counterfactual()`.")
    if len({(isinstance(c, PromptContrast), len(c.original.options)) for c in chosen}) > 1:
        raise UsageError(
            "These contrasts cannot be averaged. They must all be games or all be prompts, with "
            "equally many options."
        )
    seats = {contrast.original.seat for contrast in chosen}
    if run and run.manifest.identity.interventions and seats != {run.reader.seats[0]}:
        raise UsageError(f"A steered run can be patched in the view of {run.reader.seats[0]} only.")
    return list(map(run.as_played, chosen)) if run else chosen


def _digest(contrasts: list[Contrast]) -> str:
    """Stored results hold it, so a new field of a transcript must stay out of its `repr`."""
    edits = [side.edits for c in contrasts for side in (c.original, c.counterfactual)]
    return digest(repr(contrasts) + (repr(edits) if any(edits) else ""))


def _load(run: Run | None, spec: PatchSpec) -> HookedModel:
    probe = spec.metric if isinstance(spec.metric, Probe) else None
    if run:
        if probe:
            probe.require_model(run.manifest.reader_name, run.reader.revision)
        return spec.load(run)
    if spec.model is None:
        raise UsageError("With no run, give the `model` to patch.")
    model = Loading.of(spec).load(spec.model)
    if probe:
        probe.require_model(model.name, model.revision)
    return model


def _measure(jobs: Sequence[PairSweep], method: Callable[[PairSweep], Effects]) -> pd.DataFrame:
    """A row for each pair, cell and direction."""
    rows = []
    for number, job in enumerate(progress("Patching", jobs)):
        (original, other), changes = method(job)
        # A bias toward one option is in both metrics, and cancels in the score.
        pair = {"pair": number, "group": job.pair.contrast.group_id}
        pair |= {"score": (original - other) / 2}
        for i, cell in enumerate(job.cells):
            for side in (side for side in changes if job.sites[cell.site][side]):
                change = changes[side][i]
                row = {"cell": cell, "direction": DIRECTIONS[side], "change": change}
                rows.append(pair | row | {"effect": (change if side else 0 - change) / 2})
    return pd.DataFrame(rows)


def _by_cell(found: pd.DataFrame, with_shares: bool) -> pd.DataFrame:
    """The means over pairs, for each cell and direction."""
    rows = []
    for (cell, direction), pairs in found.groupby(["cell", "direction"], sort=False):
        effect = mean_of(pairs, "effect")
        row = {"cell": cell, "direction": direction, **cell.place.columns(), "site": cell.site}
        row |= effect.columns("effect")
        if with_shares and abs(score := pairs["score"].mean()) >= _LEAST_SCORE:
            row["share"] = effect.estimate / score
        rows.append(row | {"change": pairs["change"].mean()})
    return pd.DataFrame(rows)


def _doubt(score: stats.Interval, is_sample: bool) -> str | None:
    if is_sample and not (score.low > 0 or score.high < 0):
        return "is not clearly off zero"
    return f"is under {_LEAST_SCORE} in size" if abs(score.estimate) < _LEAST_SCORE else None


def _means(found: pd.DataFrame) -> pd.Series:
    """Each cell's effect, over pairs and directions."""
    return found.groupby("cell", sort=False)["effect"].mean()


def _largest(rows: pd.DataFrame, column: str, count: int, found: pd.DataFrame) -> pd.DataFrame:
    top = rows[rows["cell"].isin(set(_means(found).abs().nlargest(count).index))]
    return top.sort_values(column, key=abs, ascending=False)


def _checked_exactly(patcher: Patcher, effects: pd.DataFrame, found: pd.DataFrame) -> pd.DataFrame:
    """The cells with the largest estimates, each beside its `exact` effect."""
    rounds: list[pd.DataFrame] = []

    def exactly(cells: Sequence[Cell]) -> dict[Cell, float]:
        wanted = set(cells)
        jobs = [j._replace(cells=[c for c in j.cells if c in wanted]) for j in patcher.sweep.pairs]
        rounds.append(_measure([job for job in jobs if job.cells], patcher.exact))
        return _means(rounds[-1]).to_dict()

    check_largest(_means(found).to_dict(), exactly, patcher.spec.component == "residual")
    checked = pd.concat(rounds)
    exact = _by_cell(checked, with_shares=False)[["cell", "direction", "effect"]]
    both = effects.merge(exact.rename(columns={"effect": "exact"}), on=["cell", "direction"])
    return _largest(both, "exact", _SHORTLISTED, checked)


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


def _replacement(spec: PatchSpec) -> str:
    given = spec.replace_with
    return given if isinstance(given, str) else getattr(given, "__name__", type(given).__name__)


def _chart(spec: PatchSpec) -> Chart:
    title = f"{'Ablating' if spec.ablates else 'Patching'} {_NAMES[spec.component]}"
    title += "" if spec.swaps else f" ({_replacement(spec)})"
    if spec.receivers:
        title += f", along paths to {', '.join(map(str, spec.path_ends)) or 'the output'}"
    title += ", by attribution" if spec.method == "attribution" else ""
    rows = "token" if spec.by_token else "site"
    y, facet = ("head", "patch") if spec.component in BY_HEAD else (rows, "direction")
    caption = "How much of the swap-balanced score each patch removes, as a mean over pairs."
    return Chart(title, "heatmap", "effects", "layer", y, "effect", facet, 0, caption)


def _name(spec: PatchSpec, has_own_contrasts: bool) -> str:
    """Results of one name count as attempts at one question."""
    parts = {
        "patch": True,
        spec.component: spec.component != "residual",
        "path": spec.receivers is not None,
        str(spec.replace_with): spec.ablates,
        "function": callable(spec.replace_with),
        "custom": has_own_contrasts or spec.metric is not None,
    }
    return "-".join(part for part, applies in parts.items() if applies)
