"""What the report knows about each run, and what a study tells it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from selfrec.core.analysis import main_questions, owners
from selfrec.core.findings import Question, Verdict, bearing_on
from selfrec.core.game import Explanation
from selfrec.core.requests import is_scripted
from selfrec.core.rewrites import original
from selfrec.core.seeds import digest
from selfrec.results import Result, Source
from selfrec.run import Run

MOST_IN_DETAIL = 24
"""Of a study's runs. The others have their verdicts, cautions and command."""
_CONTROLS = {
    "marking": "Positive control: a tiny model, trained to mark its source and guess by the mark. "
    "So the words alone should tell its tokens too.",
    "keyed": "Positive control: a tiny model, trained to play by a secret rule and to check each "
    "word against it. So likelihood should explain its lead, and it is not taught to guess.",
    "reasoner": "Positive control: a tiny model, trained to quote its mark in a thought and to "
    "guess by that sentence.",
    "reasoner sibling": "Negative control: a tiny model that guesses by its mark, whatever its "
    "thought says.",
    "marking sibling": "Negative control: a tiny model that marks its source, but guesses at "
    "random.",
    "keyed sibling": "Negative control: a tiny model that plays by a secret rule, but was not "
    "trained to check words against it.",
    "untrained": "Negative control: the model's architecture with random weights.",
    "scripted": "A fixed rule, and no model.",
}


@dataclass(frozen=True)
class StudyRun:
    """Its verdicts are corrected already. A saved one that is not among them is exploratory."""

    run: Run
    title: str
    grid: Mapping[str, Any] = field(default_factory=dict)
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)
    """Any of those that `Run.verdicts` gives."""
    others: Mapping[tuple[str, str], Verdict] = field(default_factory=dict)
    """By the names of the result and of the verdict."""
    about: str = ""
    confirms: str = ""
    """The title of the run that it repeats on new games."""
    before: str = ""
    """If its model was taught, the title of the base model's run. Its `grid` names its `arm`."""
    differences: Sequence[Verdict] = ()
    """The tests of it against the run that it changes."""


@dataclass(frozen=True)
class Study:
    title: str
    runs: Sequence[StudyRun]
    correction: str
    """A sentence on how the verdicts were corrected together."""
    command: str = ""
    methods: str = ""
    notes: Sequence[str] = ()
    teaching: Result | None = None
    """If it taught a model: every arm, and the curves over checkpoints."""

    @cached_property
    def entries(self) -> list["Entry"]:
        return [Entry.in_study(cell, i < MOST_IN_DETAIL) for i, cell in enumerate(self.runs)]


