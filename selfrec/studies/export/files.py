"""What a study leaves for its paper: the table, the methods, the report, figures and the bundle."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from selfrec.analyses.probe.spec import MOST_PERMUTATIONS
from selfrec.core.findings import ALPHA, Verdict
from selfrec.core.source import Source
from selfrec.core.text import visible
from selfrec.reporting.comparison import across
from selfrec.reporting.report import free_for_report, study_report
from selfrec.reporting.study import Study, StudyRun
from selfrec.results import Result, safe_csv
from selfrec.run import Run
from selfrec.studies.export.bundle import pack
from selfrec.studies.export.latex import escape, latex_table
from selfrec.studies.export.methods import methods
from selfrec.studies.layout import analysis_of, slug
from selfrec.studies.outcomes import Outcome, Outcomes, save_figures
from selfrec.studies.plan import Plan
from selfrec.studies.registration import Registration
from selfrec.studies.verdicts import (
    Judged,
    is_the_runs_own,
    judge,
    labels,
    naming_columns,
    verdict_table,
)
from selfrec.studies.written import Written

_WRITTEN = ("verdicts.csv", "verdicts.tex", "methods.txt", "methods.tex", "bundle.zip")


def require_free(folder: Path) -> None:
    """Refuse, before any work, a folder in which the study would replace a user's file."""
    free_for_report(folder / "report.html")
    for name in _WRITTEN:
        Written(folder).require_free(folder / name)


def plan_notes(plan: Plan, registration: Registration) -> Iterator[str]:
    """What can be said before any result."""
    steps = registration.steps
    if added := sum(step.family == "exploratory" for step in steps.values()):
        yield (
            f"Steps that entered the plan after games had been played: {added}. Their verdicts "
            f"({registration.tests('exploratory')}) are exploratory. To test them as "
            "planned, add [confirm], or use new seeds in a new folder."
        )
    current = set(registration.versions[-1].steps)
    if dropped := sum(len(s.tests) for k, s in steps.items() if (s.confirms or k) not in current):
        yield (
            f"Verdicts of an earlier plan that this one changes or leaves out: {dropped}. They "
            "stay in the table and in the correction."
        )
    size = registration.tests("planned", "exploratory")
    for action, permuted in {s.action: bool(s.permutations) for s in steps.values()}.items():
        analysis = analysis_of(action)
        limits = [question.least_p for question in analysis.questions] if analysis else []
        least = 1 / (MOST_PERMUTATIONS + 1) if permuted else max(limits, default=0)
        if least * size > ALPHA:
            yield (
                f"[{action}] gives no p below {least:g}, and Holm's correction for {size:,} "
                f"verdicts starts at {ALPHA / size:.2g}. It can say yes only if all but "
                f"{round(ALPHA / least)} verdicts do. Test fewer in one plan."
            )
    if plan.confirmation and any(cell.confirm and not cell.has_new_games for cell in plan.cells):
        yield (
            "[confirm] leaves out the runs of [read] and of Lineup, as a file has no new texts. "
            "Give other texts a block of their own."
        )


