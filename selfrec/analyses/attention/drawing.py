"""One head's pattern as a heatmap, with the sites named along both axes."""

from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from einops import einsum
from plotly import graph_objects as go

from selfrec.plots.arrangement import PALETTE
from selfrec.plots.interactive import as_label

FIRST, REST = "first token", "other text"
_MARKER = "\u2605"
_LABEL_CHARS = 14
_MOST_TOKEN_LABELS = 60
_MOST_SPAN_LABELS = 48
_CONTEXT_TOKENS = 8
# Steeper near zero, since attention that is shared among hundreds of tokens is faint everywhere.
_SCALE = [[0, "#FFFFFF"], [0.04, "#D3E5F0"], [0.25, "#5B9BC4"], [1, "#00243A"]]


def by_token(title: str, pattern: np.ndarray, tokens: pd.DataFrame) -> go.Figure:
    """It opens on the game itself, after the instructions. A double click shows it all."""
    names = [
        f"{row.position} {as_label(repr(row.text))} {as_label(row.role)}".rstrip()
        for row in tokens.itertuples()
    ]
    spans = _spans(tokens)
    start = game_start(tokens)
    step = -(-len(spans) // _MOST_SPAN_LABELS) or 1
    named = spans[(np.arange(len(spans)) % step == 0) | spans["marker"]]
    ticks = dict(zip((named["start"] + named["stop"] - 1) // 2, named["tick"], strict=True))
    if len(tokens) - start <= _MOST_TOKEN_LABELS:
        ticks = {at: as_label(repr(tokens["text"][at])) for at in tokens.index[start:]} | ticks
    axis = {"tickvals": [names[at] for at in ticks], "ticktext": list(ticks.values())}
    figure = _heatmap(title, pattern, names, names, pattern[max(start, 1) :, max(start, 1) :])
    for marker in spans[spans["marker"]].itertuples():
        figure.add_vrect(marker.start - 0.5, marker.stop - 0.5, line={"width": 1, "dash": "dot"})
    window = [start - 0.5, len(tokens) - 0.5]
    sink = f"The first token takes {pattern[start:, 0].mean():.0%} of these rows' attention."
    hidden = f" Double-click to see it and the {start - 1} after it." if start > 1 else ""
    return figure.update_layout(
        title={"subtitle": {"text": f"{_MARKER} is a marker. {sink}{hidden}"}},
        xaxis=axis | {"range": window},
        yaxis=axis | {"range": window[::-1]},
    )


def game_start(tokens: pd.DataFrame) -> int:
    """A little before the first move that is shown."""
    shown = tokens["position"][tokens["source"].notna()]
    return max(0, int(shown.min()) - _CONTEXT_TOKENS) if len(shown) else 0


def by_span(title: str, pattern: np.ndarray, tokens: pd.DataFrame) -> go.Figure:
    spans = _spans(tokens)
    shares, ticks = _span_shares(pattern, spans), [*spans["tick"], FIRST, REST]
    names = [f"{number} {tick}" for number, tick in enumerate(ticks)]
    figure = _heatmap(title, shares, names[:-2], names, shares[:, :-2])
    return figure.update_layout(
        title={"subtitle": {"text": f"{_MARKER} is a marker. The last two columns are off scale."}},
        xaxis={"tickvals": names, "ticktext": ticks},
        yaxis={"tickvals": names[:-2], "ticktext": ticks[:-2], "autorange": "reversed"},
    )


def span_table(pattern: np.ndarray, tokens: pd.DataFrame) -> pd.DataFrame:
    """From a span's tokens, on average: the attention to each span, and to everything else."""
    spans = _spans(tokens)
    shares, names = _span_shares(pattern, spans), [*spans["name"], FIRST, REST]
    rows = [
        (names[query], names[key], float(shares[query, key]))
        for query in range(len(spans))
        for key in (*range(query + 1), -2, -1)
    ]
    return pd.DataFrame(rows, columns=["query", "key", "attention"])


def page(figures: Iterable[go.Figure], name: str) -> str:
    config = {"doubleClick": "autosize", "displaylogo": False}
    parts = (
        figure.to_html(config, include_plotlyjs=number == 0, full_html=False)
        for number, figure in enumerate(figures)
    )
    return f'<!doctype html><meta charset="utf-8"><title>{name}</title>{"".join(parts)}'


def _spans(tokens: pd.DataFrame) -> pd.DataFrame:
    """Each span's extent, its `name` as plain text, and its `tick` for an axis."""
    colours = dict(zip(sorted(set(tokens["role"]) - {""}), cycle(PALETTE)))
    rows = []
    for _, span in tokens.groupby("span"):
        first, text = span.iloc[0], " ".join("".join(span["text"]).split())
        source = "" if pd.isna(first["source"]) else f", source {first['source']}"
        text = text if len(text) <= _LABEL_CHARS else text[: _LABEL_CHARS - 1] + "\u2026"
        star = f"{_MARKER} " if first["marker"] else ""
        name = f"{star}{text} ({first['role']}{source}, turn {first['turn']})"
        style = f"color:{colours[first['role']]}" + (";font-weight:bold" if star else "")
        tick = f'<span style="{style}">{as_label(name)}</span>'
        extent = first["position"], span["position"].iloc[-1] + 1
        rows.append((*extent, first["source"], bool(star), name, tick))
    return pd.DataFrame(rows, columns=["start", "stop", "source", "marker", "name", "tick"])


def _span_shares(pattern: np.ndarray, spans: pd.DataFrame) -> np.ndarray:
    positions = np.arange(len(pattern))
    inside = (positions >= spans[["start"]].to_numpy()) & (positions < spans[["stop"]].to_numpy())
    keys = np.vstack([inside, positions == 0, ~inside.any(0) & (positions > 0)]).astype(np.float32)
    rows = (inside / inside.sum(1, keepdims=True)) @ pattern
    return einsum(rows, keys, "query position, key position -> query key")


def _heatmap(
    title: str, values: np.ndarray, rows: Sequence[str], columns: Sequence[str], scaled: np.ndarray
) -> go.Figure:
    """`scaled` are the values that set the colours. A sink would leave all the others white."""
    axis: dict[str, Any] = {"type": "category", "automargin": True, "showgrid": False}
    axis |= {"ticks": "outside", "tickfont": {"size": 11}, "showline": True, "mirror": True}
    heatmap = go.Heatmap(
        z=values.astype(np.float32),
        x=columns,
        y=rows,
        zmin=0,
        zmax=float(scaled.max(initial=0)) or 1,
        colorscale=_SCALE,
        colorbar={"title": {"text": "attention"}, "thickness": 12},
        hovertemplate="from %{y}<br>to %{x}<br>%{z:.4f}<extra></extra>",
    )
    return go.Figure(heatmap).update_layout(
        template="none",
        title={"text": as_label(title), "font": {"size": 15}, "x": 0, "xref": "paper"},
        height=860,
        xaxis=axis
        | {"title": {"text": "key: the token that is looked at", "standoff": 16}, "tickangle": -90},
        yaxis=axis | {"title": {"text": "query: the token that looks", "standoff": 16}},
    )