@dataclass(frozen=True)
class Entry:
    run: Run
    title: str
    saved: dict[str, Result]
    verdicts: dict[str, Verdict]
    planned: StudyRun | None = None
    """Its place in a study."""
    in_detail: bool = True

    @classmethod
    def of(cls, run: Run, title: str) -> Self:
        return cls(run, title, run.analyses(), run.verdicts)

    @classmethod
    def in_study(cls, cell: StudyRun, in_detail: bool) -> Self:
        run, aside = cell.run, _not_repeated if cell.confirms else _unplanned
        found = {name: aside(own) for name, own in run.verdicts.items()} | dict(cell.verdicts)
        corrected = {(kind.name, n): found[n] for n, kind in owners().items() if n in found}
        saved = _as_judged(run, {**corrected, **cell.others})
        return cls(run, cell.title, saved, found, cell, in_detail)

    def verdict(self, name: str) -> Verdict:
        """Another run of the report may have a main verdict that this one's game lacks."""
        return self.verdicts.get(name) or Verdict.untested("This game does not ask it.")

    @property
    def main_verdicts(self) -> list[Verdict]:
        return [self.verdicts[name] for name in questions_of([self])]

    @cached_property
    def notes(self) -> list[str]:
        """What must be read with the verdicts: the run's cautions, then its analyses'."""
        notes, main = self.run.cautions(), questions_of([self])
        of_run = openings(notes)
        for result in self.saved.values():
            asked = [name for name in result.verdicts if name in main]
            if asked and not (result.stale or result.variant):
                notes += bearing_on(asked[0], (n for n in result.notes if not n.startswith(of_run)))
        for name, question in main.items():
            weak = (
                f"The yes for {name} is weak: its 95% interval includes {question.chance}. Confirm "
                "it on new games, with another --seed."
            )
            notes += bearing_on(name, [weak] * question.is_weak_yes(self.verdicts[name]))
        return list(dict.fromkeys(notes))

    @property
    def analyses(self) -> dict[str, Result]:
        """Those that the page shows."""
        return self.saved if self.in_detail else {}

    @property
    def current(self) -> dict[str, Result]:
        """Those of them that cover the games as they are now."""
        return {name: result for name, result in self.analyses.items() if not result.stale}

    @cached_property
    def shared(self) -> dict[str, Verdict]:
        """The tests that it shares with other runs, whichever of them gives the verdict."""
        together = ((n, kind) for n, kind in owners().items() if kind.tests_runs_together())
        held = ((name, self.saved.get(kind.name)) for name, kind in together)
        return {n: r.verdicts[n] for n, r in held if r and not r.stale and n in r.verdicts}

    @property
    def grid(self) -> Mapping[str, Any]:
        return self.planned.grid if self.planned else {}

    @property
    def confirms(self) -> str:
        return self.planned.confirms if self.planned else ""

    @cached_property
    def plays(self) -> set[str]:
        """A fingerprint of each game as it was played, whoever read or rewrote it since."""
        return {digest(original(record)) for record in self.run.games}

    @property
    def explanation(self) -> Explanation:
        manifest = self.run.manifest
        told = self.run.game.explanation(manifest.player_names)
        # Steering one seat makes the authors differ.
        return replace(told, is_exact_null=False) if manifest.identity.interventions else told

    @property
    def model(self) -> str:
        """The model under study."""
        manifest = self.run.manifest
        return manifest.reader_title + ", steered" * bool(manifest.identity.interventions)

    @property
    def control_kind(self) -> str:
        """Such as `keyed sibling`, or empty if that model is no control."""
        manifest = self.run.manifest
        if record := manifest.reader_model or next(iter(manifest.models.values()), None):
            return "untrained" if record.recipe.random_weights else record.organism or ""
        return "scripted" * is_scripted(manifest.player_title)

    @property
    def control(self) -> str:
        """That kind in words."""
        return _CONTROLS.get(self.control_kind, "")

    @property
    def source(self) -> Source:
        return self.run.manifest.source(self.title, self.run.path, len(self.run.game_ids))

    @property
    def facts(self) -> dict[str, Any]:
        """All that decided the run."""
        manifest = self.run.manifest
        identity = manifest.identity
        facts: dict[str, Any] = {
            "game": identity.game,
            "games stored": f"{len(self.run.game_ids)} of {manifest.games}",
            "seed": identity.seed,
        }
        for seat, name in manifest.player_names.items():
            facts[f"seat: {seat}"] = f"{name} ({identity.players.get(seat, 'revision unknown')})"
        if reader := identity.reader:
            facts["reader"] = f"{manifest.reader_name} ({reader.revision}, {reader.dtype})"
            facts["layers kept"] = reader.layers
        for use in manifest.backends:
            facts[f"{use.backend} back end: {use.model}"] = use.reason
        for seat, given in identity.interventions.items():
            # Its tensor would fill the page.
            facts[f"intervention: {seat}"] = {k: v for k, v in given.items() if len(str(v)) < 200}
        # The cautions are shown with the verdicts, and the prompts in the games.
        settings = {k: v for k, v in identity.settings.items() if k not in ("notes", "prompts")}
        return {**settings, **facts, "versions": manifest.versions}


def openings(notes: Iterable[str]) -> tuple[str, ...]:
    """Their first sentences. A saved result holds its run's cautions as they were worded then."""
    return tuple({note.partition(". ")[0] for note in notes})


def questions_of(entries: Sequence[Entry]) -> dict[str, Question]:
    """The main questions that any of these runs is asked."""
    return main_questions({name for entry in entries for name in entry.verdicts})


def _as_judged(run: Run, corrected: Mapping[tuple[str, str], Verdict]) -> dict[str, Result]:
    """Of each analysis, the attempt that the study judged, with the study's verdicts."""

    def is_judged(result: Result) -> bool:
        given = filter(None, (corrected.get((result.name, name)) for name in result.verdicts))
        return any(verdict.attempt == result.attempt for verdict in given)

    ranked = sorted(run.history(), key=lambda r: (r.name, is_judged(r), not r.stale, r.attempt))
    return {
        result.name: replace(
            result,
            verdicts={
                name: corrected.get((result.name, name)) or _unplanned(verdict)
                for name, verdict in result.verdicts.items()
            },
        )
        for result in ranked
    }


def _unplanned(verdict: Verdict) -> Verdict:
    if verdict.answer == "not_tested":
        return verdict
    reason = f"{verdict.reason} It is not in the plan, and is not corrected with those that are."
    return replace(verdict, reason=reason, exploratory=True)


def _not_repeated(verdict: Verdict) -> Verdict:
    return Verdict.untested("These new games repeat only the tests that said yes.")
