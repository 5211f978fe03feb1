"""What every analysis returns."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, Self

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from selfrec.core.analysis import analysis_of
from selfrec.core.arguments import checked
from selfrec.core.calls import Call
from selfrec.core.errors import UsageError, require_choice
from selfrec.core.findings import Chart, Findings
from selfrec.core.text import heading, html_notes, html_table, html_verdicts, tag, visible
from selfrec.plots.arrangement import can_draw, key, worded
from selfrec.plots.interactive import draw

FORMAT_VERSION = 3
"""Of a run's folder, with the results in it."""
PER_TOKEN = "token"
"""How the name of a table with a value for every token begins."""
_PER_EXAMPLE = ("items", "roc")
_FORMULA_STARTS = ("=", "+", "-", "@")
_NOTEBOOK_ROWS = 12


@dataclass(frozen=True)
class Source:
    """How an exported figure or table names its runs, without this machine's paths."""

    name: str = ""
    paths: tuple[str, ...] = ()
    """The folders of its runs and local models."""

    @classmethod
    def of(cls, sources: Sequence[Self]) -> Self:
        """The source of a result over several runs."""
        name = sources[0].name if len(sources) == 1 else f"{len(sources)} runs."
        return cls(name, tuple(dict.fromkeys(path for each in sources for path in each.paths)))

    def without_paths(self, table: pd.DataFrame) -> pd.DataFrame:
        table = table.copy()
        for column in table.select_dtypes(["object", "string"]):
            table[column] = pd.Series(map(self.shorten, table[column]), table.index, dtype=object)
        return table

    def shorten(self, cell: Any) -> Any:
        """Replace each known folder in a text with its shortest unique suffix."""
        if not self.paths or not isinstance(cell, str):
            return cell
        return self._found.sub(lambda path: self._shortest(path[0]), cell)

    @cached_property
    def _found(self) -> re.Pattern[str]:
        # Only known paths, and only whole ones: a model's token may look like a path too.
        paths = map(re.escape, sorted(self.paths, key=len, reverse=True))
        return re.compile(rf"(?<![\w/])({'|'.join(paths)})(?![\w-])")

    def _shortest(self, path: str) -> str:
        # A relative path may be one of the absolute ones again, so each kind is told apart alone.
        parts, is_absolute = PurePath(path).parts, PurePath(path).is_absolute()
        others = [PurePath(other) for other in self.paths if other != path]
        rivals = [other.parts for other in others if other.is_absolute() == is_absolute]
        for count in range(1, len(parts)):
            if all(other[-count:] != parts[-count:] for other in rivals):
                return "/".join(parts[-count:])
        return path


