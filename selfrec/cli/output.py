"""Printing. Whatever came from a user or a model is shown as text, never as markup or an escape."""

import json
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    import pandas as pd

    from selfrec import Result, Run, Verdict

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_ANSWER_STYLES = {"yes": "bold green", "not_detected": "bold", "not_tested": "dim"}
_ROLE_STYLES = ("black on cyan", "black on yellow", "black on green", "white on magenta")
_MAX_ROWS = 16
_WIDTH_IN_A_FILE = 120


def plain(value: object, style: str = "") -> Text:
    return Text(_CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(value)), style)


def say(*things: Any, problem: bool = False) -> None:
    file = sys.stderr if problem else sys.stdout
    console = Console(file=file, width=None if file.isatty() else _WIDTH_IN_A_FILE)
    for thing in things:
        console.print(thing, soft_wrap=isinstance(thing, Text))


def print_problem(kind: str, message: str) -> None:
    say(
        Text.assemble((f"{kind}: ", "bold red" if kind == "Error" else "yellow"), plain(message)),
        problem=True,
    )


def emit(work: Callable[[], Any], as_json: bool, printer: Callable[[Any], None]) -> None:
    """Do the work, keeping stdout for its result alone."""
    with redirect_stdout(sys.stderr):
        result = work()
    if as_json:
        print(json.dumps(result.to_dict(), allow_nan=False))
    else:
        printer(result)


def print_run(run: "Run") -> None:
    _print_notes(run.cautions())
    say(plain(f"{run.title}: {len(run.game_ids)} games in {run.path}"))


def printing(*tables: str) -> Callable[["Result"], None]:
    """A printer of a result's notes, verdicts and these tables."""

    def print_result(result: "Result") -> None:
        _print_notes(result.notes)
        for name in tables:
            if name in result.tables:
                say(frame(name.replace("_", " ").capitalize(), result.tables[name], _MAX_ROWS))
        if result.verdicts:
            say(_verdicts("Verdicts", result.verdicts))
        for key in ("model_folder", "report"):
            if key in result.summary:
                say(plain(f"{key.replace('_', ' ').capitalize()}: {result.summary[key]}"))

    return print_result


def print_report(report: "Result") -> None:
    _print_notes(report.notes)
    for run in report.summary["runs"]:
        say(_verdicts(run["title"], run["verdicts"]))
    say(plain(f"Report: {report.summary['report']}"))


def print_game(shown: "Result") -> None:
    _print_notes(shown.notes)
    if (tokens := shown.tables.get("read")) is not None:
        roles = list(filter(None, tokens["role"].unique()))
        styles = {role: _ROLE_STYLES[i % len(_ROLE_STYLES)] for i, role in enumerate(roles)}
        text = Text()
        for piece, role in zip(tokens["text"], tokens["role"], strict=True):
            # Without colour, brackets mark the sites.
            marked = f"\u27e6{role}:{piece}\u27e7" if role and not sys.stdout.isatty() else piece
            text.append(plain(marked, styles.get(role, "")))
        say(text, Text(" ").join([Text("\nSites:"), *(plain(*pair) for pair in styles.items())]))
    say(*(frame(title, table) for title, table in shown.tables.items() if title != "read"))


def frame(title: str, rows: "pd.DataFrame", limit: int | None = None) -> Table:
    table = _table(title, *rows.columns)
    for row in rows.iloc[:limit].itertuples(index=False):
        table.add_row(*(plain(_number(cell) if isinstance(cell, float) else cell) for cell in row))
    if limit and len(rows) > limit:
        table.caption = (
            f"The first {limit} of {len(rows)} rows. --json and the report have them all."
        )
    return table


def _verdicts(title: str, verdicts: Mapping[str, "Verdict"]) -> Table:
    table = _table(title, "verdict", "answer", "estimate [95%]", "n", "p", "reason")
    for column in table.columns[:-1]:
        column.no_wrap = True
    for name, v in verdicts.items():
        interval = (
            ""
            if v.estimate is None
            else f"{v.estimate:.2f} [{_number(v.low, 2)}, {_number(v.high, 2)}]"
        )
        answer = Text(v.answer, _ANSWER_STYLES[v.answer])
        table.add_row(name, answer, Text(interval), str(v.n or ""), _number(v.p), plain(v.reason))
    return table


def _table(title: str, *columns: str) -> Table:
    table = Table(
        title=plain(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False
    )
    for column in columns:
        table.add_column(plain(column), overflow="fold")
    return table


def _number(value: float | None, digits: int = 3) -> str:
    return "" if value is None or value != value else f"{value:.{digits}f}"


def _print_notes(notes: list[str]) -> None:
    say(*(plain(f"Note: {note}", "yellow") for note in notes))
