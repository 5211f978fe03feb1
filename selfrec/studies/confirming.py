"""`[confirm]`: every `yes` is tested again on games and material that nobody has seen."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from selfrec.core.errors import UsageError
from selfrec.core.material import Materials, shared
from selfrec.core.seeds import derive_seed
from selfrec.run import Run
from selfrec.store.manifest import FILE_NAME
from selfrec.store.migrate import MENDED_IN
from selfrec.studies.layout import Layout, StepPlan, lay_out_cell
from selfrec.studies.outcomes import Outcomes
from selfrec.studies.plan import Cell, Confirmation
from selfrec.studies.registration import Registration, Step
from selfrec.studies.rehearsal import Rehearsal
from selfrec.studies.verdicts import Judged

_SEEDS = 10**9


def on_new_games(
    cell: Cell,
    confirmation: Confirmation,
    version: int,
    rehearsal: Rehearsal,
    seen: Sequence[Path] = (),
) -> Layout:
    """Each version of the plan has seeds of its own, since the last one's games have been seen."""
    seed = derive_seed("confirmation", cell.settings.get("seed", 0), version) % _SEEDS
    changes = {"seed": seed, **confirmation.model_dump(exclude_none=True)}
    settings = cell.settings | changes
    if seen:
        own = rehearsal.options(settings).get("apart_from") or []
        settings["apart_from"] = [*([own] if isinstance(own, str) else own), *seen]
    layout = lay_out_cell(replace(cell, settings=settings), rehearsal, "-confirmation")
    columns = {key: changes.get(key, value) for key, value in cell.columns.items()}
    return replace(layout, cell=replace(layout.cell, columns=columns))


def supersede_reused(registration: Registration, folder: Path) -> None:
    """An older release's confirmation may have shown the same questions or window lists again."""

    def material(step: Step) -> Materials:
        paths = (folder / registration.runs[key].folder for key in step.runs)
        runs = (Run(path) for path in paths if (path / FILE_NAME).exists())
        return [each for run in runs for each in run.material.values()]

    for key, step in registration.steps.items():
        done = step.confirms and Outcomes(folder).get(key)
        is_old = done and done.format_version < MENDED_IN
        if is_old and shared(material(registration.steps[str(step.confirms)]), material(step)).nnz:
            step.family = "superseded"


def confirmations(
    layouts: Sequence[Layout],
    judged: Sequence[Judged],
    how: Confirmation,
    rehearsal: Rehearsal,
    folders: Mapping[str, Path],
) -> tuple[list[Layout], dict[str, str], list[str]]:
    """Cells with only the steps and tests that a `yes` calls for, and what each step repeats.

    The notes name those that have too little unused material.
    """
    yes = {(j.key, j.test): j.step.version for j in judged if j.verdict.answer == "yes"}
    repeated, originals, notes = [], {}, []
    for layout in (each for each in layouts if each.cell.is_confirmable):
        versions = {yes.get((step.key, test)) for step in layout.steps for test in step.tests}
        for version in sorted(filter(None, versions)):
            played = [folders[run.key] for run in layout.runs.values() if not run.source]
            try:
                again = on_new_games(layout.cell, how, version, rehearsal, played)
            except UsageError as cause:
                notes.append(f"{played[0].name} is not confirmed on new material. {cause}")
                continue
            steps: list[StepPlan] = []
            for first, step in zip(layout.steps, again.steps, strict=True):
                pairs = zip(first.tests, step.tests, strict=True)
                tests = tuple(new for old, new in pairs if yes.get((first.key, old)) == version)
                steps.append(replace(step, tests=tests))
                originals[step.key] = first.key
            tested = [run for step in steps if step.tests for run in step.runs]
            needed = {each.key for run in tested for each in (run, run.source) if each}
            steps = [s for s in steps if s.tests or (not s.analysis and s.runs[0].key in needed)]
            runs = {name: run for name, run in again.runs.items() if run.key in needed}
            repeated.append(Layout(again.cell, runs, steps))
    return repeated, originals, notes
