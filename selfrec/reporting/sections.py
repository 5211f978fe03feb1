"""The body of the report: a section for each analysis, which opens with what it found."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from selfrec.core.analysis import Analysis, analyses, analysis_of, owners
from selfrec.core.errors import UsageError
from selfrec.core.findings import Question, Verdict
from selfrec.core.seeds import digest
from selfrec.core.summary import Statement
from selfrec.core.text import counted, heading, listed
from selfrec.reporting.answer import words_of
from selfrec.reporting.entries import Entry, openings, questions_of
from selfrec.reporting.statements import describe, of_verdict, statements_of
from selfrec.results import Result, Source, jsonable
from selfrec.run import titles

_ANSWERS = ("yes", "not_detected", "not_tested")


@dataclass(frozen=True)
class Part:
    title: str
    statements: Sequence[Statement] = ()
    result: Result | None = None
    """Its notes are those that stand nowhere else on the page."""
    entries: Sequence[Entry] = ()


class Finding(NamedTuple):
    question: Question
    run: str
    """Where the verdict is from, unless there is only one run."""
    verdict: Verdict
    elsewhere: str
    """The answers of the other runs."""
    of_a_control: bool


@dataclass(frozen=True)
class Section:
    name: str
    title: str
    introduction: str
    findings: list[Finding]
    parts: list[Part]

    @property
    def lead(self) -> Part:
        """The part whose sentences and first figure are not folded away."""

        def rank(part: Part) -> tuple[bool, ...]:
            result, first = part.result, min(map(_standing, part.entries), default=(False, False))
            return (
                not result,
                bool(result and result.stale),
                *first,
                bool(result and result.variant),
            )

        return min(self.parts, key=rank)


def sections(entries: Sequence[Entry]) -> Iterator[Section]:
    told = openings(note for entry in entries for note in entry.notes)
    holders: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for i, entry in enumerate(entries):
        for name, result in sorted(entry.analyses.items()):
            kind = analysis_of(result.analysis)
            is_shared = result.tables and (kind is Analysis or not kind.takes_one_run())
            holders[name, _fingerprint(result) if is_shared else str(i)].append(entry)
    parts = {name: list(_of_the_games(kind, entries, told)) for name, kind in analyses().items()}
    for (name, _), held in holders.items():
        part = _part(name, held, told, is_alone=len(entries) == 1)
        parts.setdefault(held[0].analyses[name].analysis, []).append(part)
    for name, found in parts.items():
        kind = analysis_of(name)
        findings = [f for question in kind.questions for f in _finding(question, entries, found)]
        if found or findings:
            whose = [entry for part in found for entry in part.entries]
            is_aside = (
                whose and all(e.control for e in whose) and not all(e.control for e in entries)
            )
            title = (kind.title or heading(name)) + " (controls only)" * bool(is_aside)
            yield Section(
                f"analysis-{name}", title, kind.introduction, findings, found or [Part("")]
            )


def _standing(entry: Entry) -> tuple[bool, bool]:
    """A real model's runs come before a control's, and an exact null after the others."""
    return bool(entry.control), entry.explanation.is_exact_null


def named(title: str, entry: Entry) -> str:
    """So that a control's result is never taken for that of the model."""
    kind = "a control" if entry.control else "an exact null" * entry.explanation.is_exact_null
    return f"{title}, {kind}" if title and kind else title


def _tests(question: Question, entries: Sequence[Entry]) -> list[tuple[Entry, Verdict]]:
    """A test of the text alone is given by every reading of the games, and counts once."""
    found: dict[object, tuple[Entry, Verdict]] = {}
    for entry in entries:
        if (verdict := entry.verdict(question.name)).answer != "not_tested":
            of_games = frozenset(entry.plays), verdict.estimate
            found.setdefault(
                entry.title if words_of(question).headline else of_games, (entry, verdict)
            )
    return list(found.values())


def _finding(
    question: Question, entries: Sequence[Entry], parts: Sequence[Part]
) -> Iterator[Finding]:
    if question.overview and not any(question.name in entry.shared for entry in entries):
        tests, owner = _tests(question, entries), owners()[question.name].name
        # Why a real model could not be tested matters more than what a control gave.
        tried = (e for e in entries if owner in e.current and not any(_standing(e)))
        tests += [(e, v) for e in tried if (v := e.verdict(question.name)).answer == "not_tested"]
        found = [(e.title * (len(entries) > 1), e, v) for e, v in tests]
    else:  # One result may be saved with several runs.
        found = [
            (part.title, part.entries[0], result.verdicts[question.name])
            for part in parts
            if (result := part.result) and not (result.stale or result.variant)
            if question.name in result.verdicts and part.entries
        ]
    found.sort(key=lambda each: (*_standing(each[1]), _ANSWERS.index(each[2].answer)))
    for title, entry, verdict in found[:1]:
        passed = defaultdict(list)
        for _, other, each in (each for each in found[1:] if each[2].answer != "not_tested"):
            is_control, is_null = _standing(other)
            kind = "exact null" if is_null else "control run" if is_control else "other run"
            passed[kind].append(each.answer == "yes")
        others = [f"{sum(own)} of {counted(len(own), kind)}" for kind, own in passed.items()]
        elsewhere = f"Elsewhere it is a yes in {listed(others)}." * bool(others)
        yield Finding(question, named(title, entry), verdict, elsewhere, bool(entry.control))


