"""Figures for a paper, through matplotlib, which needs no browser and no download.

Lengths are in inches. The data get a fixed height, and the figure grows by what its words need.
"""

import io
import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox
from pandas.api.types import is_integer_dtype, is_numeric_dtype

from selfrec.core.atomic import replace_file, require_replaceable
from selfrec.core.errors import UsageError
from selfrec.core.findings import Chart
from selfrec.core.text import label, listed
from selfrec.plots.arrangement import (
    GREY,
    INK,
    Arrangement,
    Style,
    UnusedLabels,
    arrange,
    has_intervals,
    is_staircase,
)
from selfrec.plots.lettering import LINE, POINTS, height_of, reworded, width_of, wrapped

_MAKER = "selfrec figure"
# Without a date, the same result gives the same file.
_METADATA: dict[str, dict[str, Any]] = {
    "pdf": {"Creator": _MAKER, "CreationDate": None},
    "svg": {"Creator": _MAKER, "Date": None},
    "png": {"Software": _MAKER},
}
_STYLE = {
    "font.size": POINTS,
    "axes.titlesize": POINTS,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "grid.color": "#E8E8E8",
    "text.parse_math": False,
    # So that text is as wide in every format as it was measured to be.
    "text.hinting": "none",
    # Journals refuse Type 3 fonts, and text in either format stays editable.
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": _MAKER,
    "savefig.dpi": 400,
}
_MARKERS = {"circle": "o", "square": "s", "diamond": "D", "triangle-up": "^", "triangle-down": "v"}
_NARROWEST, _WIDEST, _TALLEST, _PANEL_WIDTH = 2.5, 20, 100, 3.0
_STEPS = (1, 2, 5, 10)
_PAD, _PLOT_HEIGHT, _BAR_WIDTH = 0.05, 1.3, 0.08
_VALUE_POINTS, _VALUE_ROW, _VALUE_COLUMN = 5, 0.09, 0.22
"""The size of a heatmap's values, and that of a cell which holds one."""
_MOST_NUMBERED_ROWS, _MOST_LISTED = 72, 30


def save(
    chart: Chart,
    table: pd.DataFrame,
    about: str,
    path: str | Path,
    width: float,
    labels: Mapping[str, str],
) -> Path:
    """`about` goes under the title."""
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in _METADATA:
        raise UsageError(f"{path} must end in .pdf, .svg or .png.")
    if not _NARROWEST <= width <= _WIDEST:
        raise UsageError(f"`width` is in inches, from {_NARROWEST} to {_WIDEST}, not {width}.")
    path = require_replaceable(path, lambda file: _MAKER.encode() in file.read_bytes(), "a figure")
    content = io.BytesIO()
    # From the defaults, since a user's own style may send every label through LaTeX.
    with matplotlib.style.context(["default", _STYLE]):
        drawing = _Drawing(arrange(chart, table), width, labels)
        drawing.finish(about).savefig(content, format=kind, metadata=_METADATA[kind])
    texts = [text for text in drawing.texts if text]
    if unused := [old for old in labels if all(reworded(t, {old: ""}) == t for t in texts)]:
        named, has = (listed(list(map(repr, each)), _MOST_LISTED) for each in (unused, texts))
        warning = UnusedLabels(f"Nothing in {path} matches {named}. Its texts are {has}.")
        warning.labels = unused
        warnings.warn(warning, stacklevel=2)
    replace_file(path, content.getvalue())
    return path


