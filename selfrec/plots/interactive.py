"""Figures for a screen, through plotly."""

import textwrap
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from plotly import graph_objects as go
from plotly.subplots import make_subplots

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
)

Spec = dict[str, Any]
"""A figure, or a part of one, as plotly.js takes it. It is far quicker to build than a `Figure`."""

_NULL_STYLE = {"opacity": 1, "fillcolor": "rgba(0,0,0,0.1)", "line": {"color": GREY, "width": 1}}
_LABEL_WIDTH = 24


def draw(chart: Chart, table: pd.DataFrame) -> go.Figure:
    """One figure, with a row for each value of the chart's facet."""
    drawn = panels(chart, table)
    heights = [panel["layout"]["height"] for panel in drawn.values()] or [300]
    height = sum(heights) + 30 * len(heights) + 40
    figure = make_subplots(
        rows=len(heights),
        row_heights=heights,
        subplot_titles=[as_label(name) for name in drawn] if any(drawn) else None,
        vertical_spacing=90 / max(height - 110, 100),  # Pixels for an axis title and the next name.
    )
    named: set[str] = set()
    for row, panel in enumerate(drawn.values(), start=1):
        layout = panel["layout"]
        for trace in panel["data"]:
            repeated = {"showlegend": False} if trace.get("name") in named else {}
            figure.add_trace(trace | repeated, row=row, col=1)
        named |= {trace["name"] for trace in panel["data"] if "name" in trace}
        figure.update_xaxes(layout.pop("xaxis"), row=row, col=1)
        figure.update_yaxes(layout.pop("yaxis"), row=row, col=1)
        for shape in layout.pop("shapes"):
            figure.add_shape(shape, row=row, col=1)
        figure.update_layout(layout)
    return figure.update_layout(
        template="none",
        title={"text": as_label(chart.title), "font": {"size": 15}, "x": 0, "xref": "paper"},
        height=height,
        margin={"t": 70},
    )


def panels(chart: Chart, table: pd.DataFrame) -> dict[str, Spec]:
    """A figure for each value of the facet. They share their scale and their colours."""
    plan = arrange(chart, table)
    panel = _heatmap if chart.kind == "heatmap" else _series
    return {name: panel(plan, rows) for name, rows in plan.panels.items()}


def _series(plan: Arrangement, table: pd.DataFrame) -> Spec:
    chart, series, data = plan.chart, plan.series(table), []
    along, value = ("y", "x") if plan.sideways else ("x", "y")
    for style, rows in series:
        named = {"name": as_label(style.name, 40), "legendgroup": as_label(style.name)}
        if chart.kind != "line":
            data.append(_marks(chart, rows, style, along, value) | named)
        elif style.is_band:
            band = _band(rows[chart.x], rows[chart.y], chart.chance, GREY)
            data.insert(0, band | named | _NULL_STYLE)
        else:
            if has_intervals(rows) and len(known := rows.dropna(subset=["low", "high"])):
                band = _band(known[chart.x], known["high"], known["low"], style.colour)
                data.append(band | named | {"showlegend": False})
            data.append(_line(chart, rows, style) | named)

    axis = _axis(chart.x, table[chart.x], numeric=pd.api.types.is_numeric_dtype(table[chart.x]))
    places = list(dict.fromkeys(_values(table[chart.x])))
    if plan.sideways:
        axis |= {"range": [len(places) - 0.5, -0.5], "title": {"text": ""}, "dtick": 1}
        axis |= {"categoryorder": "array", "categoryarray": places}
    lines = max(str(name).count("<br>") + 1 for name in places)
    lanes = len(series) if plan.abreast else 1
    height = 70 + len(places) * (max(15 * lines, 10 * lanes) + 7)
    layout = {
        f"{along}axis": axis,
        f"{value}axis": {**_axis(chart.y), "range": list(plan.span), "showgrid": True},
        "shapes": [] if chart.chance is None else [_chance_line(chart.chance, along, value)],
        "barmode": "group" if plan.abreast else "overlay",
        "scattermode": "group" if plan.abreast and chart.kind == "dots" else "overlay",
        "showlegend": plan.has_legend,
        "height": height if plan.sideways else 270,
    }
    return _figure(data, layout)


def _line(chart: Chart, rows: pd.DataFrame, style: Style) -> Spec:
    dash = ",".join(f"{length}px" for length in style.dashes) or "solid"
    return {
        "type": "scatter",
        "x": _values(rows[chart.x]),
        "y": rows[chart.y].tolist(),
        "mode": "lines" if is_staircase(chart, rows) else "lines+markers",
        "line": {"color": style.colour, "dash": dash, "width": 2},
        "marker": {"size": 4 if len(rows) > 12 else 6},
    }


