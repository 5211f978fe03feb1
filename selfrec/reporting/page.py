"""Filling the report's templates. All that they print is escaped, and all data is packed."""

import gzip
import json
import re
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from hashlib import sha256
from html import unescape
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from pandas.api.types import is_numeric_dtype
from plotly.offline import get_plotlyjs

from selfrec.core import text
from selfrec.core.analysis import analysis_of
from selfrec.core.findings import Chart
from selfrec.core.seeds import digest
from selfrec.plots.arrangement import PALETTE, key, worded
from selfrec.plots.interactive import as_label, panels
from selfrec.reporting.entries import Entry
from selfrec.reporting.sections import named
from selfrec.results import Result, jsonable, safe_csv

_LABELS = {"low": "95% interval, from", "high": "to", "n": "groups of games"}


def render(**content: Any) -> str:
    scripts = [get_plotlyjs(), _static("report.js"), _static("explorer.js")]
    return (
        _environment()
        .get_template("report.html")
        .render(
            **content,
            version=version("selfrec"),
            style=Markup(_static("report.css")),
            scripts=list(map(Markup, scripts)),
            script_hashes=[
                b64encode(sha256(script.encode()).digest()).decode() for script in scripts
            ],
        )
    )


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else text.visible(value),
    )
    filters = pack, jsonable, figure, tables, untested
    wording = text.cell, text.flat, text.heading, text.label, text.listed, text.evidence
    environment.filters |= {function.__name__: function for function in (*filters, *wording)}
    environment.globals |= {"PALETTE": PALETTE, "named": named, "counted": text.counted}
    return environment


def pack(value: Any) -> str:
    """JSON, gzip, base64: small, free of markup, and not parsed until it is looked at."""
    content = json.dumps(jsonable(value), separators=(",", ":"))
    return b64encode(gzip.compress(content.encode(), mtime=0)).decode()


def figure(chart: Chart, result: Result) -> dict[str, Any]:
    """A chart's panels, each able to stand alone as a file, and their legend."""
    rows = result.source.without_paths(result.tables[chart.table])
    chart, rows = worded(chart, rows, analysis_of(result.analysis).labels)
    drawn = panels(chart, rows)
    shown = []
    for name, panel in drawn.items():
        title = ": ".join(filter(None, [chart.title, name]))
        about = " ".join([*result.provenance, key(chart, rows)])
        saving = {
            "file": _file_name(result, title),
            "title": as_label(title),
            "about": as_label(about, 130),
        }
        # Not packed, since printing cannot wait for it to be unpacked.
        content = json.dumps(jsonable(panel | saving), separators=(",", ":"))
        shown.append({"name": name, "title": title, "json": content, **panel["layout"]})
    # The page sets its own legends: plotly's crush a narrow figure.
    legend = {
        unescape(trace["legendgroup"]): trace
        for panel in drawn.values()
        for trace in panel["data"]
        if panel["layout"]["showlegend"] and trace.get("showlegend", True)
    }
    return {"panels": shown, "legend": legend, "key": key(chart, rows)}


def tables(result: Result) -> Iterator[dict[str, Any]]:
    """Each with all its rows, for the page to lay out when it is opened, and as a CSV file."""
    words = {**_LABELS, **analysis_of(result.analysis).labels}
    for name, table in result.small_tables().items():
        if len(table):
            rows = result.source.without_paths(table)
            named = rows if "run" in rows else rows.assign(run=result.source.name.rstrip("."))
            content = {
                "columns": [text.label(words.get(column, column)) for column in rows.columns],
                "numeric": list(map(is_numeric_dtype, rows.dtypes)),
                "rows": text.cells(rows),
                "csv": safe_csv(named),
                "file": _file_name(result, name) + ".csv",
            }
            yield {"name": name, "rows": len(rows), "packed": pack(content)}


def _file_name(result: Result, what: str) -> str:
    """The digest keeps apart what shortening, or a file system, would make alike."""
    source = result.source
    parts = ["stale" * result.stale, source.name.partition(" (run ")[0], result.name, what]
    words = (re.sub(r"\W+", "-", part, flags=re.ASCII).strip("-")[:50] for part in parts)
    return "_".join([*filter(None, words), digest([*parts, source.name, source.paths])[:4]])


def _static(name: str) -> str:
    return (files(__package__) / "static" / name).read_text(encoding="utf-8")


def untested(entries: Sequence[Entry], name: str) -> dict[str, list[Entry]]:
    """The runs that leave a question untested, by their cause."""
    by_cause = defaultdict(list)
    for entry in entries:
        if (verdict := entry.verdict(name)).answer == "not_tested":
            by_cause[verdict.sentence].append(entry)
    return by_cause
