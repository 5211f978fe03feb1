"""What every analysis returns."""

import math
from dataclasses import asdict, astuple, dataclass, is_dataclass
from html import escape
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from selfrec.core.errors import UsageError
from selfrec.core.findings import Findings
from selfrec.plots import draw

# Tables with a value for every token are large, and are left out of the JSON output.
PER_TOKEN = "token"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True, kw_only=True)
class Result(Findings):
    """Verdicts, headline figures and notes, with tables as frames and charts as plotly figures."""

    name: str
    stale: bool = False
    """The run has gained or lost games since."""

    def to_frame(self, table: str | None = None) -> pd.DataFrame:
        """A table by name, or the main one."""
        return _pick(self.tables, table, "table", self.notes).copy()

    def plot(self, table: str | None = None) -> Figure:
        """The chart of a table, or the main one."""
        charts: dict[str, Any] = {}
        for chart in self.charts:
            charts.setdefault(chart.table, chart)
        chart = _pick(charts, table, "chart", self.notes)
        return draw(chart, self.tables[chart.table])

    def to_csv(self, table: str | None = None) -> str:
        """A table as CSV. Text that a spreadsheet would run as a formula gets a leading quote."""
        return safe_csv(self.to_frame(table))

    def _repr_html_(self) -> str:
        answers = [(name, *astuple(verdict)[:2]) for name, verdict in self.verdicts.items()]
        frames = [pd.DataFrame(answers, columns=["verdict", "answer", "reason"])] if answers else []
        with pd.option_context("display.max_colwidth", None):
            shown = [f.to_html(index=False, max_rows=20) for f in (*frames, *self.tables.values())]
        notes = [f"<p><em>{escape(note)}</em></p>" for note in self.notes]
        return "".join([*notes, *shown[: len(frames) + 1]])

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        small = {
            name: table.to_dict("records")
            for name, table in self.tables.items()
            if not name.startswith(PER_TOKEN)
        }
        fields = {"notes": self.notes, "verdicts": self.verdicts, "settings": self.settings}
        return jsonable({"analysis": self.name, **self.summary, **fields, "tables": small})


def _pick(items: dict[str, Any], name: str | None, kind: str, notes: list[str]) -> Any:
    if not items:
        raise UsageError(" ".join([f"This result has no {kind}.", *notes]))
    if name is not None and name not in items:
        raise UsageError(f"There is no {kind} {name!r}. Choose from: {', '.join(items)}.")
    return items[name or next(iter(items))]


def safe_csv(table: pd.DataFrame) -> str:
    def inert(cell: Any) -> Any:
        runs = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
        return f"'{cell}" if runs else cell

    return table.astype(object).map(inert).rename(columns=inert).to_csv(index=False)


def jsonable(value: Any) -> Any:
    """Plain JSON values. What is missing or not finite becomes null."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, dict):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range | set | frozenset):
        return [jsonable(item) for item in value]
    if value is pd.NA or (isinstance(value, float) and not math.isfinite(value)):
        return None
    return str(value) if isinstance(value, PurePath) else value