def _band(x: pd.Series, high: pd.Series, low: pd.Series | float, color: str) -> Spec:
    return {
        "type": "scatter",
        "x": _values(x) + _values(x)[::-1],
        "y": [*high, *np.broadcast_to(low, len(x))[::-1].tolist()],
        "fill": "toself",
        "fillcolor": color,
        "opacity": 0.1,
        "mode": "lines",
        # A band of one point has no area, so it shows as a stroke.
        "line": {"color": color, "width": 0 if len(x) > 1 else 20},
        "hoverinfo": "skip",
    }


def _marks(chart: Chart, rows: pd.DataFrame, style: Style, along: str, value: str) -> Spec:
    """Bars or dots, with their intervals."""
    sizes = rows[chart.y]
    marks = {
        "orientation": "h" if along == "y" else "v",
        along: _values(rows[chart.x]),
        value: sizes.tolist(),
    }
    if chart.kind == "bar":
        marks |= {"type": "bar", "marker": {"color": style.colour, "opacity": 0.8}}
    else:
        marker = {"color": style.colour, "symbol": style.shape, "size": 8}
        marks |= {"type": "scatter", "mode": "markers", "marker": marker}
    if has_intervals(rows):
        above, below = (rows["high"] - sizes).tolist(), (sizes - rows["low"]).tolist()
        look = {"thickness": 1.2, "width": 3, "color": INK if chart.kind == "bar" else style.colour}
        marks[f"error_{value}"] = {"array": above, "arrayminus": below, **look}
    return marks


def _chance_line(chance: float, along: str, value: str) -> Spec:
    return {
        "type": "line",
        f"{along}ref": f"{along} domain",
        f"{value}ref": value,
        **{f"{along}0": 0, f"{along}1": 1, f"{value}0": chance, f"{value}1": chance},
        "line": {"color": INK, "dash": "dot", "width": 1},
    }


def _heatmap(plan: Arrangement, rows: pd.DataFrame) -> Spec:
    chart = plan.chart
    x, y = rows[chart.x], rows[chart.y]
    cells = {"x": _values(x), "y": _values(y), "z": rows[chart.color].tolist()}
    data = [{"type": "heatmap", **cells, "coloraxis": "coloraxis", "xgap": 1, "ygap": 1}]
    if len(unsure := plan.unsure(rows)):
        dots = {"x": _values(unsure[chart.x]), "y": _values(unsure[chart.y]), "mode": "markers"}
        marker = {"size": 2.5, "color": GREY}
        data.append({"type": "scatter", **dots, "marker": marker, "hoverinfo": "skip"})
    row = max(name.count("<br>") * 14 + 26 for name in map(str, cells["y"]))
    layout = {
        "xaxis": _axis(chart.x, x) | {"range": [-0.5, x.nunique() - 0.5]},
        "yaxis": _axis(chart.y, y) | {"range": [y.nunique() - 0.5, -0.5]},
        "showlegend": False,
        "coloraxis": _colour_scale(plan),
        "shapes": [],
        "height": int(np.clip(110 + row * y.nunique(), 220, 520)),
    }
    return _figure(data, layout)


def _colour_scale(plan: Arrangement) -> Spec:
    title = {"text": as_label(label(plan.chart.color)), "side": "right", "font": {"size": 12}}
    bar = {"title": title, "thickness": 10, "xpad": 4, "outlinewidth": 0}
    stops = [[i / (len(plan.colours) - 1), colour] for i, colour in enumerate(plan.colours)]
    return {"colorscale": stops, "cmin": plan.span[0], "cmax": plan.span[1], "colorbar": bar}


def _figure(data: list[Spec], layout: Spec) -> Spec:
    common = {
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": INK},
        "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
        "minreducedheight": 20,
        "bargap": 0.35,
        "hoverlabel": {"namelength": -1},
    }
    return {"data": data, "layout": common | layout}


def _axis(column: str, values: pd.Series | None = None, numeric: bool = False) -> Spec:
    title = {"text": as_label(label(column), 36), "standoff": 8, "font": {"size": 12}}
    axis = {"title": title, "automargin": True, "zeroline": False, "showgrid": False}
    if values is None:
        return axis
    axis |= {"type": "linear" if numeric else "category", "ticks": "outside", "tickcolor": "#CCC"}
    if numeric and pd.api.types.is_integer_dtype(values) and values.max() - values.min() < 10:
        axis["dtick"] = 1  # There is no turn 1.5.
    elif not numeric and values.nunique() > 12 and values.astype(str).str.len().median() <= 2:
        axis |= {"dtick": -(-values.nunique() // 8), "tickangle": 0}
    return axis


def _values(values: pd.Series) -> list[Any]:
    if pd.api.types.is_numeric_dtype(values):
        return values.tolist()
    return [as_label(value, _LABEL_WIDTH) for value in values]


def as_label(value: object, width: int = 1000) -> str:
    """Plotly reads some HTML in its labels, links among it, and TeX between dollar signs."""
    # Spaces are kept, so that two values never merge into one label.
    lines = textwrap.wrap(visible(value), width, drop_whitespace=False, replace_whitespace=False)
    return "<br>".join(escape(line, quote=False).replace("$", "&#36;") for line in lines)
