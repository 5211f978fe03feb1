"""Figures for a paper, through matplotlib, which needs no browser and no download."""

import io
import math
import textwrap
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import MaxNLocator
from pandas.api.types import is_integer_dtype, is_numeric_dtype

from selfrec.core.atomic import replace_file, require_replaceable
from selfrec.core.errors import UsageError
from selfrec.core.findings import Chart
from selfrec.core.text import label, visible
from selfrec.plots.arrangement import (
    GREY,
    INK,
    Arrangement,
    Style,
    arrange,
    has_intervals,
    is_staircase,
    key,
)

_MAKER = "selfrec figure"
# Without a date, the same result gives the same file.
_METADATA: dict[str, dict[str, Any]] = {
    "pdf": {"Creator": _MAKER, "CreationDate": None},
    "svg": {"Creator": _MAKER, "Date": None},
    "png": {"Software": _MAKER},
}
_POINTS = 7
_LINE, _CHARACTER = _POINTS * 1.25 / 72, _POINTS * 0.58 / 72
"""In inches."""
_STYLE = {
    "font.size": _POINTS,
    "axes.titlesize": _POINTS,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "grid.color": "#E8E8E8",
    "text.parse_math": False,
    # Journals refuse Type 3 fonts, and text in either format stays editable.
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": _MAKER,
    "savefig.dpi": 400,
}
_MARKERS = {"circle": "o", "square": "s", "diamond": "D", "triangle-up": "^", "triangle-down": "v"}
_NARROWEST, _WIDEST, _TALLEST, _PANEL_WIDTH = 2.5, 20, 100, 3.0
_STEPS = (1, 2, 5, 10)
_LABEL_WIDTH, _LONGEST_LABEL = 22, 120


def save(chart: Chart, table: pd.DataFrame, about: str, path: str | Path, width: float) -> Path:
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
        figure = _figure(arrange(chart, table), f"{about} {key(chart, table)}".strip(), width)
        figure.savefig(content, format=kind, metadata=_METADATA[kind])
    replace_file(path, content.getvalue())
    return path


