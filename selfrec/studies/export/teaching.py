"""What a study that taught leads with: a row for each arm, and the curve over checkpoints."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd

from selfrec import stats
from selfrec.analyses.behaviour import AVAILABLE
from selfrec.analyses.behaviour.says import answers_of
from selfrec.core.analysis import owners
from selfrec.core.findings import Chart, Verdict
from selfrec.core.messages import TIED_LEANS
from selfrec.core.summary import Figure
from selfrec.core.text import flat, label
from selfrec.reporting.comparison import as_result
from selfrec.results import Result, Source
from selfrec.run import Run
from selfrec.store.study import Results
from selfrec.studies.registration import Registration, RunEntry, Step
from selfrec.studies.tables import as_given
from selfrec.studies.verdicts import CorrectedTest, confirmed

_STATISTIC = ["metric", "estimate", "low", "high"]
_CAPTION = "Step 0 is the base model. The curve is uncorrected, and no test."
_CONFIRMED = {True: "confirmed", False: "not confirmed", None: ""}
_KEY = {
    "arm": "The answers are corrected together, and the intervals are not.",
    "placebo": "The placebo was taught shuffled answers.",
    "peer": "The peer is another model that was taught the same answers. If it does as well, what "
    "was learnt is not about the model itself.",
    "differs": "Differs tests after against before, and each control against after.",
    "drift": "Drift is the KL divergence from the base model on ordinary text, in nats a token.",
}


def before_and_after(
    registration: Registration,
    runs: Mapping[str, Run],
    results: Mapping[str, Results],
    tests: Sequence[CorrectedTest],
    source: Source,
) -> Result:
    """The tables `teaching` and `curve`, and a chart for each verdict. Empty if none is taught."""
    repeats = registration.repeated()
    arms = {key: run for key, run in registration.runs.items() if run.arm and key not in repeats}
    if not arms:
        return Result(name="teaching")
    table = _table(registration, arms, runs, results, tests)
    curve = pd.DataFrame(_curve(registration, arms, results))
    tables = {"teaching": table}
    drawn = as_result("teaching", list(_figures(curve)) if len(curve) else [], source)
    tables |= {"curve": curve, **drawn.tables} if len(curve) else {}
    notes = [said for word, said in _KEY.items() if word in {*table.columns, *table["arm"]}]
    tables = {name: source.without_paths(rows) for name, rows in tables.items()}
    return replace(drawn, tables=tables, notes=notes)


def _table(
    registration: Registration,
    arms: Mapping[str, RunEntry],
    runs: Mapping[str, Run],
    results: Mapping[str, Results],
    tests: Sequence[CorrectedTest],
) -> pd.DataFrame:
    held = confirmed(registration, tests)
    answers: dict[str, dict[str, str]] = defaultdict(dict)
    spoken: dict[str, Verdict] = {}
    for each in (each for each in tests if each.test.run in arms):
        run, name = each.test.run, each.test.verdict
        again = _CONFIRMED[held.get((each.key, run, name))]
        marks = ", ".join(filter(None, ["exploratory" * each.verdict.exploratory, again]))
        answers[run][_column(name, each.step)] = each.verdict.answer + f" ({marks})" * bool(marks)
        if each.step.action == "behaviour":
            spoken.setdefault(run, each.verdict)

    rows, drifts, names = [], [], registration.naming_columns()
    order = {key: place for place, key in enumerate(arms)}
    shown = ((key, run, run.arm) for key, run in arms.items() if run.arm and not run.is_aside)
    for key, entry, arm in sorted(shown, key=lambda each: order.get(each[2].before, 0)):
        said = spoken.get(key) or Verdict.untested("")
        is_tested = said.answer != "not_tested"
        row = {name: entry.names.get(name) for name in names}
        row["accuracy"] = _accuracy(said, runs[key]) if is_tested and key in runs else None
        row |= {name: getattr(said, name) if is_tested else None for name in _STATISTIC}
        rows.append(row | answers[key])
        taught = results[arm.by].get("") if arm.by else None
        drifts.append(taught.summary["drift"] if taught else None)
    table = pd.DataFrame(rows, dtype=object).assign(drift=drifts)
    return table.astype(dict.fromkeys(["accuracy", *_STATISTIC[1:], "drift"], float))


def _accuracy(verdict: Verdict, run: Run) -> float | None:
    """How often the likelier answer is right. Unlike the AUC, it suffers from any habit."""
    if "accuracy" in verdict.details:  # Among all the options, where there are more than two.
        return verdict.details["accuracy"]
    if (answers := answers_of(run.held_out)).empty:
        return None
    toward_truth = answers["lean"] * np.where(answers["is_first"], 1, -1)
    return float(stats.correct(toward_truth, TIED_LEANS).mean())


def _column(verdict: str, step: Step) -> str:
    """A run's second probe, say, is told from its first as their figures are."""
    name = PurePath(step.label).name
    return verdict if name == step.action else f"{verdict} ({name})"


