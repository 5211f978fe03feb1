"""What the report knows about one run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from selfrec.analyses.verdicts import weak_yes_notes
from selfrec.core.findings import QUESTIONS, Verdict
from selfrec.core.game import Explanation
from selfrec.core.source import Source
from selfrec.reporting.study import Study, StudyRun
from selfrec.results import Result
from selfrec.run import Run
from selfrec.store.verdicts import SOURCES

MOST_IN_DETAIL = 24
"""Of a study's runs. The others have their verdicts, cautions and command."""


@dataclass(frozen=True)
class Entry:
    run: Run
    title: str
    analyses: dict[str, Result]
    verdicts: dict[str, Verdict]
    cautions: list[str]
    """The run's."""
    qualifications: list[str]
    """What the analyses that gave the verdicts say of them."""
    grid: Mapping[str, Any] = field(default_factory=dict)
    about: str = ""
    in_detail: bool = True
    of_its_pair: Verdict | None = None
    """The crossed test, which speaks for both of its models, though one run gives the verdict."""

    @classmethod
    def of(cls, run: Run, title: str) -> Self:
        saved, found = run.analyses(), run.verdicts
        return cls(
            run, title, saved, found, *_notes(run, saved, found), of_its_pair=_crossed(saved)
        )

    @classmethod
    def all_of(cls, study: Study) -> list[Self]:
        return [cls._in_study(cell, i < MOST_IN_DETAIL) for i, cell in enumerate(study.runs)]

    @classmethod
    def _in_study(cls, cell: StudyRun, in_detail: bool) -> Self:
        run, given = cell.run, cell.verdicts
        own = {} if set(QUESTIONS) <= set(given) else run.verdicts
        found = {name: given.get(name) or _unplanned(own[name]) for name in QUESTIONS}
        corrected = {(source, name): found[name] for name, source in SOURCES.items()}
        corrected |= cell.others
        saved = _as_judged(run, corrected)
        notes, kept = _notes(run, saved, found), saved if in_detail else {}
        return cls(
            run, cell.title, kept, found, *notes, cell.grid, cell.about, in_detail, _crossed(saved)
        )

    @property
    def notes(self) -> list[str]:
        """What must be read with the verdicts."""
        return [*self.cautions, *self.qualifications]

    @property
    def current(self) -> dict[str, Result]:
        """The analyses that cover the games as they are now."""
        return {name: result for name, result in self.analyses.items() if not result.stale}

    @property
    def explanation(self) -> Explanation:
        manifest = self.run.manifest
        told = self.run.game.explanation(manifest.player_names)
        # Steering one seat makes the authors differ.
        return replace(told, is_exact_null=False) if manifest.identity.interventions else told

    @property
    def organism(self) -> str | None:
        """Which control the model under study is, if it is one."""
        manifest = self.run.manifest
        record = manifest.reader_model or next(iter(manifest.models.values()), None)
        return record.organism if record and not record.recipe.random_weights else None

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


def _crossed(saved: Mapping[str, Result]) -> Verdict | None:
    result = saved.get("crossed")
    return result.verdicts.get("self_specific") if result and not result.stale else None


def _as_judged(run: Run, corrected: Mapping[tuple[str, str], Verdict]) -> dict[str, Result]:
    """Of each analysis, the attempt that the study judged, with the study's verdicts."""

    def is_judged(result: Result) -> bool:
        own = ((corrected.get((result.name, name)), v) for name, v in result.verdicts.items())
        return any(given and (given.estimate, given.low) == (v.estimate, v.low) for given, v in own)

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


def _notes(
    run: Run, saved: Mapping[str, Result], found: Mapping[str, Verdict]
) -> tuple[list[str], list[str]]:
    cautions = run.cautions()
    current = (saved[name] for name in SOURCES.values() if name in saved and not saved[name].stale)
    notes = [*(note for result in current for note in result.notes), *weak_yes_notes(found)]
    return cautions, [note for note in dict.fromkeys(notes) if note not in cautions]
