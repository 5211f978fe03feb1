"""A chart's panels, series, colours and scale: alike on a screen and on paper."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from selfrec.core.errors import SelfrecWarning
from selfrec.core.findings import Chart
from selfrec.core.text import in_words, label

# The Okabe-Ito colours, which stay distinct under the common kinds of colour blindness.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
GREY, INK = "#666666", "#222222"
# Fewer dashes and shapes than colours, so that a colour comes round again in another form.
_DASHES = ((), (8, 4), (3, 3), (8, 3, 2, 3), (14, 4))
_SHAPES = ("circle", "square", "diamond", "triangle-up", "triangle-down")
_DIVERGING, _SEQUENTIAL = (PALETTE[0], "#F7F7F7", PALETTE[1]), ("#F7F7F7", "#004C78")
_MOST_BARS_ABREAST = 5


class UnusedLabels(SelfrecWarning):
    """Some of the user's labels match nothing in a figure."""

    labels: Sequence[str] = ()


@dataclass(frozen=True)
class Style:
    name: str
    """As the legend gives it."""
    colour: str
    dashes: tuple[int, ...]
    """The lengths of strokes and gaps, in pixels of a line 2 wide."""
    shape: str
    is_band: bool
    """It is the limit of what chance gives, and is filled from there."""


@dataclass(frozen=True)
class Arrangement:
    chart: Chart
    panels: dict[str, pd.DataFrame]
    """The rows for each value of the facet."""
    styles: dict[str, Style]
    span: tuple[float, float]
    """Of the measure's axis, or of a heatmap's colours."""
    abreast: bool
    """Two series meet at one place, so each needs a lane of its own."""
    sideways: bool
    """Names need room, so their bars and dots lie on their side."""

    @property
    def has_legend(self) -> bool:
        named = len(self.styles) > 1 or self.chart.color not in (None, "run")
        return named and self.chart.kind != "heatmap"

    @property
    def colours(self) -> tuple[str, ...]:
        """A heatmap's, evenly spaced over the span."""
        return _SEQUENTIAL if self.chart.chance is None else _DIVERGING

    def series(self, panel: pd.DataFrame) -> list[tuple[Style, pd.DataFrame]]:
        parts = _split(panel, self.chart.color).items()
        return [(self.styles[n], rows) for n, rows in parts if rows[self.chart.y].notna().any()]

    def unsure(self, panel: pd.DataFrame) -> pd.DataFrame:
        """The cells that may be chance. Colours stretch, so noise alone looks like a pattern."""
        chance = self.chart.chance
        if "answer" in panel:
            return panel[panel["answer"] != "yes"]
        if chance is None or not has_intervals(panel):
            return panel.iloc[:0]
        return panel[~((panel["low"] > chance) | (panel["high"] < chance))]


def can_draw(chart: Chart, table: pd.DataFrame) -> bool:
    """Not if it is empty, one bare number, or histograms of one bin each."""
    if chart.measure not in table or table[chart.measure].isna().all():
        return False
    if chart.kind == "bar" and len(table) == 1 and "low" not in table:
        return False
    is_histogram = chart.kind == "bar" and is_numeric_dtype(table[chart.x])
    return not is_histogram or any(len(rows) > 1 for rows in _split(table, chart.color).values())


def has_intervals(table: pd.DataFrame) -> bool:
    return {"low", "high"} <= set(table)


def is_staircase(chart: Chart, rows: pd.DataFrame) -> bool:
    """A line with upright steps, such as an ROC curve. Its corners get no markers."""
    return bool(rows[chart.x].duplicated().any())


def worded(
    chart: Chart, table: pd.DataFrame, words: Mapping[str, str]
) -> tuple[Chart, pd.DataFrame]:
    """With an analysis's own words for its columns."""
    table = table.assign(**{c: table[c].map(in_words) for c in words if c in table})
    axes = {axis: getattr(chart, axis) for axis in ("x", "y", "color", "facet")}
    named: dict[str, Any] = {axis: words.get(name, name) for axis, name in axes.items()}
    return replace(chart, **named), table.rename(columns=words)


