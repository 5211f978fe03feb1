"""What every analysis returns."""

import math
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from selfrec.core.errors import UsageError
from selfrec.core.findings import Findings
from selfrec.plots import draw

# Longer tables, such as a score for every token, are left out of the JSON output.
_JSON_ROWS = 2000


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

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        small = {n: t.to_dict("records") for n, t in self.tables.items() if len(t) <= _JSON_ROWS}
        fields = {"notes": self.notes, "verdicts": self.verdicts, "settings": self.settings}
        return jsonable({"analysis": self.name, **self.summary, **fields, "tables": small})


def _pick(items: dict[str, Any], name: str | None, kind: str, notes: list[str]) -> Any:
    if not items:
        raise UsageError(" ".join([f"This result has no {kind}.", *notes]))
    if name is not None and name not in items:
        raise UsageError(f"There is no {kind} {name!r}. Choose from: {', '.join(items)}.")
    return items[name or next(iter(items))]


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