def _fingerprint(result: Result) -> str:
    answers = [(v.answer, v.exploratory) for v in result.verdicts.values()]
    return digest(jsonable([result.to_frame().to_dict("list"), answers, result.stale]))


def _part(name: str, held: Sequence[Entry], told: tuple[str, ...], is_alone: bool) -> Part:
    result = held[0].analyses[name]
    models = list(dict.fromkeys(entry.model for entry in held))
    whose = listed(models if models[1:] else [entry.title for entry in held], separator="; ")
    words = [] if is_alone else [whose]
    words += [f"{heading(result.analysis)} ({result.variant})"] if result.variant else []
    notes = [note for note in result.notes if not any(each in note for each in told)]
    if result.variant and result.verdicts:
        notes.append("These verdicts belong to this analysis alone. They are not the run's.")
    source = Source.of([entry.source for entry in held])
    source = replace(source, name=f"{whose} ({source.name[:-1]})." if held[1:] else source.name)
    shown = replace(result, notes=notes, source=source)
    return Part(": ".join(words), statements_of(result), shown, held)


def _of_the_games(
    kind: type[Analysis], entries: Sequence[Entry], told: tuple[str, ...]
) -> Iterator[Part]:
    """An analysis of games needs no model, so it is computed for the page unless it saves results.

    Each game has its own part, since two games may mean different things by one table's name.
    """
    by_game = defaultdict(list)
    for entry in entries if kind.subject == "games" and "save" not in kind.model_fields else ():
        if entry.run.game_ids and entry.in_detail:
            by_game[entry.run.game.name].append(entry)
    for game, played in by_game.items():
        runs = [entry.run for entry in played]
        try:
            result = kind.on(runs).result()
        except UsageError as error:  # Such as a game that it does not know.
            yield Part(heading(game), [Statement(f"Not computed. {error}")])
            continue
        names = dict(zip(titles(runs), played, strict=True))
        said = [_played(kind, entry, name, result) for name, entry in names.items()]
        notes = [note for note in result.notes if not any(each in note for each in told)]
        retitled = {name: entry.title for name, entry in names.items()}
        tables = {name: rows.replace({"run": retitled}) for name, rows in result.tables.items()}
        source = Source.of([entry.source for entry in played])
        shown = replace(result, notes=notes, tables=tables, summary={}, source=source)
        if len(entries) == 1:
            whole = replace(said[0], title="", result=shown)
            yield from [whole] if tables or whole.statements else []
        else:
            yield from (part for part in said if part.statements)
            yield from [Part(f"{heading(game)}: every measure", (), shown)] * bool(tables)


def _played(kind: type[Analysis], entry: Entry, name: str, result: Result) -> Part:
    asked = ((question.text, entry.verdicts.get(question.name)) for question in kind.questions)
    found = [of_verdict(text, v) for text, v in asked if v and v.estimate is not None]
    for chart in result.charts[:1]:
        if "run" in (table := result.tables[chart.table]):
            found += describe(chart, table[table["run"] == name])
    return Part(entry.title, found)


def size_of(entries: Sequence[Entry]) -> str:
    """A game counts once, however many models read it, and a control's is not the model's."""
    real = [entry for entry in entries if not entry.control] or entries
    own, every = (len(set().union(*(e.plays for e in each))) for each in (real, entries))
    controls = len(entries) - len(real)
    more = f"{every - own:,} more in " * (every > own) + counted(controls, "control run")
    said = f"{counted(own, 'game')} in {counted(len(real), 'run')}"
    return f"{said}, and {more}" if controls else said


def counts(entries: Sequence[Entry]) -> str:
    """The verdicts of all the runs in a sentence. A test of several runs counts once."""
    tests = [
        test for question in questions_of(entries).values() for test in _tests(question, entries)
    ]
    yeses = [entry for entry, verdict in tests if verdict.answer == "yes"]
    in_controls = sum(bool(entry.control) for entry in yeses)
    controls = f", {in_controls} of them for a control" * bool(in_controls)
    said = f"Of {len(tests)} tests that gave an answer, {len(yeses)} said yes{controls}."
    return said if tests else "No main question has been tested yet."
