"""A plan's `[confirm]`: testing each `yes` again, on new games and new material."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from selfrec.core.errors import UsageError
from selfrec.core.seeds import derive_seed
from selfrec.studies.grid import GridPoint
from selfrec.studies.layout import Layout, StepPlan, Test, lay_out_point
from selfrec.studies.plan import Confirmation, Plan
from selfrec.studies.runs import RunPlanner
from selfrec.studies.tables import naming


def require_confirmable(plan: Plan, planner: RunPlanner) -> None:
    """Refuse now a number of games that would be refused once the study had run."""
    if plan.confirmation and plan.confirmation.games:
        with naming(plan.name), naming("[confirm]"):
            for point in (point for point in plan.points if point.is_confirmable):
                _on_new_games(point, plan.confirmation, 1, planner)


def confirmations(
    layouts: Sequence[Layout],
    yes: Mapping[tuple[str, Test], int],
    how: Confirmation,
    planner: RunPlanner,
    folders: Mapping[str, Path],
) -> tuple[list[Layout], list[str]]:
    """The runs and steps that test each `yes` again, and notes on those that lack new material.

    `yes` maps a step's key and a test to the version of the plan that brought them.
    """
    repeats, notes = [], []
    for layout in (each for each in layouts if each.point.is_confirmable):
        versions = {yes.get((step.key, test)) for step in layout.steps for test in step.tests}
        for version in sorted(filter(None, versions)):
            tested = [run for run in layout.runs.values() if not run.is_aside]
            played = [folders[run.key] for run in tested if not run.source]
            try:
                again = _on_new_games(layout.point, how, version, planner, played)
            except UsageError as cause:
                notes.append(f"{played[0].name} is not confirmed on new material. {cause}")
                continue
            steps: list[StepPlan] = []
            for first, step in zip(layout.steps, again.steps, strict=True):
                pairs = zip(first.tests, step.tests, strict=True)
                tests = tuple(new for old, new in pairs if yes.get((first.key, old)) == version)
                steps.append(replace(step, tests=tests, confirms=first.key))
            tested = [run for step in steps if step.tests for run in step.runs]
            needed = {each.key for run in tested for each in run.with_sources}
            steps = [s for s in steps if s.tests or (s.makes_run and s.runs[0].key in needed)]
            runs = {name: run for name, run in again.runs.items() if run.key in needed}
            repeats.append(Layout(again.point, runs, steps))
    return repeats, notes


def _on_new_games(
    point: GridPoint,
    how: Confirmation,
    version: int,
    planner: RunPlanner,
    seen: Sequence[Path] = (),
) -> Layout:
    """Each version of the plan has seeds of its own, since the last one's games have been seen."""
    seed = derive_seed("confirmation", point.settings.get("seed", 0), version) % 10**9
    changes = {"seed": seed, **how.model_dump(exclude_none=True)}
    settings = point.settings | changes
    if seen:
        own = planner.options(settings).get("apart_from") or []
        settings["apart_from"] = [*([own] if isinstance(own, str) else own), *seen]
    layout = lay_out_point(replace(point, settings=settings), planner, "-confirmation")
    columns = {key: changes.get(key, value) for key, value in point.columns.items()}
    return replace(layout, point=replace(layout.point, columns=columns))