def _figure(plan: Arrangement, about: str, width: float) -> Figure:
    columns = min(len(plan.panels), max(int(width // _PANEL_WIDTH), 1))
    rows = math.ceil(len(plan.panels) / columns)
    body = rows * max(_height(plan, name) for name in plan.panels)
    if body > _TALLEST:
        raise UsageError(
            f"This figure would be {body:.0f} inches tall. Choose its rows from `to_frame()`, and "
            "make a `Result` of those."
        )
    figure = Figure((width, body), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False).flat)
    for unused in grid[len(plan.panels) :]:
        unused.remove()
    legend: dict[str, Artist] = {}
    for axes, (name, panel) in zip(grid, plan.panels.items(), strict=False):
        if plan.chart.kind == "heatmap":
            _heatmap(axes, plan, panel)
        else:
            legend |= _series(axes, plan, panel)
        if name and (len(plan.panels) > 1 or plan.chart.facet != "run"):
            axes.set_title(_text(name, int(0.6 * width / columns / _CHARACTER)))
    _frame(figure, plan.chart.title, about, legend if plan.has_legend else {})
    return figure


def _frame(figure: Figure, title: str, about: str, legend: dict[str, Artist]) -> None:
    """Make the figure taller by its heading and its legend, so that the panels keep their size."""
    (width, body), room = figure.get_size_inches(), int(figure.get_figwidth() / _CHARACTER)
    title, about = _text(title, int(room / 1.3), longest=300), _text(about, room, longest=600)
    names = [_text(name, room - 8) for name in legend]
    columns = max(room // (max(map(len, names), default=0) + 7), 1)
    legend_lines = math.ceil(len(names) / columns) + sum(name.count("\n") for name in names)
    below = 1.15 * _LINE * legend_lines + 0.06 * bool(names)
    heading = 1.2 * _LINE * len(title.splitlines()) + 0.05
    height = below + body + heading + _LINE * len(about.splitlines())
    figure.set_figheight(height)
    figure.set_layout_engine(ConstrainedLayoutEngine(rect=(0, below / height, 1, body / height)))
    figure.text(0.04 / width, 1 - 0.03 / height, title, va="top", size=8, weight="bold")
    figure.text(0.04 / width, 1 - heading / height, about, va="top", color=GREY)
    if names:
        spacing = {"labelspacing": 0.3, "columnspacing": 1, "borderaxespad": 0}
        figure.legend(
            legend.values(), names, loc="lower center", ncols=columns, frameon=False, **spacing
        )


def _height(plan: Arrangement, name: str) -> float:
    chart, panel = plan.chart, plan.panels[name]
    if chart.kind != "heatmap" and not plan.sideways:
        return 1.7 + 0.2 * bool(name)
    places = panel[chart.y if chart.kind == "heatmap" else chart.x].unique()
    lines = max(_text(place, _LABEL_WIDTH).count("\n") + 1 for place in places)
    lanes = len(plan.series(panel)) if plan.abreast else 1
    row = max(lines * _LINE, lanes * 0.075) + 0.04
    if chart.kind == "heatmap":
        row = min(row, 2.2 / len(places)) if _are_numbers(places) else row
        return max(0.5 + row * len(places), 1.3) + 0.2 * bool(name)
    return 0.5 + row * len(places) + 0.2 * bool(name)


def _series(axes: Axes, plan: Arrangement, panel: pd.DataFrame) -> dict[str, Artist]:
    chart, series, drawn = plan.chart, plan.series(panel), {}
    along, across = (axes.yaxis, axes.xaxis) if plan.sideways else (axes.xaxis, axes.yaxis)
    if is_numeric_dtype(panel[chart.x]):
        places = panel[chart.x].astype(float).to_numpy()
        along.set_major_locator(
            MaxNLocator(7, steps=_STEPS, integer=is_integer_dtype(panel[chart.x]))
        )
    else:
        places = _name_places(axes, "y" if plan.sideways else "x", panel[chart.x])
    lanes = len(series) if plan.abreast and chart.kind != "line" else 1
    thickness = 0.7 * min(np.diff(np.unique(places)), default=1) / lanes
    colours = panel[chart.color].astype(str) if chart.color else None
    for lane, (style, rows) in enumerate(series):
        at = places if colours is None else places[colours == str(rows[chart.color].iloc[0])]
        if chart.kind == "line":
            drawn[style.name] = _line(axes, chart, style, at, rows)
        else:
            at = at + (lane % lanes - (lanes - 1) / 2) * thickness
            drawn[style.name] = _marks(axes, plan, style, at, rows, thickness)
    if chart.chance is not None:
        (axes.axvline if plan.sideways else axes.axhline)(chart.chance, c=INK, ls=":", lw=0.7)
    if plan.sideways:
        axes.set(xlim=plan.span, ylim=(places.max() + 0.5, -0.5))
    else:
        axes.set(ylim=plan.span, xlabel=_text(label(chart.x), 40))
    across.set_label_text(_text(label(chart.y), 30 if plan.sideways else 24))
    across.set_major_locator(MaxNLocator(5, steps=_STEPS))
    across.grid(True)
    return drawn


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


def _heatmap(axes: Axes, plan: Arrangement, panel: pd.DataFrame) -> None:
    chart, panel = plan.chart, panel.reset_index(drop=True)
    x, y = _name_places(axes, "x", panel[chart.x]), _name_places(axes, "y", panel[chart.y])
    cells = np.full((y.max() + 1, x.max() + 1), np.nan)
    cells[y, x] = panel[chart.measure]
    colours = LinearSegmentedColormap.from_list("", plan.colours)
    edges = (np.arange(count + 1) - 0.5 for count in cells.shape[::-1])
    mesh = axes.pcolormesh(*edges, cells, cmap=colours, vmin=plan.span[0], vmax=plan.span[1])
    unsure = plan.unsure(panel).index
    axes.plot(x[unsure], y[unsure], ".", color=GREY, ms=1.2)
    axes.set(xlabel=_text(label(chart.x), 40), ylabel=_text(label(chart.y), 24))
    axes.invert_yaxis()
    bar = axes.figure.colorbar(mesh, ax=axes, label=_text(label(chart.color), 24), pad=0.02)
    bar.outline.set_visible(False)


def _name_places(axes: Axes, axis: str, values: pd.Series) -> np.ndarray:
    """Each value's place along the axis, in order of appearance."""
    places, names = pd.factorize(values.astype(str))
    numbers = _are_numbers(names)
    step = math.ceil(len(names) / (9 if axis == "x" else 16)) if numbers else 1
    shown = [_text(name, _LABEL_WIDTH) for name in names[::step]]
    crowded = axis == "x" and not numbers and sum(map(len, shown)) > 24
    getattr(axes, f"set_{axis}ticks")(range(0, len(names), step), shown, rotation=90 * crowded)
    return places


def _are_numbers(names: Any) -> bool:
    """Such as layers, which need not each be named."""
    return bool(pd.Series(names).astype(str).str.fullmatch(r"\d+|embed").all())


def _text(value: object, width: int, longest: int = _LONGEST_LABEL) -> str:
    """A character that the font lacks is spelt out, or different tokens would be the same box."""
    shown = visible(value).replace("\n", " ")
    shown = "".join(char if ord(char) in _glyphs() else ascii(char)[1:-1] for char in shown)
    return textwrap.fill(shown[:longest] + "…" * (len(shown) > longest), width)


@cache
def _glyphs() -> set[int]:
    return set(font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap())
