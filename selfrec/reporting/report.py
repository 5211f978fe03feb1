"""`selfrec.report`."""

from dataclasses import dataclass
from pathlib import Path

from selfrec.core.atomic import replace_file, require_replaceable
from selfrec.core.errors import UsageError
from selfrec.core.progress import progress
from selfrec.core.spec import takes
from selfrec.core.text import html_notes, html_verdicts, tag
from selfrec.reporting.answer import answers, false_alarms
from selfrec.reporting.cautions import notes_of
from selfrec.reporting.changes import changes
from selfrec.reporting.comparison import as_result, figure_of, grid_columns, side_by_side
from selfrec.reporting.entries import Entry, Study, questions_of
from selfrec.reporting.explorer import explore
from selfrec.reporting.glossary import terms
from selfrec.reporting.page import render
from selfrec.reporting.sections import counts, sections, size_of
from selfrec.reporting.spec import ReportSpec
from selfrec.results import Result, Source
from selfrec.run import open_runs, titles

_HEAD_BYTES = 4096
_MOST_CAUTIONS = 2
"""On the first screen."""


@dataclass(frozen=True, kw_only=True)
class Report(Result):
    """Its summary holds the page's path, each model's headline, and each run's verdicts."""

    def _html_notes(self) -> list[str]:
        return []  # Each run's stand with its verdicts.

    def _html_body(self) -> list[str]:
        page = []
        for run in self.summary["runs"]:
            page += [html_verdicts(run["title"], run["verdicts"]), *html_notes(run["notes"])]
        return [*page, tag("p", f"Report: {self.summary['report']}")]


@takes(ReportSpec)
def report(spec: ReportSpec) -> Result:
    # A run that is named twice would look like its own replication.
    opened = list({run.path.resolve(): run for run in open_runs(spec.runs)}.values())
    path = free_for_report(opened[0].path / "report.html" if spec.out is None else spec.out)
    return _write([Entry.of(*named) for named in zip(opened, titles(opened), strict=True)], path)


def study_report(study: Study, out: str | Path) -> Result:
    """The page of a study, which shows its corrected verdicts in place of the saved ones."""
    path = free_for_report(out)
    return _write(study.entries, path, study)


def _write(entries: list[Entry], path: Path, study: Study | None = None) -> Report:
    detailed = [entry for entry in entries if entry.in_detail]
    found, notes = answers(entries, list(changes(entries))), notes_of(entries)
    first, source = found[0], Source.of([entry.source for entry in entries])
    teaching = study.teaching if study else None
    main = as_result("answer", list(filter(None, [figure_of(first, entries)])), source)
    # What bears on the headline stands beside it, and everything else beside its own question.
    titled = {entry.title for entry in first.entries if not entry.explanation.is_exact_null}
    own = [note for note in notes if titled & set(note.runs)]
    gravest = [note for note in own if note.question in ("", first.question)][:_MOST_CAUTIONS]
    # Any other yes on that screen has its own gravest caution beside it.
    passed = {c.question for c in first.claims if c.verdict.answer == "yes"} - {first.question}
    beside = {note.question: note for note in reversed(own) if note.question in passed}
    page = render(
        study=study,
        entries=entries,
        size=size_of(entries),
        questions=questions_of(entries),
        answers=found,
        warnings=[*false_alarms(entries), *(study.notes if study else ())],
        gravest=gravest,
        beside=beside,
        notes=[note for note in notes if note not in (*gravest, *beside.values())],
        main=teaching if teaching and teaching.drawable() and found[0].arms else main,
        terms=terms(entries),
        counts=counts(entries),
        grid=grid_columns(entries),
        compared=side_by_side(entries) if len(entries) > 1 else None,
        sections=list(sections(entries)),
        explored=[explore(entry, len(detailed)) for entry in progress("Gathering games", detailed)],
    )
    try:
        replace_file(path, page.encode())
    except UsageError as error:
        raise UsageError(f"{error} Or choose another `out`.") from None

    said = ("model", "control", "tested_on", "headline", "sure", "doubt")
    return Report(
        name="report",
        verdicts=entries[0].verdicts if len(entries) == 1 else {},
        summary={
            "report": path,
            "answers": [{key: getattr(answer, key) for key in said} for answer in found],
            "warnings": false_alarms(entries),
            "cautions": [vars(note) for note in notes],
            "runs": [{"title": e.title, "verdicts": e.verdicts, "notes": e.notes} for e in entries],
        },
        notes=list(map(str, notes)),
    )


def free_for_report(path: str | Path) -> Path:
    """The path, if writing a report there would replace nothing but another report."""

    def is_report(file: Path) -> bool:
        with file.open("rb") as page:
            return b"<title>selfrec: " in page.read(_HEAD_BYTES)

    return require_replaceable(path, is_report, "a report")
