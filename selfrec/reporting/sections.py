"""The body of the report: behaviour, each kind of analysis, then the runs side by side."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from selfrec.analyses.behaviour.run import behaviour
from selfrec.core.calls import Call
from selfrec.core.seeds import digest
from selfrec.core.source import Source
from selfrec.core.text import heading
from selfrec.reporting.commands import Command, analysis_command
from selfrec.reporting.comparison import side_by_side
from selfrec.reporting.entries import Entry
from selfrec.reporting.findings.analyses import describe, findings_of
from selfrec.reporting.findings.finding import Finding, Number
from selfrec.reporting.findings.verdicts import verdict_finding
from selfrec.reporting.glossary import QUESTION_NOTES
from selfrec.results import Result, jsonable
from selfrec.run import titles

_SCORE = (
    "The swap-balanced score is how far the answer leans toward the truth, in logits, once any "
    "liking for one answer is cancelled."
)
# The heading and the first words of each kind of analysis, in the order of the page.
_KINDS = {
    "probe": (
        "Probes",
        "A probe shows what can be read from the activations, not what the model uses. Judge it "
        "against the surface baseline, which knows only the words. An AUC of 0.5 is chance.",
    ),
    "crossed": (
        "Crossed design",
        "Two models read their own games and each other's. A model's home advantage is how much "
        "better than the other it reads its own.",
    ),
    "expectation": (
        "Expectation",
        "Two models read the same texts. Does each one's stream say how likely it found a token?",
    ),
    "intention": (
        "Intention",
        "Where a word is chosen, the activations are pushed toward one of two candidates. Does "
        "that candidate, once shown, seem more expected? Nothing in the text tells of the push.",
    ),
    "compare": ("Two readers", "Two models read the same games, and their probes are compared."),
    "steer": (
        "Steering",
        f"The difference between the authors is taken out of the activations, and the result "
        f"is compared with placebos. {_SCORE}",
    ),
    "patch": (
        "Patching",
        "One place's activations are replaced, by default with those of the same game with its "
        f"sources swapped. An effect is how much of the score moves with them. {_SCORE}",
    ),
    "attend": (
        "Heads",
        "Attention heads are ranked on half the games by where they look, and tested on the rest. "
        f"Looking is not using, so the top ones are then knocked out. {_SCORE}",
    ),
    "lens": ("Logit lens", "The model's answer, as it stands after each layer."),
}
_OF_SEVERAL_RUNS = ("crossed", "expectation", "compare", "authorship")


@dataclass(frozen=True)
class Part:
    title: str
    findings: Sequence[Finding] = ()
    result: Result | None = None
    command: Command | None = None
    cautions: Sequence[str] = ()
    """The run's. The result's notes are its own."""


@dataclass(frozen=True)
class Section:
    name: str
    title: str
    introduction: str
    parts: list[Part]


def sections(entries: Sequence[Entry]) -> list[Section]:
    found = [
        Section("behaviour", "Behaviour", "What the players did.", list(_behaviour(entries))),
        *_analyses(entries),
        Section(
            "side-by-side",
            "Side by side",
            "Panels under one heading share their scale. Runs were analysed one by one, so a "
            "difference between two of them has not been tested.",
            [Part("", _counts(entries), side_by_side(entries))] if len(entries) > 1 else [],
        ),
    ]
    return [section for section in found if section.parts]


def _analyses(entries: Sequence[Entry]) -> Iterator[Section]:
    holders: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for i, entry in enumerate(entries):
        for name, result in sorted(entry.analyses.items()):
            is_shared = name.partition("-")[0] in _OF_SEVERAL_RUNS and result.tables
            holders[name, _fingerprint(result) if is_shared else str(i)].append(entry)
    parts: dict[str, list[Part]] = defaultdict(list, {kind: [] for kind in _KINDS})
    for (name, _), held in holders.items():
        parts[name.partition("-")[0]].append(_part(name, held, is_alone=len(entries) == 1))
    for kind, found in parts.items():
        title, introduction = _KINDS.get(kind, (heading(kind), ""))
        yield Section(f"analysis-{kind}", title, introduction, found)


def _fingerprint(result: Result) -> str:
    answers = [(v.answer, v.exploratory) for v in result.verdicts.values()]
    return digest(jsonable([result.to_frame().to_dict("list"), answers, result.stale]))


def _part(name: str, held: Sequence[Entry], is_alone: bool) -> Part:
    result, (kind, _, variant) = held[0].analyses[name], name.partition("-")
    words = [] if is_alone else ["; ".join(entry.title for entry in held)]
    words += [f"{heading(kind)} ({variant})"] if variant else []
    cautions = list(dict.fromkeys(note for entry in held for note in entry.cautions))
    cautions += [note for verdict in result.verdicts.values() for note in verdict.cautions]
    notes = [note for note in result.notes if note not in cautions]
    if variant and result.verdicts:
        notes.append("These verdicts belong to this analysis alone. They are not the run's.")
    source = replace(Source.of([entry.source for entry in held]), name=held[0].source.name)
    return Part(
        ": ".join(words),
        findings_of(result),
        replace(result, notes=notes, source=source),
        analysis_command(result, [entry.run for entry in held]),
        list(dict.fromkeys(cautions)),
    )


def _behaviour(entries: Sequence[Entry]) -> Iterator[Part]:
    """Game by game, since two games may mean different things by one table's name."""
    by_game = defaultdict(list)
    for entry in entries:
        if entry.run.game_ids and entry.in_detail:
            by_game[entry.run.game.name].append(entry)
    for game, played in by_game.items():
        runs = [entry.run for entry in played]
        result = behaviour(runs)
        names = dict(zip(titles(runs), played, strict=True))
        said = [_played(entry, name, result) for name, entry in names.items()]
        told = tuple(note for entry in played for note in entry.cautions)
        notes = [note for note in result.notes if not note.endswith(told)]
        retitled = {name: entry.title for name, entry in names.items()}
        tables = {
            k: rows.assign(run=rows["run"].replace(retitled)) for k, rows in result.tables.items()
        }
        source = Source.of([entry.source for entry in played])
        shown = replace(result, notes=notes, tables=tables, summary={}, source=source)
        command = Command.of([Call("behaviour", ([str(run.path) for run in runs],))])
        if len(entries) == 1:
            whole = replace(said[0], title="", result=shown, command=command)
            yield from [whole] if tables or whole.findings else []
        else:
            yield from (part for part in said if part.findings)
            yield from [Part(f"{heading(game)}: every measure", (), shown, command)] * bool(tables)


def _played(entry: Entry, name: str, result: Result) -> Part:
    available = entry.verdicts["available"]
    found = [verdict_finding("available", available)] if available.estimate is not None else []
    for chart in result.charts[:1]:
        table = result.tables[chart.table]
        found += describe(chart, table[table["run"] == name])
    return Part(entry.title, found, cautions=entry.cautions)


def _counts(entries: Sequence[Entry]) -> list[Finding]:
    numbers = []
    for name, notes in QUESTION_NOTES.items():
        answers = [entry.verdicts[name].answer for entry in entries]
        if tested := len(answers) - answers.count("not_tested"):
            numbers.append(Number(notes.short, f"{answers.count('yes')} of {tested}"))
    if not numbers:
        return [Finding("No question has been tested in any run.")]
    counts = " ".join(f"{number.name} Yes in {number.value}." for number in numbers)
    sentence = (
        f"{counts} These count every run that tested the question, controls and exploratory "
        "answers among them. A crossed design counts once."
    )
    return [Finding(sentence, numbers)]