def arrange(chart: Chart, table: pd.DataFrame) -> Arrangement:
    numbers = [column for column in (chart.measure, "low", "high") if column in table]
    table = table.astype(dict.fromkeys(numbers, float))
    if chart.kind == "heatmap":
        panels = {n: _in_order(chart, rows) for n, rows in _split(table, chart.facet).items()}
        return Arrangement(chart, panels, {}, _colour_span(chart, table), False, False)
    place = [*filter(None, (chart.x, chart.facet))]
    abreast = bool(table.dropna(subset=chart.y).duplicated(place).any())
    names = _split(table, chart.color)
    if chart.kind != "line" and abreast and len(names) > _MOST_BARS_ABREAST and not chart.facet:
        return arrange(replace(chart, color=None, facet=chart.color), table)
    looks = zip(cycle(PALETTE), cycle(_DASHES), cycle(_SHAPES))
    styles = {
        name: Style(
            f"{label(chart.color)}: {name}"
            if name.isdigit() or name in ("True", "False")
            else name,
            colour,
            dashes,
            shape,
            is_band=name == chart.band and chart.chance is not None,
        )
        for name, (colour, dashes, shape) in zip(names, looks, strict=False)
    }
    if chart.kind == "line" and is_numeric_dtype(table[chart.x]):  # Runs come in any order.
        table = table.sort_values(chart.x, kind="stable")
    sideways = chart.kind != "line" and not is_numeric_dtype(table[chart.x])
    span = _axis_span(chart, table[numbers].to_numpy())
    return Arrangement(chart, _split(table, chart.facet), styles, span, abreast, sideways)


def key(chart: Chart, table: pd.DataFrame) -> str:
    """What the marks mean that have no place in a legend."""
    level = "chance" if chart.chance else "zero"
    intervals = has_intervals(table) and table["low"].notna().any()
    if chart.kind == "heatmap" and "answer" in table:
        return "A dot marks a run whose verdict is not a yes, after any correction."
    if chart.kind == "heatmap":
        dotted = chart.chance is not None and has_intervals(table)
        return f"A dot marks a cell not shown to differ from {level}, uncorrected." * dotted
    marks = "Coloured bands" if chart.kind == "line" else "Whiskers"
    parts = [f"{marks} are 95% intervals."] if intervals else []
    return " ".join([*parts, "The dotted line is chance."] if chart.chance else parts)


def _in_order(chart: Chart, rows: pd.DataFrame) -> pd.DataFrame:
    """A table may be ranked by size, but numbered layers and heads belong in their own order."""
    numbered = [c for c in (chart.x, chart.y) if pd.to_numeric(rows[c], "coerce").notna().all()]
    return rows.sort_values(numbered, key=pd.to_numeric, kind="stable")


def _extent(chart: Chart, values: np.ndarray) -> tuple[float, float]:
    anchors = [] if chart.chance is None else [chart.chance]
    known = [*values[np.isfinite(values)].tolist(), *anchors] or [0]
    # A share is shown up to 1. Zoomed in, noise around chance would look like an effect.
    is_share = chart.chance and min(known) >= 0 and max(known) <= 1
    return min(known), 1 if is_share else max(known)


def _colour_span(chart: Chart, table: pd.DataFrame) -> tuple[float, float]:
    low, high = _extent(chart, table[chart.measure].to_numpy())
    if chart.chance is None:
        return low, high
    reach = max(high - chart.chance, chart.chance - low) or 1
    return chart.chance - reach, chart.chance + reach


def _axis_span(chart: Chart, values: np.ndarray) -> tuple[float, float]:
    low, high = _extent(chart, values)
    if chart.kind == "bar":
        low, high = min(low, 0), max(high, 0)
    margin = 0.04 * (high - low) or 1
    return low if low == 0 and chart.kind == "bar" else low - margin, high + margin


def _split(table: pd.DataFrame, column: str | None) -> dict[str, pd.DataFrame]:
    if column is None:
        return {"": table} if len(table) else {}
    return {str(name): rows for name, rows in table.groupby(column, sort=False)}
