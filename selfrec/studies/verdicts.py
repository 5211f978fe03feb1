"""A study's verdicts, corrected together by Holm's method, and the table that holds them.

- `run`, `block` and the grid's keys say which run a row is about.
- `answer` is `yes` only if `p_corrected` is at most 0.05. `reason` gives it in words.
- `metric`, `estimate`, `low`, `high` and `n` are the statistic, its interval and its groups. The
  interval is not corrected, and nor is `sensitivity`.
- `family` is `planned`, `exploratory` or `confirmation`, or blank if the plan does not test it.
  `confirmed` says whether a `yes` held on new games. A difference must have the same sign again.
- The smallest possible p is 0.0001 for a probe and 0.001 for `used`, so a family of over 500 or 50
  verdicts leaves them little chance. Probes get as many permutations as their family needs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from selfrec.core.analysis import main_questions, owners
from selfrec.core.findings import ALPHA, Verdict
from selfrec.stats.corrections import holm
from selfrec.store.study import Results
from selfrec.studies.grid import COLUMNS
from selfrec.studies.layout import Test
from selfrec.studies.registration import Family, Registration, Step
from selfrec.studies.tables import only

_CORRECTED_WITH: dict[Family, tuple[Family, ...]] = {
    "planned": ("planned",),
    # So that adding a test later is never the easier way to a yes.
    "exploratory": ("planned", "exploratory"),
    "confirmation": ("confirmation",),
    "superseded": ("superseded",),
}
_NOT_ASKED = Verdict.untested("The plan does not test it.")
_NUMBERS = ("estimate", "low", "high", "p", "p_corrected", "sensitivity")


@dataclass(frozen=True)
class CorrectedTest:
    """In its verdict, `p` and `answer` are the corrected ones."""

    key: str
    """Of its step."""
    step: Step
    test: Test
    analysis: str
    """The name of the result that gave it."""
    verdict: Verdict
    p: float | None
    """Before the study's correction."""

    def is_in_run_verdicts(self, run: str) -> bool:
        """Whether `Run.verdicts` has a place for it. A probe of another target has none."""
        kind = owners().get(self.test.verdict)
        if kind and kind.tests_runs_together():
            return run == self.test.run and self.test.verdict in main_questions()
        return kind is not None and (self.analysis == kind.name or self.step.action != kind.name)


def correct(
    registration: Registration, results: Mapping[str, Results], errors: Mapping[str, str | None]
) -> list[CorrectedTest]:
    """A test that failed, was never run or gave no p counts in its family with a p of 1."""
    current, found = registration.current_steps(), []
    for key, step in registration.steps.items():
        main = results[key].get("")
        if key not in errors:
            is_due = key in current
            cause = "It has not been run yet." if is_due else "It was taken out of the plan unrun."
        elif errors[key]:
            cause = "Its step failed."
        else:
            cause = "No stored result gives this verdict."
        for test in step.tests:
            holders = filter(None, [results[key].get(test.run), main])
            given = (r.verdicts[test.verdict] for r in holders if test.verdict in r.verdicts)
            verdict, name = next(given, Verdict.untested(cause)), main.name if main else step.action
            found.append(CorrectedTest(key, step, test, name, verdict, verdict.p))

    for family, members in _CORRECTED_WITH.items():
        keys = {key for key, step in registration.steps.items() if step.family in members}
        earlier = keys.intersection(registration.older_confirmations)
        for own, together in ((keys - earlier, keys), (earlier, earlier)):
            ps = {i: t.p for i, t in enumerate(found) if t.key in together and t.p is not None}
            size = sum(test.key in together for test in found)
            adjusted = dict(zip(ps, holm(list(ps.values()), size).tolist(), strict=True))
            for i, each in enumerate(found):
                if each.key in own and each.step.family == family:
                    verdict = _corrected(each.verdict, adjusted.get(i), size, family)
                    found[i] = replace(each, verdict=verdict)
    return [_unless_reversed(each, results) for each in found]


def _unless_reversed(each: CorrectedTest, results: Mapping[str, Results]) -> CorrectedTest:
    """`compare` is two-sided, so its second `yes` may contradict the first."""
    verdict, first = each.verdict, results.get(each.step.confirms or "", {}).get("")
    if not (first and each.step.action == "compare" and verdict.answer == "yes"):
        return each
    if (verdict.estimate or 0) * (first.verdicts[each.test.verdict].estimate or 0) > 0:
        return each
    reason = "The difference has the other sign than in the first games, so it confirms nothing."
    return replace(each, verdict=replace(verdict, answer="not_detected", reason=reason))


def _corrected(verdict: Verdict, p: float | None, size: int, family: Family) -> Verdict:
    answer, said = verdict.answer, [verdict.sentence]
    if p is None:
        if answer == "yes":
            answer, said = "not_tested", ["It gave no p-value, so it cannot be corrected."]
        said.append("It still counts in the correction.")
    elif answer == "yes" and p > ALPHA:
        answer = "not_detected"
        said = [
            "The effect does not survive the study's correction.",
            f"Alone, p would be {verdict.p:.2g}.",
        ]
        if verdict.lower_bound:
            answer = "not_tested"
            said.append("That is a lower bound, and the ideal observer might do better.")
    elif verdict.sensitivity is not None and size > 1:
        said.append("With the study's correction, an effect must be stronger still.")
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


def confirmed(
    registration: Registration, tests: Sequence[CorrectedTest]
) -> dict[tuple[str, str, str], bool]:
    """By step, run and verdict, whether a `yes` held on new games."""
    held = {}
    for each in tests:
        step, test = each.step, each.test
        if step.family == "confirmation" and step.confirms and each.p is not None:
            original = registration.steps[step.confirms].runs[step.runs.index(test.run)]
            held[step.confirms, original, test.verdict] = each.verdict.answer == "yes"
    return held


def verdict_table(registration: Registration, tests: Sequence[CorrectedTest]) -> pd.DataFrame:
    """A row for each test, and for each of a run's main verdicts that the plan does not test."""
    held = confirmed(registration, tests)
    rows: dict[str, list[dict[str, Any]]] = {key: [] for key in registration.runs}
    for each in tests:
        more = {"p": each.p, "family": each.step.family, "analysis": each.analysis}
        more["confirmed"] = held.get((each.key, each.test.run, each.test.verdict))
        rows[each.test.run].append(_row(each.test.verdict, each.verdict) | more)

    covered = {(run, t.test.verdict) for t in tests for run in (t.test.run, *t.test.also)}
    repeats, table = registration.repeated(), []
    for key, run in registration.runs.items():
        asked = main_questions([row["verdict"] for row in rows[key]])
        order = {name: place for place, name in enumerate(asked)}
        is_main = not (run.is_aside or key in repeats)
        absent = [name for name in order if is_main and (key, name) not in covered]
        own = [*rows[key], *(_row(name, _NOT_ASKED) for name in absent)]
        own.sort(key=lambda row: order.get(row["verdict"], len(order)))
        table += [run.names | row for row in own]
    frame = pd.DataFrame(table, columns=[*registration.naming_columns(), *COLUMNS], dtype=object)
    types = {"n": "Int64", "exploratory": bool, "confirmed": "boolean"}
    return frame.astype(dict.fromkeys(_NUMBERS, float) | types)


def _row(name: str, verdict: Verdict) -> dict[str, Any]:
    shown, cautions = only(vars(verdict), COLUMNS), " ".join(verdict.cautions)
    return shown | {"verdict": name, "p_corrected": verdict.p, "cautions": cautions}