class _Drawing:
    """The panels are drawn, then given the width that their words leave, and then stacked."""

    def __init__(self, plan: Arrangement, width: float, labels: Mapping[str, str]) -> None:
        self.width, self.labels = width, labels
        self.texts: dict[str, None] = {}
        """All that it has written, before the user's labels."""
        self.columns = min(len(plan.panels), max(int(width // _PANEL_WIDTH), 1))
        self.rows, self.room = math.ceil(len(plan.panels) / self.columns), width / self.columns
        self.plan = self._turned_for_values(plan) if plan.chart.kind == "heatmap" else plan
        self.height = max(map(self._data_height, plan.panels.values()))
        if self.rows * self.height > _TALLEST:
            raise UsageError(
                f"This figure would be over {self.rows * self.height:.0f} inches tall. Choose its "
                "rows from `to_frame()`, and make a `Result` of those."
            )
        self.figure = Figure((width, self.height))
        FigureCanvasAgg(self.figure)
        self.legend: dict[str, Artist] = {}

    def finish(self, about: str) -> Figure:
        figure, plan = self.figure, self.plan
        grid = [figure.add_axes((0, 0, 0.7 / self.columns, 1)) for _ in plan.panels]
        draw = self._heatmap if plan.chart.kind == "heatmap" else self._series
        for axes, panel in zip(grid, plan.panels.values(), strict=True):
            draw(axes, panel)
        left, _, right, _ = self._margins(grid)
        across = self.room - left - (right := max(right, 3 * _PAD))
        for axes, (name, panel) in zip(grid, plan.panels.items(), strict=True):
            axes.set_position((0, 0, across / self.width, 1))
            self._fit_across(axes, name, panel, across)
        _, below, _, above = self._margins(grid)

        title = self._text(plan.chart.title, self.width - 2 * _PAD, 8, "bold")
        heading = [
            figure.text(0, 0, title, va="top", size=8, weight="bold"),
            figure.text(0, 0, self._text(about, self.width - 2 * _PAD), va="top", color=GREY),
        ]
        heights = [self._box(text).height + _PAD if text.get_text() else 0 for text in heading]
        foot, row = self._add_legend(), above + self.height + below
        figure.set_figheight(total := _PAD + sum(heights) + self.rows * row + foot)
        for text, top in zip(heading, (_PAD, _PAD + heights[0]), strict=True):
            text.set_position((_PAD / self.width, 1 - top / total))
        for number, axes in enumerate(grid):
            down, along = divmod(number, self.columns)
            x, y = along * self.room + left, foot + (self.rows - 1 - down) * row + below
            axes.set_position((x / self.width, y / total, across / self.width, self.height / total))
        return figure

    def _text(self, value: object, inches: float, *font: Any) -> str:
        self.texts[str(value)] = None
        return wrapped(reworded(value, self.labels), inches, *font)

    def _box(self, artist: Artist) -> Bbox:
        box = artist.get_tightbbox() or Bbox.from_bounds(0, 0, 0, 0)
        return box.transformed(self.figure.dpi_scale_trans.inverted())

    def _margins(self, grid: list[Axes]) -> np.ndarray:
        """How far any panel's words reach: to the left, below, to the right and above."""
        outer = np.array([self._box(axes).extents for axes in grid])
        inner = np.array([axes.bbox.extents for axes in grid]) / self.figure.dpi
        return ((outer - inner) * [-1, -1, 1, 1]).max(axis=0) + _PAD

    def _add_legend(self) -> float:
        """Returns its height."""
        if not (self.plan.has_legend and self.legend):
            return 0
        handle = 4 * POINTS / 72
        names = [self._text(name, self.width - 2 * _PAD - handle) for name in self.legend]
        columns = max(int((self.width - 2 * _PAD) // (max(map(width_of, names)) + handle)), 1)
        spacing: dict[str, Any] = {"labelspacing": 0.3, "columnspacing": 1, "borderaxespad": 0}
        legend = self.figure.legend(
            self.legend.values(), names, loc="lower center", ncols=columns, frameon=False, **spacing
        )
        return self._box(legend).height

    def _turned_for_values(self, plan: Arrangement) -> Arrangement:
        """A page has more height than width, so a heatmap's long side goes down it if need be."""
        chart, fitting = plan.chart, 0.7 * self.room / _VALUE_COLUMN
        x, y = (max(rows[c].nunique() for rows in plan.panels.values()) for c in (chart.x, chart.y))
        if y <= fitting < x <= _MOST_NUMBERED_ROWS / self.rows:
            return replace(plan, chart=replace(chart, x=chart.y, y=chart.x))
        return plan

    def _data_height(self, panel: pd.DataFrame) -> float:
        plan, chart = self.plan, self.plan.chart
        if chart.kind != "heatmap" and not plan.sideways:
            return _PLOT_HEIGHT
        places = panel[chart.y if chart.kind == "heatmap" else chart.x].unique()
        lanes = len(plan.series(panel)) if plan.abreast else 1
        row = max(*(height_of(self._row_name(place)) for place in places), lanes * 0.075) + 0.04
        if chart.kind != "heatmap":
            return row * len(places)
        if _are_numbers(places):
            least = _VALUE_ROW if len(places) <= _MOST_NUMBERED_ROWS else 0
            row = max(min(row, 2.2 / len(places)), least)
        return max(row * len(places), 0.9)

    def _row_name(self, place: object) -> str:
        return self._text(place, 0.4 * self.room)

    def _name_rows(self, axes: Axes, names: pd.Index) -> None:
        named = _every(math.ceil(len(names) / 16) if _are_numbers(names) else 1, names)
        axes.set_yticks(named, map(self._row_name, names[named]))

    def _name_columns(self, axes: Axes, names: pd.Index, across: float) -> None:
        """Level if each fits under its column, and otherwise upright."""
        column, whole = across / len(names), [self._text(name, math.inf) for name in names]
        axes.set_xlim(-0.5, len(names) - 0.5)
        widest = max(map(width_of, whole))
        if _are_numbers(names):
            neighbours = np.mean(sorted(map(width_of, whole))[-2:])
            named = _every(math.ceil((neighbours + 2 * _PAD) / column), names)
            axes.set_xticks(named, [whole[place] for place in named])
        elif all(width_of(word) <= column - _PAD for name in whole for word in name.split()):
            axes.set_xticks(range(len(names)), [wrapped(name, column - _PAD) for name in whole])
        else:
            length, step = 1.0, math.ceil(0.9 * LINE / column)
            while length < widest and max(height_of(wrapped(n, length)) for n in whole) > column:
                length *= 1.25
            shown = [wrapped(name, length) for name in whole[::step]]
            axes.set_xticks(range(0, len(names), step), shown, rotation=90)

    def _fit_across(self, axes: Axes, name: str, panel: pd.DataFrame, across: float) -> None:
        """Add the words that depend on the panel's width."""
        plan, chart = self.plan, self.plan.chart
        if name and (len(plan.panels) > 1 or chart.facet != "run"):
            axes.set_title(self._text(name, across))
        axes.set_xlabel(self._text(label(chart.y if plan.sideways else chart.x), across))
        if chart.kind == "heatmap" or not (plan.sideways or is_numeric_dtype(panel[chart.x])):
            self._name_columns(axes, _places(panel[chart.x])[1], across)
        else:
            axes.locator_params("x", nbins=min(7, int(across / 0.4)))
        if chart.kind == "heatmap":
            self._write_values(axes, panel, across)

    def _series(self, axes: Axes, panel: pd.DataFrame) -> None:
        plan, chart, series = self.plan, self.plan.chart, self.plan.series(panel)
        along, across = (axes.yaxis, axes.xaxis) if plan.sideways else (axes.xaxis, axes.yaxis)
        places, names = _places(panel[chart.x])
        if is_numeric_dtype(panel[chart.x]):
            places, is_whole = panel[chart.x].to_numpy(float), is_integer_dtype(panel[chart.x])
            along.set_major_locator(MaxNLocator(7, steps=_STEPS, integer=is_whole))
        lanes = len(series) if plan.abreast and chart.kind != "line" else 1
        thickness = 0.7 * min(np.diff(np.unique(places)), default=1) / lanes
        colours = panel[chart.color].astype(str) if chart.color else None
        for lane, (style, rows) in enumerate(series):
            at = places if colours is None else places[colours == str(rows[chart.color].iloc[0])]
            if chart.kind == "line":
                self.legend[style.name] = _line(axes, chart, style, at, rows)
            else:
                at = at + (lane % lanes - (lanes - 1) / 2) * thickness
                self.legend[style.name] = _marks(axes, plan, style, at, rows, thickness)
        if chart.chance is not None:
            (axes.axvline if plan.sideways else axes.axhline)(chart.chance, c=INK, ls=":", lw=0.7)
        if plan.sideways:
            self._name_rows(axes, names)
            axes.set(xlim=plan.span, ylim=(places.max() + 0.5, -0.5))
        else:
            axes.set(ylim=plan.span, ylabel=self._text(label(chart.y), self.height))
        across.set_major_locator(MaxNLocator(5, steps=_STEPS))
        across.grid(True)

    def _heatmap(self, axes: Axes, panel: pd.DataFrame) -> None:
        plan, chart = self.plan, self.plan.chart
        (x, _), (y, names) = _places(panel[chart.x]), _places(panel[chart.y])
        cells = np.full((y.max() + 1, x.max() + 1), np.nan)
        cells[y, x] = panel[chart.measure]
        colours = LinearSegmentedColormap.from_list("", plan.colours)
        edges = (np.arange(count + 1) - 0.5 for count in cells.shape[::-1])
        mesh = axes.pcolormesh(*edges, cells, cmap=colours, vmin=plan.span[0], vmax=plan.span[1])
        self._name_rows(axes, names)
        axes.set(xticks=[], ylabel=self._text(label(chart.y), self.height))
        axes.invert_yaxis()
        share = _BAR_WIDTH / (0.7 * self.room)
        beside = axes.inset_axes((1 + share / 2, 0, share, 1))
        bar = self.figure.colorbar(mesh, beside, label=self._text(label(chart.color), self.height))
        bar.outline.set_visible(False)

    def _write_values(self, axes: Axes, panel: pd.DataFrame, across: float) -> None:
        """In each cell, if they fit. The dot of a cell that may be chance then moves aside."""
        chart, panel, (mesh,) = self.plan.chart, panel.reset_index(drop=True), axes.collections
        (x, columns), (y, rows) = _places(panel[chart.x]), _places(panel[chart.y])
        values, column = panel[chart.measure].dropna(), across / len(columns)
        # Two figures of the largest.
        decimals = max(2 - math.ceil(math.log10(max(map(abs, self.plan.span)) or 1)), 0)
        texts = values.map((f"{{:z.{decimals}f}}" if decimals < 5 else "{:z.0e}").format)
        widest = max((width_of(text, _VALUE_POINTS) for text in set(texts)), default=math.inf)
        row, aside = self.height / len(rows), (0.0, 0.0)
        if (scale := min((column - 0.03) / widest, row / _VALUE_ROW)) > 0.99:
            # In a corner: beside the value, it would pass for a star of significance.
            aside = 0.5 - 0.018 / column, 0.5 - 0.018 / row
            size = min(scale * _VALUE_POINTS, POINTS - 1)
            look: dict[str, Any] = {"size": size, "ha": "center", "va": "center_baseline"}
            for i, text in texts.items():
                brightness = np.dot(mesh.to_rgba(values[i])[:3], [0.3, 0.6, 0.1])
                ink = "white" if brightness < 0.5 else INK
                axes.text(x[i], y[i], text, c=ink, in_layout=False, **look)
        unsure = self.plan.unsure(panel).index
        axes.plot(x[unsure] + aside[0], y[unsure] + aside[1], ".", color=GREY, ms=1.2)


def _line(axes: Axes, chart: Chart, style: Style, at: np.ndarray, rows: pd.DataFrame) -> Artist:
    if style.is_band and chart.chance is not None:
        return axes.fill_between(at, chart.chance, rows[chart.y], fc="#0000001A", ec=GREY, lw=0.5)
    if has_intervals(rows):
        # A band of one point has no area, so it shows as a stroke.
        look: dict[str, Any] = {"color": style.colour, "alpha": 0.12, "lw": 0 if len(at) > 1 else 8}
        axes.fill_between(at, rows["low"], rows["high"], **look)
    dashes = (0, [length / 2 for length in style.dashes]) if style.dashes else "-"
    size = 0 if is_staircase(chart, rows) else 1.6 if len(rows) > 12 else 3
    return axes.plot(at, rows[chart.y], c=style.colour, ls=dashes, lw=1.1, marker="o", ms=size)[0]


def _marks(
    axes: Axes, plan: Arrangement, style: Style, at: np.ndarray, rows: pd.DataFrame, thick: float
) -> Any:
    """Bars or dots, with their intervals."""
    values, is_bar = rows[plan.chart.y], plan.chart.kind == "bar"
    if has_intervals(rows):
        whiskers = axes.hlines if plan.sideways else axes.vlines
        whiskers(at, rows["low"], rows["high"], INK if is_bar else style.colour, lw=0.8, zorder=3)
    if is_bar:
        bars = axes.barh if plan.sideways else axes.bar
        return bars(at, values, thick, color=style.colour, alpha=0.8)
    points = (values, at) if plan.sideways else (at, values)
    return axes.plot(*points, _MARKERS[style.shape], color=style.colour, ms=3.5, zorder=4)[0]


def _places(values: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Each value's place along an axis, and the names of the places, in order of appearance."""
    return pd.factorize(values.astype(str))


def _every(step: int, names: pd.Index) -> list[int]:
    """The places to name. Counting skips the embedding, so that the layers named are round."""
    return [0, *range(step + (step > 1 and names[0] == "embed"), len(names), step)]


def _are_numbers(names: Any) -> bool:
    """Such as layers, which need not each be named."""
    return bool(pd.Series(names).astype(str).str.fullmatch(r"\d+|embed").all())
