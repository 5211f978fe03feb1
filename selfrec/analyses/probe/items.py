"""Each example's scores, and how well the probe, the spoken answer and the words detect it."""

from dataclasses import asdict

import numpy as np
import pandas as pd
from sklearn.metrics import roc_curve

from selfrec import stats
from selfrec.analyses.behaviour.says import answers_of, is_told_the_answer
from selfrec.analyses.probe.spec import PROBE, SURFACE
from selfrec.analyses.probe.sweep import Sweep
from selfrec.core.findings import Chart
from selfrec.core.selection import select
from selfrec.examples import Examples
from selfrec.run import Run
from selfrec.stats.crossfit import REFIT
from selfrec.stats.roc import true_positive_rate

ROC_CHART = Chart(
    "ROC curves, pooled over folds", "line", "roc", "false_positive_rate", "true_positive_rate",
    "who", chance=0, band="chance",
    caption="Held-out scores are standardised within folds and then pooled, so the area under a "
    "curve can differ from a verdict's AUC. The table detection gives intervals.",
)  # fmt: skip
_COLUMNS = {PROBE: "score", "spoken": "spoken", SURFACE: "surface"}
_PERCENTS = (1, 5)
"""The false-positive rates. Each needs enough negatives for one of them to be that share."""


def item_tables(run: Run, sweep: Sweep) -> dict[str, pd.DataFrame]:
    """`items`, and from it alone `detection` and `roc`."""
    examples = sweep.examples
    items = pd.DataFrame(
        {
            "game_id": examples.spans["game_id"],
            "group": examples.groups,
            "fold": examples.folds,
            "label": examples.labels,
            "score": _standardised(sweep, PROBE),
            "spoken": _spoken(run, examples),
            "surface": _standardised(sweep, SURFACE),
            "span_id": examples.spans["span_id"],
        }
    )[examples.usable].reset_index(drop=True)
    rows, curves = [], []
    for who, column in _COLUMNS.items():
        if (known := items.dropna(subset=column))["label"].nunique() == 2:
            rows.append({"who": who, **_detection(known, column)})
            curves.append(_curve(who, known["label"], known[column]))
    # The spoken answer comes last, so that the others keep the colours of the other charts.
    curves.sort(key=lambda curve: curve["who"].iloc[0] == "spoken")
    roc = pd.concat([*curves, _curve("chance", [False, True], [0, 0])], ignore_index=True)
    return {"detection": pd.DataFrame(rows), "items": items, "roc": roc}


def _standardised(sweep: Sweep, model: str) -> pd.Series:
    """Held-out scores that can be pooled, though each fold's come from another fit.

    They are standardised within sources too. If one side more often comes first, a fit learns
    that, and would beat chance by position alone.
    """
    examples = sweep.examples
    scores = pd.Series(sweep.selected(model).held_out[:, 0].double().numpy())[examples.usable]
    for strata in (examples.folds, examples.positions, examples.folds):
        within = scores.groupby(np.broadcast_to(strata, len(examples.usable))[examples.usable])
        spread = within.transform("std", ddof=0)
        scores = ((scores - within.transform("mean")) / spread).where(spread > 1e-9, 0.0)
    return scores.round(6)


def _spoken(run: Run, examples: Examples) -> pd.Series:
    """The mean lean toward the options that claim each span. The right option is no part of it."""
    answers, blank = answers_of(run), pd.Series(np.nan, examples.spans.index)
    if answers.empty or (run.is_reread and not run.reader_answers) or is_told_the_answer(run):
        return blank
    answers = answers[np.isfinite(answers["lean"])]
    if not run.game.asks_both_sides:  # Or a liking for one option would count for its source.
        answers = answers.assign(lean=answers["lean"] - answers["lean"].mean())
    claims = pd.DataFrame(
        [
            (repr(where), where, row.game_id, sign * row.lean, row.is_first == (sign > 0))
            for row in answers.itertuples()
            for sign, where in zip((1, -1), row.claims, strict=True)
            if where is not None
        ],
        columns=["key", "where", "game_id", "lean", "is_right"],
    )
    if claims.empty:
        return blank
    sites = run.sites.assign(span=examples.span_of_site).drop_duplicates("span")
    sites = sites[sites["span"].isin(np.flatnonzero(examples.usable))]
    claimed = pd.concat(
        sites.loc[select(sites, alike["where"].iloc[0]), ["game_id", "span"]].merge(alike)
        for _, alike in claims.groupby("key")
    )
    if (examples.labels[claimed["span"]] != claimed["is_right"]).any():
        return blank  # The target asks something else than the game's question does.
    # Rounded, since rounding error can favour the same side in every game.
    return claimed.groupby("span")["lean"].mean().round(4).reindex(blank.index)


def _detection(items: pd.DataFrame, column: str) -> dict[str, float | str]:
    data, negatives = (items[column], items["label"], items["group"]), int((~items["label"]).sum())
    widening = 1.0 if column == "spoken" else REFIT
    area = stats.auc(*data).with_error_times(widening).interval()
    row: dict[str, float | str] = {**area.columns("auc"), "auc_kind": "pooled"}
    for percent in _PERCENTS:
        rate = dict.fromkeys(("estimate", "low", "high"), np.nan)
        if negatives * percent >= 100:
            rate = asdict(true_positive_rate(*data, percent / 100, widening))
        name = f"tpr_at_{percent}"
        row |= {name: rate["estimate"], f"{name}_low": rate["low"], f"{name}_high": rate["high"]}
    return row | {"positives": len(items) - negatives, "negatives": negatives}


def _curve(who: str, labels: pd.Series | list[bool], scores: pd.Series | list[int]) -> pd.DataFrame:
    """At most 201 points: the last in each square of 1% by 1%."""
    false, true, _ = roc_curve(labels, scores, drop_intermediate=False)
    rates = pd.DataFrame({"false_positive_rate": false, "true_positive_rate": true})
    kept = rates[~np.ceil(100 * rates).duplicated(keep="last")].round(4)
    return kept.assign(who=who)[["who", *rates]]
