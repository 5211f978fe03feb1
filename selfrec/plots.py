"""Tables into plotly figures."""

from html import escape
from itertools import cycle
from typing import Any

import pandas as pd
from plotly import graph_objects as go
from plotly.subplots import make_subplots

from selfrec.core.findings import Chart

# The Okabe-Ito colours, which stay distinct under the common kinds of colour blindness.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
_DASHES = ("solid", "dash", "dot", "dashdot")
_PANEL_HEIGHT = 300


def draw(chart: Chart, table: pd.DataFrame) -> go.Figure:
    panels = _split(table, chart.facet)
    figure = make_subplots(
        rows=max(len(panels), 1),
        subplot_titles=[_text(name) for name in panels] if chart.facet else None,
        vertical_spacing=0.3 / max(len(panels), 1),
    )
    styles = dict(
        zip(_split(table, chart.color), zip(cycle(PALETTE), cycle(_DASHES)), strict=False)
    )
    named: set[str] = set()
    for row, panel in enumerate(panels.values(), start=1):
        if chart.kind == "heatmap":
            figure.add_trace(_heatmap(chart, panel), row=row, col=1)
            continue
        for name, series in _split(panel, chart.color).items():
            legend = {"name": _text(name), "legendgroup": name, "showlegend": name not in named}
            named.add(name)
            traces = _bars if chart.kind == "bar" else _line
            figure.add_traces(traces(chart, series, *styles[name], legend), rows=row, cols=1)
    if chart.chance is not None and chart.kind != "heatmap":
        figure.add_hline(y=chart.chance, line={"color": "#666", "dash": "dot", "width": 1})
    figure.update_layout(
        template="plotly_white",
        title={"text": _text(chart.title), "font": {"size": 15}, "x": 0, "xref": "paper"},
        height=100 + _PANEL_HEIGHT * max(len(panels), 1),
        margin={"l": 60, "r": 20, "t": 70, "b": 50},
        showlegend=chart.color is not None and chart.kind != "heatmap",
        legend={"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"},
    )
    figure.update_xaxes(title=_title(chart.x), automargin=True)
    figure.update_yaxes(title=_title(chart.y), automargin=True)
    if chart.kind != "line" or not pd.api.types.is_numeric_dtype(table[chart.x]):
        figure.update_xaxes(type="category")
    if chart.kind == "heatmap":
        diverging = {"colorscale": "RdBu_r", "cmid": chart.chance}
        scale = {"colorscale": "Blues"} if chart.chance is None else diverging
        figure.update_layout(coloraxis={**scale, "colorbar": {"title": _title(str(chart.color))}})
        figure.update_yaxes(type="category")
    return figure


def _line(chart: Chart, rows: pd.DataFrame, color: str, dash: str, legend: dict) -> list[Any]:
    x = _axis(rows[chart.x])
    line = {"color": color, "dash": dash}
    traces = [go.Scatter(x=x, y=rows[chart.y].tolist(), mode="lines+markers", line=line, **legend)]
    if "low" in rows and rows["low"].notna().all():
        band = go.Scatter(
            x=x + x[::-1],
            y=[*rows["high"], *rows["low"][::-1]],
            fill="toself",
            fillcolor=color,
            opacity=0.13,
            mode="none",
            hoverinfo="skip",
            **{**legend, "showlegend": False},
        )
        traces.insert(0, band)
    return traces


def _bars(chart: Chart, rows: pd.DataFrame, color: str, _dash: str, legend: dict) -> list[Any]:
    y, errors = rows[chart.y].astype(float), None
    if "low" in rows:
        above, below = rows["high"].astype(float) - y, y - rows["low"].astype(float)
        errors = {"array": above.tolist(), "arrayminus": below.tolist(), "thickness": 1}
    x = _axis(rows[chart.x].astype(str))
    return [go.Bar(x=x, y=y.tolist(), error_y=errors, marker_color=color, **legend)]


def _heatmap(chart: Chart, rows: pd.DataFrame) -> go.Heatmap:
    x, y = (_axis(rows[column].astype(str)) for column in (chart.x, chart.y))
    return go.Heatmap(x=x, y=y, z=rows[chart.color].tolist(), coloraxis="coloraxis")


def _split(table: pd.DataFrame, column: str | None) -> dict[str, pd.DataFrame]:
    if column is None:
        return {"": table}
    return {str(name): rows for name, rows in table.groupby(column, sort=False)}


def _axis(values: pd.Series) -> list[Any]:
    return values.tolist() if pd.api.types.is_numeric_dtype(values) else list(map(_text, values))


def _text(value: object) -> str:
    # Plotly reads a few HTML tags in its labels, links among them.
    return escape(str(value), quote=False)


def _title(column: str) -> str:
    return "AUC" if column == "auc" else _text(column.replace("_", " "))
