"""What each analysis found besides its verdicts. These describe, and decide nothing."""

from collections.abc import Callable, Iterator

import pandas as pd

from selfrec.analyses.attend.knockout import RANDOM, TOP
from selfrec.analyses.probe.sweep import PROBE, SURFACE
from selfrec.core.findings import ALPHA, Chart
from selfrec.core.text import label, listed
from selfrec.reporting.findings.finding import Finding, Number, numbers_of, rows_of
from selfrec.reporting.findings.verdicts import verdict_finding
from selfrec.results import Result

_SCORE = "swap_balanced_score"
_MOST_HEADS, _MOST_SITES = 8, 3
_LOOKED_AT = {"marker": "markers", "author": "the model's own tokens"}


def findings_of(result: Result) -> list[Finding]:
    """A stale result is about games that the run no longer is, so nothing is said of it."""
    if result.stale:
        return []
    found = [verdict_finding(name, verdict, result) for name, verdict in result.verdicts.items()]
    if writer := _WRITERS.get(result.name.partition("-")[0]):
        found += writer(result)
    if not found and (chart := next(iter(result.drawable().values()), None)):
        found += describe(chart, result.tables[chart.table])
    return found


def describe(chart: Chart, table: pd.DataFrame) -> Iterator[Finding]:
    """Any figure's one value, or its two ends."""
    rows = table.dropna(subset=chart.measure).sort_values(chart.measure, kind="stable")
    names = [
        c for c in (chart.x, chart.y, chart.color, chart.facet) if c not in (None, chart.measure)
    ]
    names = [name for name in dict.fromkeys(names) if rows[name].nunique() > 1]
    ends = [
        Number.of(
            ", ".join(f"{label(name)} {row[name]}" for name in names) or label(chart.measure),
            row,
            chart.measure,
        )
        for row in (
            rows.to_dict("records")[i] for i in ([0, -1] if len(rows) > 1 else range(len(rows)))
        )
    ]
    if len(ends) == 2 and ends[0].value == ends[1].value:
        yield Finding(f"{chart.title}: the {label(chart.measure)} is {ends[0]} throughout.", ends)
    elif len(ends) == 2:
        least, most = ends
        span = f"runs from {least} ({least.name}) to {most} ({most.name})"
        yield Finding(f"{chart.title}: the {label(chart.measure)} {span}.", ends)
    elif ends and (not chart.chance or ends[0].low is None):
        yield Finding(f"{chart.title}: {ends[0]}.", ends)
    elif ends and chart.chance:
        chance = Number("chance", chart.chance)
        does = "leaves out" if ends[0].differs_from(chart.chance) else "includes"
        sentence = f"{chart.title}: {ends[0]}. Its interval {does} chance, which is {chance}."
        yield Finding(sentence, [*ends, chance])


def _probe(result: Result) -> Iterator[Finding]:
    rows, summary = rows_of(result, "layers", "layer", "model", "auc"), result.summary
    if rows.empty or "best_layer" not in summary:
        return
    rows = rows[rows["layer"].astype(str) == str(summary["best_layer"])]
    if "best_head" in summary:
        rows = rows[rows["head"] == summary["best_head"]]
    by_model = {row["model"]: row for row in rows.to_dict("records")}
    if {PROBE, SURFACE} <= set(by_model):
        place = _place(by_model[PROBE])
        probe, words = (
            Number.of(f"{name} at {place}", by_model[name] | {"p": None}, "auc")
            for name in (PROBE, SURFACE)
        )
        sentence = (
            f"At {place}, the best on training games, the probe scores {probe} and the surface "
            f"baseline {words}."
        )
        overall = numbers_of(result, "comparisons", "model", "auc", "{}")
        if {str(n) for n in overall if n.name in (PROBE, SURFACE)} != {str(probe), str(words)}:
            sentence += (
                " The verdicts' numbers differ, as they use no one layer: each part of the games "
                "is scored at the layer that did best on the other parts."
            )
        yield Finding(sentence, [probe, words])


def _patch(result: Result) -> Iterator[Finding]:
    """Site by site, since the largest of all is usually the answer's own last layer."""
    scores, cells = rows_of(result, "score", _SCORE), rows_of(result, "effects", "site", "effect")
    if scores.empty or cells.empty:
        return
    score = Number.of("swap-balanced score", scores.iloc[0], _SCORE)
    cells = cells.sort_values("effect", key=abs, ascending=False, kind="stable")
    tops = cells.drop_duplicates("site").head(_MOST_SITES).to_dict("records")
    effects = [Number.of(f"site {top['site']}, {_place(top)}", top, "effect") for top in tops]
    each = [
        f"{effect} at site {top['site']} ({_place(top)})"
        for effect, top in zip(effects, tops, strict=True)
    ]
    largest = "largest effect is" if len(each) == 1 else "largest effects, site by site, are"
    sentence = f"Unpatched, the score is {score}. The {largest} {listed(each)}."
    if result.settings.get("method") == "attribution":
        sentence += " They are estimates from gradients."
    if rows_of(result, "effects", "share").empty:
        sentence += " The score is too small or too unsure to be traced to a place."
    yield Finding(f"{sentence} The intervals are not corrected for choosing.", [score, *effects])


