"""What the report says of a result of `probe`."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from selfrec.analyses.probe.baselines import BOTH, LIKELY, PROBE, SURFACE
from selfrec.analyses.probe.gain import MARGIN
from selfrec.core.findings import Chart
from selfrec.core.summary import Figure, Number, Statement, place_of, rows_of
from selfrec.core.text import cell, label
from selfrec.results import Result
from selfrec.run import Run

_SCORED_FROM = {SURFACE: "the words alone", PROBE: "activations", BOTH: "both"}


def summarise(result: Result) -> Iterator[Statement]:
    rows, summary = rows_of(result, "layers", "layer", "model", "auc"), result.summary
    if rows.empty or "best_layer" not in summary:
        return
    rows = rows[rows["layer"].astype(str) == str(summary["best_layer"])]
    if "best_head" in summary:
        rows = rows[rows["head"] == summary["best_head"]]
    by_model = {row["model"]: row for row in rows.to_dict("records")}
    if {PROBE, SURFACE} <= set(by_model):
        place = place_of(by_model[PROBE])
        probe, words = (
            Number.of(f"{name} at {place}", by_model[name] | {"p": None}, "auc")
            for name in (PROBE, SURFACE)
        )
        sentence = (
            f"At {place}, the best on training games, the probe scores {probe} and the surface "
            f"baseline {words}."
        )
        overall = _rows_by(result, "comparisons", "model", "auc")
        in_verdicts = [cell(overall.get(model, {}).get("auc")) for model in (PROBE, SURFACE)]
        if in_verdicts != [str(probe), str(words)]:
            sentence += (
                " The verdicts' numbers differ, as they use no one layer: each part of the games "
                "is scored at the layer that did best on the other parts."
            )
        yield Statement(sentence, [probe, words])


def cite(result: Result, name: str) -> Iterator[Number]:
    if words := _rows_by(result, "comparisons", "model", "auc").get(SURFACE):
        yield Number.of(f"AUC of the {SURFACE} baseline", words, "auc")
    if name == "beyond_surface":
        if further := _rows_by(result, "gains", "over", "gain").get(LIKELY):
            yield Number.of(f"gain over {LIKELY}", further, "gain")
        if result.version and result.tables:
            yield Number("gain to exceed", MARGIN)
    elif result.verdicts[name].answer == "yes":
        best = {key: result.summary.get(f"best_{key}") for key in ("layer", "head")}
        yield from (
            Number(f"best {k} on training games", v) for k, v in best.items() if v is not None
        )


def main_figure(results: Mapping[str, Result], runs: int) -> Figure | None:
    """The probe beside the words, with the same numbers that the verdicts give."""
    rows = [
        {"run": title, "scored_from": _SCORED_FROM[row["model"]]} | row
        for title, result in results.items()
        for model in _SCORED_FROM
        for row in rows_of(result, "comparisons", "model", "auc").to_dict("records")
        if row["model"] == model and (model != BOTH or runs == 1)
    ]
    x, color = ("run", "scored_from") if runs > 1 else ("scored_from", None)
    chart = Chart(
        "How well the authors are told apart", "dots", "main", x, "auc", color, chance=0.5,
        caption="On held-out games: 1 is perfect. Activations matter only where they add to "
        "the words alone.",
    )  # fmt: skip
    return (chart, pd.DataFrame(rows).drop(columns="model")) if rows else None


def _rows_by(result: Result, table: str, key: str, column: str) -> dict[str, dict[str, Any]]:
    return {row[key]: row for row in rows_of(result, table, key, column).to_dict("records")}


def caption_tokens(run: Run, result: Result) -> str:
    """How to read a probe's scores, and whether they are worth reading."""
    targets = {target.name: target.positive for target in run.game.targets()}
    positive = targets.get(result.settings.get("target", ""), {})
    meaning = " and ".join(label(f"{column} = {value}") for column, value in positive.items())
    passed = {name for name, verdict in result.verdicts.items() if verdict.answer == "yes"}
    caption = (
        f"Held-out probe scores, scaled to this transcript. Higher means "
        f"{meaning or 'the positive class'}."
    )
    if "decodable" not in passed:
        return f"{caption} This probe did not beat chance, so the colours may be noise."
    if "beyond_surface" not in passed:
        return f"{caption} This probe was not shown to know more than which words they are."
    return caption
