"""HTML for notebooks. All text from a user or a model is escaped."""

from collections.abc import Iterable, Mapping
from html import escape

import pandas as pd

from selfrec.core.findings import Verdict
from selfrec.core.text import answer, cells, evidence, label, visible


def tag(name: str, text: object, style: str = "") -> str:
    """An HTML element with escaped content."""
    return f'<{name} style="{style}">{escape(visible(text))}</{name}>'


def html_table(title: str, table: pd.DataFrame, limit: int | None = None) -> str:
    style = "text-align:left;white-space:pre-wrap"
    rows = ["".join(tag("th", label(column), style) for column in table.columns)]
    rows += ["".join(tag("td", text, style) for text in row) for row in cells(table.iloc[:limit])]
    if limit and len(table) > limit:
        title += f": the first {limit} of {len(table)} rows"
    return f"{tag('h4', title)}<table><tr>{'</tr><tr>'.join(rows)}</tr></table>"


def html_notes(notes: Iterable[str]) -> list[str]:
    return [tag("p", f"Note: {note}") for note in notes]


def html_verdicts(title: str, verdicts: Mapping[str, Verdict]) -> str:
    rows = [(name, answer(v), v.reason, evidence(v)) for name, v in verdicts.items()]
    return html_table(
        title, pd.DataFrame(rows, columns=["verdict", "answer", "reason", "evidence"])
    )