def _attend(result: Result) -> Iterator[Finding]:
    heads = rows_of(result, "heads", "layer", "head", "excess")
    by_place = {(str(row["layer"]), row["head"]): row for row in heads.to_dict("records")}
    named = [(str(layer), head) for layer, head in result.summary.get("top_heads", ())]
    if top := [
        Number.of(_place(by_place[h]), by_place[h], "excess") for h in named if h in by_place
    ]:
        yield _top_heads(top, _LOOKED_AT.get(result.summary.get("focus", ""), "the keys"))
    knocked = rows_of(result, "knockout", "heads", "knocked_out", _SCORE)
    if len(knocked):
        rows, count = knocked.set_index(["heads", "knocked_out"]), knocked["knocked_out"].max()
        before, after, random = (
            Number.of(name, rows.loc[key], _SCORE)
            for name, key in (
                ("score with no head knocked out", (TOP, 0)),
                (f"without the top {count}", (TOP, count)),
                (f"without {count} at random (median)", (RANDOM, count)),
            )
        )
        ends = [
            Number(name.replace("_", " random "), float(rows.loc[(RANDOM, count), name]))
            for name in ("lowest_set", "highest_set")
            if name in rows
        ]
        spread = ", and from {} to {} by the set".format(*ends) if ends else ""
        yield Finding(
            f"Knocking out the top {count} takes the swap-balanced score from {before} to {after}. "
            f"As many random heads leave {random}{spread}.{_idle(before)}",
            [before, after, random, *ends],
        )
    edges = numbers_of(result, "edges", "edges_cut", _SCORE, "{}")
    if len(cut := [edge for edge in edges if edge.name.startswith("top heads")]) == 2:
        yield Finding(
            f"With attention cut from the {cut[0].name}, the score is {cut[0]}. Cut to as many "
            f"other tokens instead, it is {cut[1]}.",
            cut,
        )


def _top_heads(top: list[Number], keys: str) -> Finding:
    shown = top[:_MOST_HEADS]
    first = "first of the " if len(top) > len(shown) else ""
    sentence = f"The {first}top heads are {listed([head.name for head in shown])}."
    passed = [head.name for head in shown if head.p is not None and head.p <= ALPHA]
    if all(head.p is None for head in shown):
        sentence += " No p-value is given, so their excess attention is not a tested result."
    elif passed:
        which = "each of them" if len(passed) == len(shown) > 1 else listed(passed)
        sentence += f" On held-out games, attention to {keys} exceeds the controls' in {which}."
    else:
        sentence += f" None was shown to attend more to {keys} than to the controls."
    return Finding(sentence, shown)


def _idle(score: Number) -> str:
    idle = " The score was not clearly off zero to begin with, so there was little to remove."
    return "" if score.differs_from(0) else idle


def _lens(result: Result) -> Iterator[Finding]:
    if (rows := rows_of(result, "last_turn", "layer", "auc")).empty:
        return
    last, best = (
        Number.of(f"AUC at {_place(row)}", row, "auc")
        for row in (
            rows.iloc[-1],
            rows[::-1].sort_values("auc", ascending=False, kind="stable").iloc[0],
        )
    )
    does = "leaves out" if last.differs_from(0.5) else "includes"
    sentence = (
        f"At the last turn, the answer as read from {_place(rows.iloc[-1])} follows the truth with "
        f"an AUC of {last}, and its interval {does} chance."
    )
    if best != last:
        sentence += (
            f" The highest, which is not corrected for being so, is an {best.name} of {best}."
        )
    yield Finding(sentence, list(dict.fromkeys([last, best])))


def _place(row: dict | pd.Series) -> str:
    layer = "the embedding" if row["layer"] == "embed" else f"layer {row['layer']}"
    return layer if pd.isna(row.get("head")) else f"head {int(row['head'])} of {layer}"


_WRITERS: dict[str, Callable[[Result], Iterator[Finding]]] = {
    "probe": _probe,
    "patch": _patch,
    "attend": _attend,
    "lens": _lens,
}
