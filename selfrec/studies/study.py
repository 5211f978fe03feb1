"""`selfrec.study`."""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from selfrec.core.errors import UsageError, warn
from selfrec.core.spec import takes
from selfrec.models.model import HookedModel
from selfrec.models.torch_state import with_torch_defaults
from selfrec.results import Result
from selfrec.runner.filling import Shard, parse_shard
from selfrec.studies.catalogue import Catalogue
from selfrec.studies.confirming import confirmations, on_new_games, supersede_reused
from selfrec.studies.estimate import Estimate
from selfrec.studies.execution import Work, models_of
from selfrec.studies.export.bundle import is_staged, stage
from selfrec.studies.export.files import Publication, plan_notes, require_free
from selfrec.studies.layout import Layout, StepPlan, lay_out
from selfrec.studies.outcomes import Outcomes
from selfrec.studies.plan import Plan, naming, read_plan
from selfrec.studies.registration import WORKINGS, Registration, locked
from selfrec.studies.rehearsal import Rehearsal
from selfrec.studies.shelf import Shelf
from selfrec.studies.spec import StudyOverrides, StudySpec
from selfrec.studies.verdicts import labels, naming_columns
from selfrec.studies.written import Written


@takes(StudySpec)
@with_torch_defaults
def study(spec: StudySpec) -> Result:
    parse_shard(spec.shard)
    given = spec.part(StudyOverrides)
    overrides = {name: value for name, value in given.items() if value is not None}
    conductor = Conductor(read_plan(spec.plan), Path(spec.out).expanduser(), overrides)
    return conductor.preview() if spec.check else conductor.run(spec.shard)[0]


