"""A result in sentences, each beside the numbers that it cites."""

from collections.abc import Iterable, Iterator

import pandas as pd

from selfrec.core.analysis import analysis_of
from selfrec.core.findings import POWER, Chart, Verdict
from selfrec.core.summary import Number, Statement
from selfrec.core.text import heading, label
from selfrec.results import Result


def statements_of(result: Result) -> list[Statement]:
    """A stale result covers other games than the run holds, so nothing is said of it."""
    if result.stale:
        return []
    kind = analysis_of(result.analysis)
    asked = {question.name: question.text for question in kind.questions}
    found = [
        of_verdict(asked.get(name, heading(name)), verdict, kind.cite(result, name))
        for name, verdict in result.verdicts.items()
    ]
    found += [Statement(s) if isinstance(s, str) else s for s in kind.summarise(result)]
    if not found and (chart := next(iter(result.drawable().values()), None)):
        found += describe(chart, result.tables[chart.table])
    return found


def of_verdict(question: str, verdict: Verdict, cited: Iterable[Number] = ()) -> Statement:
    numbers = [*cited, *(Number(*detail) for detail in verdict.details.items())]
    if verdict.estimate is not None:
        interval = verdict.estimate, verdict.low, verdict.high, verdict.n, verdict.p
        numbers.insert(0, Number(verdict.metric or "estimate", *interval))
    if verdict.sensitivity is not None:
        numbers.append(
            Number(f"weakest effect that is found {POWER:.0%} of the time", verdict.sensitivity)
        )
    if verdict.p_uncorrected not in (None, verdict.p):
        numbers.append(Number("p before correction", verdict.p_uncorrected))
    numbers += [Number("attempt", verdict.attempt)] if verdict.attempt > 1 else []
    return Statement(verdict.sentence, numbers, question, verdict)


def describe(chart: Chart, table: pd.DataFrame) -> Iterator[Statement]:
    """Any figure's one value, or its two ends."""
    rows = table.dropna(subset=chart.measure).sort_values(chart.measure, kind="stable")
    names = [
        c for c in (chart.x, chart.y, chart.color, chart.facet) if c not in (None, chart.measure)
    ]
    names = [name for name in dict.fromkeys(names) if rows[name].nunique() > 1]
    ends = [
        Number.of(
            ", ".join(f"{label(name)} {row[name]}" for name in names) or label(chart.measure),
            row,
            chart.measure,
        )
        for row in (
            rows.to_dict("records")[i] for i in ([0, -1] if len(rows) > 1 else range(len(rows)))
        )
    ]
    if len(ends) == 2 and ends[0].value == ends[1].value:
        yield Statement(f"{chart.title}: the {label(chart.measure)} is {ends[0]} throughout.", ends)
    elif len(ends) == 2:
        least, most = ends
        span = f"runs from {least} ({least.name}) to {most} ({most.name})"
        yield Statement(f"{chart.title}: the {label(chart.measure)} {span}.", ends)
    elif ends and (not chart.chance or ends[0].low is None):
        yield Statement(f"{chart.title}: {ends[0]}.", ends)
    elif ends and chart.chance:
        chance = Number("chance", chart.chance)
        does = "leaves out" if ends[0].differs_from(chart.chance) else "includes"
        sentence = f"{chart.title}: {ends[0]}. Its interval {does} chance, which is {chance}."
        yield Statement(sentence, [*ends, chance])
