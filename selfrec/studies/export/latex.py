"""A study's table and methods as LaTeX. Whatever came from a user or a model stays text."""

import re

import pandas as pd

from selfrec.core.text import cell, label, visible

_ONE_PAGE = 45
_SPECIAL = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    # After the end of a row, these would be read as its options.
    **{char: f"{{{char}}}" for char in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
}


def escape(value: object) -> str:
    text = " ".join(visible(value).split()).translate(str.maketrans(_SPECIAL))
    return re.sub(r"([-',])(?=\1)", r"\1{}", text)  # Or two would become a dash or a quote.


def latex_table(table: pd.DataFrame, names: list[str], comment: str) -> str:
    """The rows that the plan tests. `names` are the columns that tell the runs apart."""
    header = [*map(escape, map(label, names)), "verdict", "answer", "statistic"]
    header += ["estimate (95\\% CI)", "$n$", "$p$", "$p_\\mathrm{Holm}$"]
    tested = table[table["family"].notna()].astype(object)
    rows = [_row(row, names) for row in tested.where(tested.notna(), None).to_dict("records")]
    is_long = len(rows) > _ONE_PAGE
    kind = "longtable" if is_long else "tabular"
    lines = [
        f"% {comment}",
        f"% It needs \\usepackage{{booktabs{',longtable' * is_long}}}.",
        f"\\begin{{{kind}}}{{{'l' * (len(names) + 2)}p{{12em}}rrrr}}",
        r"\toprule",
        " & ".join(header) + r" \\",
        r"\midrule" + r"\endhead" * is_long,
        *rows,
        r"\bottomrule",
        f"\\end{{{kind}}}",
    ]
    return "\n".join(lines) + "\n"


def _row(row: dict, names: list[str]) -> str:
    marks = {"exploratory": row["exploratory"], "confirmation": row["family"] == "confirmation"}
    answer = " ".join([label(row["answer"]), *(f"({mark})" for mark, on in marks.items() if on)])
    verdict = label(row["verdict"]) + (f" ({row['analysis']})" if "-" in row["analysis"] else "")
    words = ["" if row[name] is None else row[name] for name in names]
    estimate, low, high = (_number(row[name]) for name in ("estimate", "low", "high"))
    estimate += f" ({low}, {high})" if low and high else ""
    numbers = [estimate, *(_number(row[name]) for name in ("n", "p", "p_corrected"))]
    texts = map(escape, (*words, verdict, answer, row["metric"] or ""))
    return " & ".join([*texts, *numbers]) + r" \\"


def _number(value: float | None) -> str:
    text = re.sub(r"e-0*(\d+)", r" \\times 10^{-\1}", cell(value))
    return f"${text}$" if text else ""