@dataclass(frozen=True, kw_only=True)
class Result(Findings):
    """Verdicts, headline figures and notes, with tables as frames and charts as plotly figures."""

    name: str
    """Its analysis, and any variant, as in `probe-marker`. Results of one name test one thing."""
    analysis: str = ""
    """The analysis that gave it, such as `probe`."""
    call: Call | None = field(default=None, repr=False, compare=False)
    """The call that gave it. `call.text` repeats it."""
    stale: bool = False
    """The run has gained or lost games since."""
    attempt: int = 1
    """Its place among the run's attempts at this question. The first is the planned test."""
    game_ids: list[int] = field(default_factory=list, repr=False)
    """The games that the run held."""
    version: str | None = field(default=None, repr=False)
    """Of selfrec. The first release did not record it."""
    format_version: int = field(default=FORMAT_VERSION, repr=False)
    """That of the release which computed it."""
    fitted: dict[str, Any] = field(default_factory=dict, repr=False)
    """What was fitted, such as a probe's direction, as JSON holds it. It is saved, not printed."""
    source: Source = field(default_factory=Source, repr=False, compare=False)
    """What a saved figure says of the runs."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "analysis", self.analysis or self.name)

    @property
    def variant(self) -> str:
        """What its name adds to its analysis, such as `marker`."""
        return self.name.removeprefix(self.analysis).removeprefix("-")

    def to_frame(self, table: str | None = None) -> pd.DataFrame:
        """A copy of one of its tables.

        Args:
            table: One of the names in `tables`. By default, the main one.
        """
        return _pick(self.tables, table, "table", self.notes).copy()

    def plot(self, table: str | None = None) -> Figure:
        """One of its charts, as an interactive figure.

        Args:
            table: One of the names in `drawable()`: a table's, or for its further charts their
                titles. By default, the main one.
        """
        chart = _pick(self.drawable(), table, "chart", self.notes)
        return draw(chart, self._drawn_rows(chart))

    @checked
    def save_figure(
        self,
        path: str | Path,
        chart: str | None = None,
        *,
        width: float = 3.3,
        title: str | None = None,
        subtitle: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Path:
        """Write a figure for a paper. It names its run, and holds no local path.

        Args:
            path: Its ending chooses the format: `.pdf`, `.svg` or `.png`.
            chart: One of the names in `drawable()`. By default, the main one.
            width: In inches. The default is a column of a two-column paper. A heatmap shows its
                values if they fit, so a large one may need more.
            title: In the place of the chart's own. `""` leaves it out.
            subtitle: In the place of the run's name and the key to the marks. A figure that is
                stale, exploratory or out of date still says so.
            labels: Your words for any in the figure, such as `{"probe": "Linear probe"}`. One
                that matches nothing gives a warning, which lists the figure's texts.
        """
        from selfrec.plots.paper import save  # Late, as nothing else needs matplotlib.

        chosen = _pick(self.drawable(), chart, "chart", self.notes)
        rows = self.source.without_paths(self._drawn_rows(chosen))
        chosen, rows = worded(chosen, rows, analysis_of(self.analysis).labels)
        named = self if subtitle is None else replace(self, source=Source(subtitle))
        about = " ".join([*named.provenance, key(chosen, rows) * (subtitle is None)]).strip()
        chosen = chosen if title is None else replace(chosen, title=title)
        return save(chosen, rows, about, path, width, labels or {})

    @property
    def provenance(self) -> list[str]:
        """What a figure must say of itself once it is on its own."""
        stale = "Stale: the run has changed since." * self.stale
        later = f"Exploratory: attempt {self.attempt}." * (self.attempt > 1)
        older = "Out of date." * any(verdict.out_of_date for verdict in self.verdicts.values())
        return list(filter(None, [self.source.name, stale, older, later]))

    def drawable(self) -> dict[str, Chart]:
        """The charts that have something to show, by the names that `plot` takes."""
        named: dict[str, Chart] = {}
        for chart in self.charts:
            if chart.table in self.tables and can_draw(chart, self.tables[chart.table]):
                named[chart.title if chart.table in named else chart.table] = chart
        return named

    def to_csv(self, table: str | None = None) -> str:
        """A table as CSV. Text that a spreadsheet would run as a formula gets a leading quote.

        Args:
            table: One of the names in `tables`. By default, the main one.
        """
        return safe_csv(self.to_frame(table))

    def _drawn_rows(self, chart: Chart) -> pd.DataFrame:
        return self.tables[chart.table]

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display({"text/html": self._repr_html_(), "text/plain": repr(self)}, raw=True)
        if self.drawable():
            # Not `Figure.show`, which may open a browser or fetch plotly.js from the network.
            figure = json.loads(self.plot().to_json())
            fallback = "Call .plot() for the figure."
            display({"application/vnd.plotly.v1+json": figure, "text/plain": fallback}, raw=True)

    def _repr_html_(self) -> str:
        # These classes keep a notebook from reading text between dollar signs as TeX.
        page = "".join([*self._html_notes(), *self._html_body()])
        return f'<div class="tex2jax_ignore mathjax_ignore">{page}</div>'

    def _html_notes(self) -> list[str]:
        return html_notes(self.notes)

    def _html_body(self) -> list[str]:
        page = [html_verdicts("Verdicts", self.verdicts)] if self.verdicts else []
        for name, table in list(self.tables.items())[:1]:
            page.append(html_table(heading(name), table, _NOTEBOOK_ROWS))
        for method, names in (("to_frame", self.tables), ("plot", self.drawable())):
            page += [tag("p", f".{method}() takes: {', '.join(names)}")] if names else []
        return page

    def small_tables(self) -> dict[str, pd.DataFrame]:
        """Those that `--json` and a report show: none with a row for each token or example."""
        tables = self.tables.items()
        return {n: rows for n, rows in tables if not (n.startswith(PER_TOKEN) or n in _PER_EXAMPLE)}

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        small = {name: table.to_dict("records") for name, table in self.small_tables().items()}
        fields: dict[str, Any] = {
            "notes": self.notes,
            "verdicts": self.verdicts,
            "settings": self.settings,
        }
        fields |= {"attempt": self.attempt} if self.game_ids else {}
        return jsonable({"analysis": self.name, **self.summary, **fields, "tables": small})


def _pick(items: dict[str, Any], name: str | None, kind: str, notes: list[str]) -> Any:
    if not items:
        raise UsageError(" ".join([f"This result has no {kind}.", *notes]))
    require_choice(kind, name := next(iter(items)) if name is None else name, items)
    return items[name]


def safe_csv(table: pd.DataFrame) -> str:
    def inert(cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        return "'" * cell.lstrip().startswith(_FORMULA_STARTS) + visible(cell)

    # Row by row, since `DataFrame.map` would turn whole numbers beside a blank into floats.
    rows = [list(map(inert, row)) for row in table.astype(object).to_numpy()]
    safe = pd.DataFrame(rows, columns=list(map(inert, table.columns)), dtype=object)
    return safe.to_csv(index=False)


def jsonable(value: Any) -> Any:
    """Plain JSON values. What is missing or not finite becomes null."""
    # Nearly every value is one of these, and attention brings millions.
    if type(value) is float:
        return value if math.isfinite(value) else None
    if type(value) in (int, str):
        return value
    if isinstance(value, np.generic | np.ndarray):
        return jsonable(value.tolist())
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, dict):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(jsonable, value), key=str)  # Equal settings must be saved alike.
    if isinstance(value, list | tuple | range):
        return [jsonable(item) for item in value]
    if value is pd.NA:
        return None
    return str(value) if isinstance(value, PurePath) else value