class Conductor:
    """A checked plan and its folder. `loaded` holds models that are in memory, by name."""

    def __init__(
        self,
        plan: Plan,
        folder: Path,
        overrides: dict[str, Any],
        loaded: Mapping[str, HookedModel] | None = None,
    ) -> None:
        require_free(folder)
        self.plan, self.folder, self.outcomes = plan, folder, Outcomes(folder)
        self.catalogue = Catalogue(plan, Registration.read(folder).pins, loaded or {})
        self.rehearsal = Rehearsal(self.catalogue, overrides)
        self.layouts, self.spanning = lay_out(plan, self.rehearsal)
        if plan.confirmation and plan.confirmation.games:
            with naming(f"{plan.name}: [confirm]"):
                for cell in (cell for cell in plan.cells if cell.is_confirmable):
                    on_new_games(cell, plan.confirmation, 1, self.rehearsal)

    def preview(self) -> Result:
        """Nothing is written."""
        registration = self._registration()
        estimate = self._estimate(registration)
        runs = self._runs(registration)
        planned = registration.tests("planned")
        size = f"The plan has {len(runs):,} runs and {planned:,} planned verdicts. {estimate}"
        return Result(
            name="study",
            tables={"runs": runs},
            summary={"plan_hash": self.plan.hash, "family": planned, "estimate": asdict(estimate)},
            notes=[*plan_notes(self.plan, registration), size],
        )

    def run(self, shard: Shard = None) -> tuple[Result, Result | None]:
        """The study's result, and its report once every shard has ended."""
        print(self._estimate(self._registration()), file=sys.stderr)
        registration = self._register()
        for note in plan_notes(self.plan, registration):
            warn(note)
        self._work(registration).do(_steps(_share(self.layouts, shard)), "Running the plan")
        if waiting := sum(self.outcomes.get(step.key) is None for step in _steps(self.layouts)):
            result = Publication(self.folder, self.plan, registration).result()
            result.notes.insert(0, f"Other shards have {waiting} steps left, so this is not final.")
            return result, None

        with locked(self.folder, "finishing"):
            self._work(registration).do(self.spanning, "Comparing runs")
            registration = self._confirm()
            result, report = Publication(self.folder, self.plan, registration).write()
        result.tables["runs"] = self._runs(registration)
        return result, report

    def _runs(self, registration: Registration) -> pd.DataFrame:
        """Those of the plan as it stands, each with the steps that it takes part in."""
        actions: dict[str, list[str]] = defaultdict(list)
        for step in self._all_steps.values():
            for run in step.runs:
                actions[run.key].append(step.action)
        rows = [
            {"run": run.folder, "block": run.block, **labels(run.columns)}
            | {"games": run.games, "steps": ", ".join(actions[key])}
            for key, run in registration.runs.items()
            if key in actions
        ]
        columns = list(dict.fromkeys([*naming_columns(registration), "games", "steps"]))
        return pd.DataFrame(rows, columns=columns, dtype=object)

    @property
    def _all_steps(self) -> dict[str, StepPlan]:
        return {step.key: step for step in (*_steps(self.layouts), *self.spanning)}

    def _registration(self) -> Registration:
        held = Registration.read(self.folder)
        has_results = any(map(self.outcomes.succeeded, held.steps))
        now = held.with_plan(self.folder, self.catalogue, self.layouts, self.spanning, has_results)
        # The last plan's workings can be made again, but not what only an earlier plan gave.
        if not all(is_staged(self.folder, version) for version in range(1, len(now.versions))):
            advice = " or run its plan unchanged before you amend it," * (len(held.versions) == 1)
            raise UsageError(
                f"{self.folder} lacks its hidden folder {WORKINGS}, which holds what its earlier "
                f"plans gave, so it was left as it is. Copy that folder too,{advice} or choose "
                "another `out`."
            )
        return now

    def _register(self) -> Registration:
        with locked(self.folder, "registration"):
            registration = self._registration()
            version = len(registration.versions)
            if registration != Registration.read(self.folder) or not is_staged(
                self.folder, version
            ):
                path = self.folder / "plans" / f"{version}.toml"
                Written(self.folder).write(path, self.plan.text.encode())
                stage(self.folder, self.catalogue, version)
                registration.save(self.folder)
        return registration

    def _estimate(self, registration: Registration) -> Estimate:
        steps = self._all_steps
        left = [key for key in steps if not self.outcomes.succeeded(key)]
        untrained = {
            name
            for model in self.catalogue.organisms
            if not (self.folder / (name := registration.organisms[model.revision])).exists()
        }
        sized = [(steps[key], registration.steps[key].permutations) for key in left]
        estimate = Estimate.of(sized, len(untrained), len(self.plan.options.figures))
        estimate.require_room(self.folder)
        return estimate

    def _confirm(self) -> Registration:
        with locked(self.folder, "registration"):
            registration = Registration.read(self.folder)
            if not (how := self.plan.confirmation):
                return registration
            supersede_reused(registration, self.folder)
            judged = Publication(self.folder, self.plan, registration).judged
            folders = {key: self.folder / run.folder for key, run in registration.runs.items()}
            layouts, originals, registration.unconfirmed = confirmations(
                self.layouts, judged, how, self.rehearsal, folders
            )
            registration.add_confirmations(layouts, originals)
            registration.save(self.folder)
        self._work(registration).do(_steps(_share(layouts, None)), "Confirming on new games")
        return registration

    def _work(self, registration: Registration) -> Work:
        shelf = Shelf(self.folder, registration.organisms, self.catalogue.loaded)
        return Work(self.folder, registration, shelf, self.plan.options.figures)


def _steps(layouts: Sequence[Layout]) -> list[StepPlan]:
    return [step for layout in layouts for step in layout.steps]


def _share(layouts: Sequence[Layout], shard: Shard) -> list[Layout]:
    """Cells of one model stand together, so that few models are in memory, or in one shard."""
    rank: dict[object, int] = {}

    def ranks(layout: Layout) -> list[int]:
        models = (model for step in layout.steps for model in models_of(step))
        return [rank.setdefault(model, len(rank)) for model in dict.fromkeys(models)]

    ordered, (index, count) = sorted(layouts, key=ranks), parse_shard(shard)
    return ordered[index * len(ordered) // count : (index + 1) * len(ordered) // count]
