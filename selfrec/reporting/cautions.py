"""Every caution on the page: each once, with its runs and the question that it bears on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from selfrec.core.analysis import owners
from selfrec.core.findings import Caution
from selfrec.core.text import listed
from selfrec.reporting.entries import Entry, openings, questions_of

_MOST_NAMED = 4


@dataclass(eq=False)
class Note:
    text: str
    question: str
    """Empty if it bears on all of them."""
    runs: list[str] = field(default_factory=list)
    """By title."""
    about: str = ""
    """Those in words. Empty if they are all of the page's, or the text says which."""
    is_aside: bool = True
    """It is only about controls and exact nulls, on a page that has other runs too."""

    def __str__(self) -> str:
        return f"{self.about}: {self.text}" if self.about else self.text


def notes_of(entries: Sequence[Entry]) -> list[Note]:
    """Each run's gravest comes first."""
    of_runs = [f": {each}" for each in openings(n for e in entries for n in e.run.cautions())]
    ranked = ((rank, note, e) for e in entries for rank, note in enumerate(e.notes))
    found: dict[str, Note] = {}
    real = [e.title for e in entries if not (e.control or e.explanation.is_exact_null)]
    for _, text, entry in sorted(ranked, key=lambda each: each[0]):
        # A test of several runs keeps the others' cautions, after their names.
        if any(each in text for each in of_runs):
            continue
        # Those of a second reading say "player" or "reader" in place of "model".
        key, question = re.sub("player|reader", "model", text), _question(text, entry)
        note = found.setdefault(key, Note(str(text), question))
        note.runs += [entry.title] * (entry.title not in note.runs)
        note.is_aside &= bool(real) and entry.title not in real
        is_shared = bool(question) and owners()[question].tests_runs_together()
        is_of_some = not is_shared and len(note.runs) < len(entries)
        note.about = listed(note.runs, _MOST_NAMED, separator="; ") * is_of_some
    return list(found.values())


def _question(note: str, entry: Entry) -> str:
    """The one that it was marked with or that takes its place, if the run tests that."""
    named = note.question if isinstance(note, Caution) else ""
    for name, question in questions_of([entry]).items():
        verdict = entry.shared.get(name) or entry.verdicts[name]
        if named in (name, question.instead_of) and verdict.answer != "not_tested":
            return name
    return ""
