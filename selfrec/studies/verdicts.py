"""A study's verdicts, corrected together by Holm's method, and the table that holds them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from selfrec.core.analysis import analyses, main_questions
from selfrec.core.findings import ALPHA, Verdict
from selfrec.stats import holm
from selfrec.studies.layout import Test
from selfrec.studies.outcomes import Outcome
from selfrec.studies.plan import COLUMNS
from selfrec.studies.registration import Family, Registration, Step

CORRECTED_WITH: dict[Family, tuple[Family, ...]] = {
    "planned": ("planned",),
    # So that adding a test later is never the easier way to a yes.
    "exploratory": ("planned", "exploratory"),
    "confirmation": ("confirmation",),
    "superseded": ("superseded",),
}
_COUNTS = "It still counts in the correction."
_NOT_ASKED = Verdict.untested("The plan does not test it.")


@dataclass(frozen=True)
class Judged:
    """One test. In its verdict, `p` and `answer` are the corrected ones."""

    key: str
    step: Step
    test: Test
    analysis: str
    verdict: Verdict
    p: float | None
    """Before the study's correction."""


def judge(registration: Registration, outcomes: Mapping[str, Outcome | None]) -> list[Judged]:
    """A test that failed, was never run or gave no p counts in its family with a p of 1."""
    current, found = set(registration.versions[-1].steps), []
    for key, step in registration.steps.items():
        outcome = outcomes[key]
        for test in step.tests:
            verdict = (outcome and outcome.verdict(test.run, test.verdict)) or _absent(
                outcome, (step.confirms or key) in current
            )
            analysis = (outcome and outcome.name) or step.action
            found.append(Judged(key, step, test, analysis, verdict, verdict.p))

    corrected = list(found)
    for family, members in CORRECTED_WITH.items():
        size = registration.tests(*members)
        tested = {
            i: j.p for i, j in enumerate(found) if j.step.family in members and j.p is not None
        }
        adjusted = dict(zip(tested, holm(list(tested.values()), size).tolist(), strict=True))
        for i, each in enumerate(found):
            if each.step.family == family:
                verdict = _corrected(each, adjusted.get(i), size, family)
                corrected[i] = replace(each, verdict=verdict)
    return corrected


def verdict_table(registration: Registration, judged: Sequence[Judged]) -> pd.DataFrame:
    """A row for each test, and for each of a run's main verdicts that the plan does not test."""
    confirmed = dict(_confirmations(registration, judged))
    rows: dict[str, list[dict[str, Any]]] = {key: [] for key in registration.runs}
    covered = set()
    for each in judged:
        test, step = each.test, each.step
        covered |= {(run, test.verdict) for run in (test.run, *test.also)}
        more = {"p": each.p, "family": step.family, "analysis": each.analysis}
        more["confirmed"] = confirmed.get((each.key, test.run, test.verdict))
        rows[test.run].append(_row(test.verdict, each.verdict) | more)
    repeats = {run for step in registration.steps.values() if step.confirms for run in step.runs}
    order = {name: place for place, name in enumerate(main_questions())}
    table = []
    for key, run in registration.runs.items():
        absent = [name for name in order if (key, name) not in covered and key not in repeats]
        own = [*rows[key], *(_row(name, _NOT_ASKED) for name in absent)]
        own.sort(key=lambda row: order.get(row["verdict"], len(order)))
        table += [{"run": run.folder, "block": run.block, **labels(run.columns), **r} for r in own]
    return pd.DataFrame(
        table, columns=[*naming_columns(registration), *COLUMNS], dtype=object
    ).pipe(_typed)


def naming_columns(registration: Registration) -> list[str]:
    runs = registration.runs.values()
    grid = dict.fromkeys(column for run in runs for column in run.columns)
    return ["run", *["block"] * any(run.block for run in runs), *grid]


def labels(columns: Mapping[str, Any]) -> dict[str, Any]:
    """One plain value for each cell."""
    return {
        key: ", ".join(map(str, value)) if isinstance(value, list | dict) else value
        for key, value in columns.items()
    }


def is_the_runs_own(each: Judged, run: str) -> bool:
    """Whether it stands in `Run.verdicts`. That of a probe of another target does not."""
    for name, kind in analyses().items():
        if any(question.name == each.test.verdict for question in kind.questions):
            if kind.tests_runs_together():
                return run == each.test.run and each.test.verdict in main_questions()
            return each.analysis == name or each.step.action != name
    return False


def _absent(outcome: Outcome | None, is_current: bool) -> Verdict:
    if outcome:
        cause = "Its step failed." if outcome.error else "The analysis gave no such verdict."
    else:
        cause = "It has not been run yet." if is_current else "It was taken out of the plan unrun."
    return Verdict.untested(cause)


def _corrected(judged: Judged, p: float | None, size: int, family: Family) -> Verdict:
    verdict = judged.verdict
    answer, said = verdict.answer, [verdict.sentence]
    if p is None:
        said.append(_COUNTS)
    elif answer == "yes" and p > ALPHA:
        answer = "not_detected"
        said = [
            f"Alone, p would be {verdict.p:.2g}, which does not survive the study's correction."
        ]
        if verdict.lower_bound:
            answer = "not_tested"
            said.append("That is a lower bound, and the ideal observer might do better.")
    elif verdict.sensitivity is not None and size > 1:
        said.append("That is for this test alone, and the correction asks for more.")
    if family == "exploratory":
        said.append("This is exploratory: it entered the plan after games had been played.")
    if family == "superseded":
        said.append("Out of date: it used the first run's material again, so it confirms nothing.")
    return replace(
        verdict,
        out_of_date=verdict.out_of_date or family == "superseded",
        answer=answer,
        reason=" ".join(said),
        p=p,
        p_uncorrected=verdict.p_uncorrected or verdict.p,
        exploratory=verdict.exploratory or family == "exploratory",
        command=None,
    )


def _confirmations(
    registration: Registration, judged: Sequence[Judged]
) -> Iterator[tuple[tuple[str, str, str], bool]]:
    """For each test that was repeated on new games, whether it said yes again."""
    for each in judged:
        step = each.step
        if step.family == "confirmation" and step.confirms and each.p is not None:
            run = registration.steps[step.confirms].runs[step.runs.index(each.test.run)]
            yield (step.confirms, run, each.test.verdict), each.verdict.answer == "yes"


def _row(name: str, verdict: Verdict) -> dict[str, Any]:
    shown = {key: value for key, value in vars(verdict).items() if key in COLUMNS}
    cautions = " ".join(verdict.cautions)
    return shown | {"verdict": name, "p_corrected": verdict.p, "cautions": cautions}


def _typed(table: pd.DataFrame) -> pd.DataFrame:
    numbers = dict.fromkeys(("estimate", "low", "high", "p", "p_corrected", "sensitivity"), float)
    return table.astype(numbers | {"n": "Int64", "exploratory": bool, "confirmed": "boolean"})
