"""Writing a study's tables, figures, methods, report and bundle from its stored results."""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from selfrec.analyses.behaviour import AVAILABLE
from selfrec.analyses.probe.spec import MOST_PERMUTATIONS
from selfrec.core.analysis import analysis_of
from selfrec.core.atomic import replace_file
from selfrec.core.errors import UsageError, warn
from selfrec.core.findings import ALPHA, Verdict
from selfrec.core.seeds import digest
from selfrec.core.text import listed, visible
from selfrec.plots.arrangement import UnusedLabels
from selfrec.reporting.comparison import across
from selfrec.reporting.entries import Study, StudyRun
from selfrec.reporting.report import free_for_report, study_report
from selfrec.results import PER_TOKEN, Result, Source, safe_csv
from selfrec.run import Run, titles
from selfrec.store.study import Results, StudyStore
from selfrec.studies.export.bundle import commands_to_repeat, pack
from selfrec.studies.export.latex import escape, latex_table
from selfrec.studies.export.methods import methods
from selfrec.studies.export.teaching import before_and_after
from selfrec.studies.layout import slug
from selfrec.studies.plan import Plan
from selfrec.studies.registration import Registration
from selfrec.studies.tables import as_given, without
from selfrec.studies.verdicts import CorrectedTest, correct, verdict_table

_OF_TEACHING = {"teaching.csv": "teaching", "curve.csv": "curve"}


def require_free(store: StudyStore, plan: Plan) -> None:
    """Refuse, before any work, a folder in which the study would replace a user's file."""
    free_for_report(store.folder / "report.html")
    names = ["verdicts.csv", "verdicts.tex", "methods.txt", "methods.tex", "bundle.zip"]
    for name in names + [*_OF_TEACHING] * any(point.teach is not None for point in plan.points):
        store.require_free(store.folder / name)


def remove_relabelled_figures(store: StudyStore, plan: Plan) -> None:
    """If the plan's labels have changed. The figures are then drawn again."""
    held, labels = store.hidden / "labels.json", json.dumps(plan.options.labels).encode()
    if labels != (held.read_bytes() if held.is_file() else b"{}"):
        for kind in plan.options.figures:
            for path in store.folder.glob(f"figures/**/*.{kind}"):
                store.remove(path)
        replace_file(held, labels)


def plan_notes(plan: Plan, registration: Registration) -> Iterator[str]:
    """What can be said before any result."""
    steps, current = registration.steps, registration.current_steps()
    if added := sum(step.family == "exploratory" for step in steps.values()):
        yield (
            f"Steps that entered the plan after games had been played: {added}. Their verdicts "
            f"({registration.tests('exploratory')}) are exploratory. To test them as "
            "planned, add [confirm], or use new seeds in a new folder."
        )
    if dropped := sum(len(step.tests) for key, step in steps.items() if key not in current):
        yield (
            f"Verdicts of an earlier plan that this one changes or leaves out: {dropped}. They "
            "stay in the table and in the correction."
        )
    size = registration.tests("planned", "exploratory")
    for action, permuted in {s.action: bool(s.permutations) for s in steps.values()}.items():
        limits = [question.least_p for question in analysis_of(action).questions]
        least = 1 / (MOST_PERMUTATIONS + 1) if permuted else max(limits, default=0)
        if least * size > ALPHA:
            yield (
                f"[{action}] gives no p below {least:g}, and Holm's correction for {size:,} "
                f"verdicts starts at {ALPHA / size:.2g}. It can say yes only if all but "
                f"{round(ALPHA / least)} verdicts do. Test fewer in one plan."
            )
    if plan.confirmation and any(p.confirm and not p.has_new_games for p in plan.points):
        yield (
            "[confirm] leaves out the runs of [read] and of Lineup, as a file has no new texts. "
            "Give other texts a block of their own."
        )