@dataclass(frozen=True)
class Publication:
    folder: Path
    plan: Plan
    registration: Registration

    @cached_property
    def outcomes(self) -> dict[str, Outcome | None]:
        return {key: Outcomes(self.folder).get(key) for key in self.registration.steps}

    @cached_property
    def judged(self) -> list[Judged]:
        return judge(self.registration, self.outcomes)

    @cached_property
    def table(self) -> pd.DataFrame:
        return verdict_table(self.registration, self.judged)

    @cached_property
    def failures(self) -> pd.DataFrame:
        """Of the plan as it now stands."""
        current = set(self.registration.versions[-1].steps)
        rows = [
            (step.label, outcome.error)
            for key, step in self.registration.steps.items()
            if (step.confirms or key) in current
            and (outcome := self.outcomes[key])
            and outcome.error
        ]
        return pd.DataFrame(rows, columns=["step", "error"])

    @cached_property
    def notes(self) -> list[str]:
        notes = [*plan_notes(self.plan, self.registration), *self.registration.unconfirmed]
        if len(self.failures):
            step, error = self.failures.iloc[0]
            notes[:0] = [
                f"Steps that failed: {len(self.failures)}. Their verdicts count in the correction, "
                f"and the same command tries them again. The first, {step}: {error}"
            ]
        return notes

    def result(self, **summary: Any) -> Result:
        cautioned = self.table["run"][self.table["cautions"] != ""].nunique()
        look = f"Runs with cautions: {cautioned}. Read them in the report, or under `cautions`."
        return Result(
            name="study",
            tables={"verdicts": self.table, "failures": self.failures},
            summary={"plan_hash": self.plan.hash, "failed": len(self.failures), **summary},
            notes=[*self.notes, *[look] * bool(cautioned)],
        )

    def write(self) -> tuple[Result, Result]:
        """The study's result, and its report. The tables come first, as they need no run."""
        paragraph = visible(self._without_paths(self._methods))
        portable, written = self._portable(self.table), Written(self.folder)
        names = naming_columns(self.registration)
        # The grid says more than a folder's name, where it tells the runs apart.
        if not portable.drop_duplicates("run").duplicated(names[1:] or None).any():
            names = names[1:] or names
        comment = f"selfrec {version('selfrec')}, plan {self.registration.versions[0].sha256[:12]}."
        texts = {
            "verdicts.csv": safe_csv(portable),
            "verdicts.tex": latex_table(portable, names, comment),
            "methods.txt": f"{paragraph}\n",
            "methods.tex": f"{escape(paragraph)}\n",
        }
        for name, text in texts.items():
            written.write(self.folder / name, text.encode())
        bundle = self.folder / "bundle.zip"
        written.write(bundle, pack(self.folder, self.registration, texts | self._requirements()))
        for key, step in self.registration.steps.items():
            Outcomes(self.folder).draw(key, step, self.plan.options.figures)

        summary = {"folder": self.folder, "bundle": bundle, "methods": paragraph}
        if not (study := self._study(paragraph)).runs:
            return self.result(**summary), Result(name="report")
        compared = across(study)
        for chart in compared.drawable():
            stem = self.folder / "figures" / f"study-{slug([chart])}"
            paths = [Path(f"{stem}.{kind}") for kind in self.plan.options.figures]
            save_figures(compared, chart, paths, written)
        with written.replacing(page := self.folder / "report.html"):
            report = study_report(study, out=page)
        result = self.result(**summary, report=report.summary["report"])
        result.tables.update({k: v for k, v in compared.tables.items() if k not in result.tables})
        result.charts.extend(chart for chart in compared.charts if chart.table != "verdicts")
        return result, report

    @property
    def _methods(self) -> str:
        return methods(self.registration, self.outcomes, self.judged)

    def _portable(self, table: pd.DataFrame) -> pd.DataFrame:
        paths = [*self.registration.paths, str(self.folder.resolve())]
        paths += [
            str((self.folder / name).resolve()) for name in self.registration.organisms.values()
        ]
        for is_whole in (True, False):
            alike = (path for path in paths if Path(path).is_absolute() == is_whole)
            table = Source(paths=tuple(dict.fromkeys(alike))).without_paths(table)
        return table

    def _without_paths(self, text: str) -> str:
        return self._portable(pd.DataFrame({"text": [text]})).iloc[0, 0]

    def _requirements(self) -> dict[str, str]:
        used = (outcome.facts.get("versions", {}) for outcome in self.outcomes.values() if outcome)
        versions = {name: number for each in used for name, number in each.items()}
        # A local label, such as +cpu, is on no index.
        lines = (f"{name}=={number.partition('+')[0]}\n" for name, number in versions.items())
        return {"requirements.txt": visible("".join(lines))}

    def _study(self, paragraph: str) -> Study:
        """Where a run has a verdict from two plans, the page gives that of the current one."""
        registration, current = self.registration, set(self.registration.versions[-1].steps)
        own: dict[str, dict[str, Verdict]] = defaultdict(dict)
        others: dict[str, dict[tuple[str, str], Verdict]] = defaultdict(dict)
        for each in sorted(self.judged, key=lambda each: each.key in current):
            for run in (each.test.run, *each.test.also):
                if is_the_runs_own(each, run):
                    own[run][each.test.verdict] = each.verdict
                else:
                    others[run][each.analysis, each.test.verdict] = each.verdict
        made = {
            step.runs[0]
            for key, step in registration.steps.items()
            if not analysis_of(step.action) and (done := self.outcomes[key]) and not done.error
            if done.is_of(self.folder / registration.runs[step.runs[0]].folder)
        }
        about = {cell.block: cell.about for cell in self.plan.cells}
        runs = [
            StudyRun(
                Run(self.folder / run.folder),
                title=run.folder,
                grid=labels(run.columns),
                verdicts=own[key],
                others=others[key],
                about=about.get(run.block, ""),
            )
            for key, run in registration.runs.items()
            if key in made
        ]
        planned = registration.tests("planned")
        return Study(
            title=self.plan.options.title or "A study",
            runs=runs,
            correction=f"The {planned} planned verdicts are corrected together, by Holm's method.",
            command="unzip bundle.zip -d bundle && selfrec study bundle/plan.toml --out repeat",
            methods=paragraph,
            notes=[self._without_paths(note) for note in self.notes],
        )