def _curve(
    registration: Registration, arms: Mapping[str, RunEntry], results: Mapping[str, Results]
) -> Iterator[dict[str, Any]]:
    """Each verdict's statistic at each step of training. It gives no answers, as it is no test."""
    found: dict[str, dict[str, Verdict]] = defaultdict(dict)
    for key, step in registration.steps.items():
        tested = {test.verdict for test in step.tests}
        for name, verdict in results[key].get("", Result(name="")).verdicts.items():
            if len(step.runs) == 1 and (name in tested or registration.runs[step.runs[0]].is_aside):
                found[step.runs[0]].setdefault(_column(name, step), verdict)
    lines: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for key, run in arms.items():
        if run.arm and run.arm.name in ("after", "checkpoint"):
            lines[run.arm.before, run.arm.by] |= {0: run.arm.before, run.arm.step: key}
    grid = [name for name in registration.naming_columns() if name != "arm"]
    for points in (each for each in lines.values() if len(each) > 2):
        after = registration.runs[points[max(points)]]
        names = {name: after.names.get(name) for name in grid}
        # What is about the model comes first, and the spoken answer leads that.
        for name in sorted(found[points[max(points)]], key=lambda name: name == AVAILABLE.name):
            for steps, key in sorted(points.items()):
                if (measured := found[key].get(name)) and measured.answer != "not_tested":
                    statistic = {column: getattr(measured, column) for column in _STATISTIC}
                    yield names | {"verdict": name, "step": steps} | statistic


def _figures(curve: pd.DataFrame) -> Iterator[Figure]:
    """A line for each way of teaching, and a panel for each condition of the tests."""
    grid = curve.columns.drop(["run", "verdict", "step", *_STATISTIC])
    varying = [column for column in grid if curve[column].map(str).nunique() > 1]
    taught = [column for column in varying if column.startswith("teach.")] or varying
    for name, columns in (("line", taught), ("panel", [c for c in varying if c not in taught])):
        cells = curve[columns].to_dict("index").values()
        curve = curve.assign(**{name: [flat(_filled(each)) for each in cells] if columns else ""})
    if curve.duplicated(["verdict", "step", "line", "panel"]).any():  # After an amendment.
        curve = curve.assign(line=curve["run"])
    asked = {q.name: q for kind in owners().values() for q in kind.questions}
    for name, rows in curve.groupby("verdict", sort=False):
        question, metrics = asked.get(str(name).partition(" ")[0]), rows["metric"].unique()
        y = metrics[0] if len(metrics) == 1 and metrics[0] else "estimate"
        color, facet = (c if rows[c].nunique() > 1 else None for c in ("line", "panel"))
        title = f"{question.short if question else label(name)} At each step of teaching"
        chart = Chart(title, "line", f"curve_{name}", "step", y, color, facet, caption=_CAPTION)
        chart = replace(chart, chance=question.chance if question else None)
        yield chart, rows.rename(columns={"estimate": y})


def _filled(cells: Mapping[Any, Any]) -> dict[str, Any]:
    return {key.removeprefix("teach."): v for key, v in as_given(cells).items() if flat(v)}