@dataclass(frozen=True)
class Export:
    """Its properties are cached, so make a new one after more steps are done."""

    store: StudyStore
    plan: Plan
    registration: Registration

    @cached_property
    def results(self) -> dict[str, Results]:
        return {key: self.store.results(key) for key in self.registration.steps}

    @cached_property
    def errors(self) -> dict[str, str | None]:
        """For each step that has ended, why it failed, or None."""
        records = {key: self.store.record(key) for key in self.registration.steps}
        return {key: record.error for key, record in records.items() if record}

    @cached_property
    def runs(self) -> dict[str, Run]:
        """By key, the runs that are still as the study made them."""
        made = [(key, s.runs[0]) for key, s in self.registration.steps.items() if s.makes_run]
        entries = self.registration.runs
        return self.open(
            run
            for key, run in made
            if self.store.holds_run(key, entries[run].folder, entries[run].games)
        )

    @cached_property
    def tests(self) -> list[CorrectedTest]:
        return correct(self.registration, self.results, self.errors)

    @cached_property
    def table(self) -> pd.DataFrame:
        return verdict_table(self.registration, self.tests)

    @cached_property
    def source(self) -> Source:
        """With every local path that an exported file must not give whole."""
        trained = *self.registration.organisms.values(), *self.registration.adapters.values()
        folders = (str((self.store.folder / name).resolve()) for name in ("", *trained))
        return Source(f"{self.plan.title}.", (*self.registration.paths, *folders))

    @cached_property
    def teaching(self) -> Result:
        return before_and_after(self.registration, self.runs, self.results, self.tests, self.source)

    @cached_property
    def failures(self) -> pd.DataFrame:
        """Of the current plan."""
        steps, current = self.registration.steps, self.registration.current_steps()
        rows = [(steps[k].label, why) for k, why in self.errors.items() if why and k in current]
        return pd.DataFrame(rows, columns=["step", "error"])

    @cached_property
    def notes(self) -> list[str]:
        notes = [*plan_notes(self.plan, self.registration), *self.registration.unconfirmed]
        for key, folder in self.registration.adapters.items():  # Such as a large drift.
            notes += [f"{folder}: {n}" for each in self.results[key].values() for n in each.notes]
        if len(self.failures):
            step, error = self.failures.iloc[0]
            notes[:0] = [
                f"Steps that failed: {len(self.failures)}. Their verdicts count in the correction, "
                f"and the same command tries them again. The first, {step}: {error}"
            ]
        return notes

    def open(self, keys: Iterable[str]) -> dict[str, Run]:
        """Those of these runs that can be opened."""
        runs = {}
        for key in keys:
            with suppress(UsageError):
                runs[key] = Run(self.folder_of(key))
        return runs

    def folder_of(self, run: str) -> Path:
        return self.store.folder / self.registration.runs[run].folder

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
        """Write every file. Returns the study's result, and its report."""
        store, registration = self.store, self.registration
        paragraph = methods(registration, self.runs, self.results, self.tests)
        paragraph = visible(self.source.shorten(paragraph))
        table, names = self.source.without_paths(self.table), registration.naming_columns()
        # The grid says more than a folder's name, where it tells the runs apart.
        if not table.drop_duplicates("run").duplicated(names[1:] or None).any():
            names = names[1:] or names
        comment = f"selfrec {version('selfrec')}, plan {registration.versions[0].sha256[:12]}."
        texts = {
            "verdicts.csv": safe_csv(table),
            "verdicts.tex": latex_table(table, names, comment),
            "methods.txt": f"{paragraph}\n",
            "methods.tex": f"{escape(paragraph)}\n",
        }
        taught = self.teaching
        texts |= {file: taught.to_csv(t) for file, t in _OF_TEACHING.items() if t in taught.tables}
        for name, text in texts.items():
            store.write(store.folder / name, text.encode())
        bundle = store.folder / "bundle.zip"
        store.write(bundle, pack(store, registration, self.runs.values(), texts))
        for key in registration.steps:
            self.draw(key)

        summary = {"folder": store.folder, "bundle": bundle, "methods": paragraph}
        if not (study := self._for_report(paragraph)).runs:
            return self.result(**summary), Result(name="report")
        compared = across(study)
        for each in (taught, compared):
            for chart in each.drawable():
                self._save_figures(each, chart, self._figures("study", chart))
        if unused := [
            old for old in self.plan.options.labels if not self._mark_of_use(old).exists()
        ]:
            warn(
                f"No figure has the words {listed(list(map(repr, unused)))}, so [labels] changed "
                "nothing for them. A label must match whole words, as a figure spells them."
            )
        with store.replacing(page := store.folder / "report.html"):
            report = study_report(study, out=page)
        named = {each.run.path.name: each.title for each in study.runs}
        result = self.result(**summary, **without(report.summary, ["runs"]), titles=named)
        result.tables.update(taught.tables)
        result.charts.extend(taught.charts)
        result.tables.update({k: v for k, v in compared.tables.items() if k not in result.tables})
        result.charts.extend(chart for chart in compared.charts if chart.table != "verdicts")
        return result, report

    def write_tables(self, label: str, result: Result) -> None:
        """Write a new result's tables, and remove the figures of the one that it replaces."""
        for name, table in result.tables.items():
            if not name.startswith(PER_TOKEN):
                path = self.store.folder / "tables" / f"{label}-{slug([name])}.csv"
                self.store.write(path, safe_csv(self.source.without_paths(table)).encode())
        for chart in result.drawable():
            for path in self._figures(label, chart, ("pdf", "png", "svg")):
                self.store.remove(path)

    def draw(self, key: str) -> None:
        """Draw those of a step's figures that are not there yet."""
        if not self.plan.options.figures:
            return
        step, labels = self.registration.steps[key], self.registration.labels(key)
        for part, result in self.store.results(key, with_tables=True).items():
            paths = {chart: self._figures(labels[part], chart) for chart in result.drawable()}
            if all(path.exists() for each in paths.values() for path in each):
                continue
            runs = [part] if part else step.runs[:1] if result.game_ids else step.runs
            source = Source.of([run.source for run in self.open(runs).values()])
            name = source.name + " Exploratory." * (step.family == "exploratory")
            result = replace(result, source=replace(source, name=name))
            for chart, each in paths.items():
                self._save_figures(result, chart, [path for path in each if not path.exists()])

    def _figures(self, label: str, chart: str, formats: Iterable[str] = ()) -> list[Path]:
        stem = self.store.folder / "figures" / f"{label}-{slug([chart])}"
        return [Path(f"{stem}.{kind}") for kind in formats or self.plan.options.figures]

    def _save_figures(self, result: Result, chart: str, paths: list[Path]) -> None:
        """A figure that cannot be drawn, such as one of too many rows, must not cost a result."""
        for path in paths:
            try:
                self.store.require_free(path)
                with self.store.replacing(path), self._noting_labels():
                    result.save_figure(path, chart, labels=self.plan.options.labels)
            except UsageError as error:
                warn(f"{path} was not drawn. {error}")

    @contextmanager
    def _noting_labels(self) -> Iterator[None]:
        """A plan's labels are for all its figures, so each may leave some unused."""
        with warnings.catch_warnings(record=True, action="always", category=UnusedLabels) as said:
            yield
        unused = {old for each in said for old in getattr(each.message, "labels", ())}
        for old in self.plan.options.labels.keys() - unused:
            replace_file(self._mark_of_use(old), b"")

    def _mark_of_use(self, label: str) -> Path:
        """On disk, since another shard or an earlier call may have drawn the figure."""
        return self.store.hidden / "labels" / digest(label)

    def _for_report(self, paragraph: str) -> Study:
        """Where a run has a verdict from two plans, the page gives that of the current one."""
        registration, current = self.registration, self.registration.current_steps()
        own: dict[str, dict[str, Verdict]] = defaultdict(dict)
        others: dict[str, dict[tuple[str, str], Verdict]] = defaultdict(dict)
        differences: dict[str, list[Verdict]] = defaultdict(list)
        for each in sorted(self.tests, key=lambda each: each.key in current):
            if each.step.action == "compare" and each.key in current:
                differences[each.test.run].append(each.verdict)
            for run in (each.test.run, *each.test.also):
                if each.is_in_run_verdicts(run):
                    own[run][each.test.verdict] = each.verdict
                else:
                    others[run][each.analysis, each.test.verdict] = each.verdict
        for key, entry in registration.runs.items():
            before = own[entry.arm.before] if entry.arm and not entry.is_aside else {}
            if shared := before.get(AVAILABLE.name):
                own[key].setdefault(AVAILABLE.name, shared)  # It read the same games.
        about = {point.block: point.about for point in self.plan.points}
        shown = {
            key: entry
            for key, entry in registration.runs.items()
            if key in self.runs and (own[key] or not entry.is_aside)
        }
        named: dict[str, str] = {}
        repeated = registration.repeated()
        for ending, is_repeat in (("", False), (", on new games", True)):
            keys = [key for key in shown if (key in repeated) == is_repeat]
            given = titles([self.runs[key] for key in keys])
            named |= {key: title + ending for key, title in zip(keys, given, strict=True)}
        runs = [
            StudyRun(
                self.runs[key],
                named[key],
                as_given(entry.grid),
                own[key],
                others[key],
                about.get(entry.block, ""),
                confirms=named.get(repeated.get(key, ""), ""),
                before=named.get(entry.arm.before, "") if entry.arm and entry.arm.by else "",
                differences=differences[key],
            )
            for key, entry in shown.items()
        ]
        planned = self.registration.tests("planned")
        return Study(
            title=self.plan.title,
            runs=runs,
            correction=f"The {planned} planned verdicts are corrected together, by Holm's method.",
            command=commands_to_repeat(self.store, self.registration),
            methods=paragraph,
            notes=[self.source.shorten(note) for note in self.notes],
            teaching=self.teaching if self.teaching.tables else None,
        )
