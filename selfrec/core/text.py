"""Formatting values as text and as HTML, for the terminal, notebooks and the report."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

    from selfrec.core.findings import Verdict

# Terminal escapes, marks that reorder text, and halves of characters that UTF-8 cannot hold.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
LIT = ";background:#ffe14d;color:black;outline:2px solid #1c2126;outline-offset:-1px"
"""Added to the style of a text that is lit up."""


def visible(value: object) -> str:
    """The text, with control characters escaped, as in `\\x1b`."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(value))


def encodable(text: object) -> str:
    """A lone surrogate is valid in JSON, but no tokenizer or file takes it."""
    return str(text).encode(errors="replace").decode()


@lru_cache(maxsize=1024)  # Every row of a table asks for the names of its columns.
def folded(text: str) -> str:
    """Equal for texts that differ only in letter case, spacing or how an accent is encoded."""
    shown = text.replace("\u200b", "").replace("\ufeff", "")
    return " ".join(unicodedata.normalize("NFKC", shown).casefold().split())


def cell(value: Any) -> str:
    """A table's cell. What is missing is blank, and a small number is never rounded to zero."""
    if value is None or value != value:
        return ""
    if isinstance(value, float):
        return f"{value:.1e}" if 0 < abs(value) < 1e-3 else f"{value:.3f}"
    return visible(value)


def cells(table: "pd.DataFrame") -> list[list[str]]:
    rows = table.to_numpy(dtype=object, na_value=None).tolist()
    # A count becomes a float as soon as one row lacks it.
    counts = [column == "n" for column in table.columns]
    return [
        [cell(value).removesuffix(".000" * count) for value, count in zip(row, counts, strict=True)]
        for row in rows
    ]


def answer(verdict: "Verdict") -> str:
    return f"{verdict.answer} (exploratory)" if verdict.exploratory else verdict.answer


def evidence(verdict: "Verdict") -> str:
    """The statistic behind a verdict, or nothing if it has none."""
    estimate, low, high, p = map(cell, (verdict.estimate, verdict.low, verdict.high, verdict.p))
    if not estimate:
        return ""
    interval = f" (95% interval {low} to {high})" if low and high else ""
    parts = [f"{verdict.metric or 'estimate'}: {estimate}{interval}"]
    parts += [f"n = {verdict.n}"] if verdict.n else []
    corrected = "corrected " * (verdict.p_uncorrected not in (None, verdict.p))
    return ", ".join([*parts, f"{corrected}p = {p}"] if p else parts)


def label(name: object) -> str:
    """The name of a table or a column, as words."""
    return re.sub(r"\bauc\b", "AUC", visible(name).replace("_", " "))


def in_words(value: Any) -> Any:
    """A cell such as `mirror, marked_turn False` as `mirror, not marked turn`."""

    def condition(match: re.Match[str]) -> str:
        return "not " * (match[2] == "False") + label(match[1])

    return re.sub(r"(\w+) (True|False)\b", condition, value) if isinstance(value, str) else value


def heading(name: str) -> str:
    return capitalised(label(name))


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def listed(
    names: Sequence[str], most: int | None = None, separator: str = ", ", conjunction: str = "and"
) -> str:
    """As in a sentence: `a, b and c`, or `a, b and 3 more`."""
    shown = [*names[:most], *([f"{len(names) - most} more"] if most and names[most:] else [])]
    return f" {conjunction} ".join(filter(None, [separator.join(shown[:-1]), *shown[-1:]]))


def flat(value: Any) -> str:
    """A setting or a headline figure on one line. A list inside a list keeps its brackets."""

    def item(inner: Any) -> str:
        return f"({flat(inner)})" if isinstance(inner, dict | list | tuple) else cell(inner)

    if isinstance(value, dict):
        return "; ".join(f"{label(key)}: {item(inner)}" for key, inner in value.items())
    return ", ".join(map(item, value)) if isinstance(value, list | tuple) else cell(value)


def short_names(names: Sequence[str]) -> list[str]:
    """Model names without their folders or owners, unless that makes two of them equal."""
    short = [Path(name).name for name in names]
    return short if len(set(short)) == len(names) else list(names)


def tag(name: str, text: object, style: str = "") -> str:
    """An HTML element with escaped content."""
    return f'<{name} style="{style}">{escape(visible(text))}</{name}>'


def html_table(
    title: str, table: "pd.DataFrame", limit: int | None = None, lit: Collection[str] = ()
) -> str:
    """Cells whose text is in `lit` are lit up."""
    if limit and len(table) > limit:
        title += f": the first {limit} of {len(table)} rows"
    return _html_rows(title, table.columns, cells(table.iloc[:limit]), lit)


def html_notes(notes: Iterable[str]) -> list[str]:
    return [tag("p", f"Note: {note}") for note in notes]


def html_verdicts(title: str, verdicts: Mapping[str, "Verdict"]) -> str:
    rows = [(name, answer(v), v.reason, evidence(v)) for name, v in verdicts.items()]
    return _html_rows(title, ["verdict", "answer", "reason", "evidence"], rows)


def _html_rows(
    title: str, columns: Iterable[str], body: Iterable[Sequence[str]], lit: Collection[str] = ()
) -> str:
    style = "text-align:left;white-space:pre-wrap"
    rows = ["".join(tag("th", label(column), style) for column in columns)]
    rows += ["".join(tag("td", text, style + LIT * (text in lit)) for text in row) for row in body]
    return f"{tag('h4', title)}<table><tr>{'</tr><tr>'.join(rows)}</tr></table>"
