"""`selfrec.study`."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from itertools import accumulate, compress
from pathlib import Path
from typing import Any

import pandas as pd

from selfrec.core.errors import UsageError, warn
from selfrec.core.spec import Shard, takes
from selfrec.models.model import HookedModel
from selfrec.models.torch_state import with_torch_defaults
from selfrec.results import Result
from selfrec.run import Run
from selfrec.runner.spec import parse_shard
from selfrec.store import migrate
from selfrec.store.space import require_free_space
from selfrec.store.study import StudyStore
from selfrec.studies.catalogue import Catalogue, Model
from selfrec.studies.confirmation import confirmations, require_confirmable
from selfrec.studies.estimate import Estimate, work_of
from selfrec.studies.execution import Execution
from selfrec.studies.export.bundle import is_staged, stage
from selfrec.studies.export.files import Export, plan_notes, remove_relabelled_figures, require_free
from selfrec.studies.layout import Layout, StepPlan, lay_out
from selfrec.studies.plan import Plan, read_plan
from selfrec.studies.registration import FORMAT_VERSION, Registration
from selfrec.studies.runs import RunPlanner
from selfrec.studies.spec import StudyOverrides, StudySpec
from selfrec.studies.tables import naming


@takes(StudySpec)
@with_torch_defaults
def study(spec: StudySpec) -> Result:
    parse_shard(spec.shard)
    overrides = {k: v for k, v in spec.subset(StudyOverrides).items() if v is not None}
    checked = Study(read_plan(spec.plan), spec.out, overrides, {})
    return checked.preview(spec.shard) if spec.check else checked.run(spec.shard)[0]


class Study:
    """A checked plan and its folder. `loaded` holds models that are in memory, by name."""

    def __init__(
        self,
        plan: Plan,
        out: str | Path,
        overrides: dict[str, Any],
        loaded: Mapping[str, HookedModel],
    ) -> None:
        self.plan, self.store = plan, StudyStore(Path(out).expanduser())
        held = Registration.read(self.store)
        if held.format_version == FORMAT_VERSION:  # An older study's files are not listed yet.
            require_free(self.store, plan)
        self.catalogue = Catalogue(plan, held.pins, loaded)
        self.planner = RunPlanner(self.catalogue, overrides)
        self.layouts, block_steps = lay_out(plan, self.planner)
        self.block_steps = list({step.key: step for step in block_steps}.values())
        require_confirmable(plan, self.planner)
        self.steps = {step.key: step for step in (*_steps(self.layouts), *self.block_steps)}

    def preview(self, shard: Shard = None) -> Result:
        """The plan's runs and cost. Nothing is written."""
        self._require_room(registration := self._amended())
        estimate = self._estimate(registration, self._share(registration, shard))
        runs, planned = self._runs(registration), registration.tests("planned")
        size = f"The plan has {len(runs):,} runs and {planned:,} planned verdicts."
        return Result(
            name="study",
            tables={"runs": runs},
            summary={"plan_hash": self.plan.hash, "family": planned, "estimate": asdict(estimate)},
            notes=[*plan_notes(self.plan, registration), f"{size} {_left(estimate, shard)}"],
        )

    def run(self, shard: Shard = None) -> tuple[Result, Result | None]:
        """The study's result, and its report once every shard has ended."""
        self._require_room(self._amended())
        execution = Execution(self._export(registration := self._register()))
        todo = execution.remaining(self._share(registration, shard))
        print(_left(Estimate.of(todo, execution.export), shard), file=sys.stderr)
        for note in plan_notes(self.plan, registration):
            warn(note)
        execution.run(todo, "Running the plan")
        if waiting := sum(not self.store.record(step.key) for step in _steps(self.layouts)):
            result = self._export(registration).result()
            result.notes.insert(0, f"Other shards have {waiting} steps left, so this is not final.")
            return result, None

        with self.store.locked("finishing"):
            if shard:
                self._execute(registration, self.block_steps, "Comparing runs")
            registration, repeats = self._register_confirmations()
            self._execute(registration, _in_order(repeats), "Confirming on new games")
            result, report = self._export(registration).write()
        result.tables["runs"] = self._runs(registration)
        return result, report

    def _share(self, registration: Registration, shard: Shard) -> list[StepPlan]:
        """The steps of one process. Shards cut the grid's points into stretches of equal work."""
        if not shard:
            return [*_in_order(self.layouts), *self.block_steps]
        layouts, (index, count) = _by_model(self.layouts), parse_shard(shard)
        # Points may have steps in common, such as their teaching. Those count for the first.
        work = {
            key: work_of(step, registration.steps[key].permutations)
            for key, step in self.steps.items()
        }
        sizes = [sum(work.pop(step.key, 0) for step in layout.steps) for layout in layouts]
        total = sum(sizes)
        middles = (end - size / 2 for end, size in zip(accumulate(sizes), sizes, strict=True))
        is_own = (min(middle * count // total, count - 1) == index for middle in middles)
        return _in_order(list(compress(layouts, is_own)))

    def _runs(self, registration: Registration) -> pd.DataFrame:
        """The current plan's runs, each with the steps that it takes part in."""
        actions: dict[str, list[str]] = defaultdict(list)
        for step in self.steps.values():
            for run in () if step.only_verdicts else step.runs:
                actions[run.key].append(step.action)
        rows = [
            run.names | {"games": run.games, "steps": ", ".join(actions[key])}
            for key, run in registration.runs.items()
            if key in actions
        ]
        columns = list(dict.fromkeys([*registration.naming_columns(), "games", "steps"]))
        return pd.DataFrame(rows, columns=columns, dtype=object)

    def _amended(self) -> Registration:
        """The stored registration with this plan added. It is not saved."""
        held = Registration.read(self.store)
        now = held.with_plan(self.store, self.catalogue, self.layouts, self.steps)
        # The last plan's steps can be done again, but not those that only an earlier plan had.
        if not all(is_staged(self.store, version) for version in range(1, len(now.versions))):
            advice = " or run its plan unchanged before you amend it," * (len(held.versions) == 1)
            raise UsageError(
                f"{self.store.folder} lacks its hidden folder {self.store.hidden.name}, which "
                "holds what its earlier plans gave, so it was left as it is. Copy that folder "
                f"too,{advice} or choose another `out`."
            )
        return now

    def _register(self) -> Registration:
        store = self.store
        with store.locked("registration"):
            registration = self._amended()
            if registration.format_version < FORMAT_VERSION:
                migrate.upgrade_study(store, registration, Run)
                registration.format_version = FORMAT_VERSION
            version = len(registration.versions)
            if registration != Registration.read(store) or not is_staged(store, version):
                store.write(store.folder / "plans" / f"{version}.toml", self.plan.text.encode())
                stage(store, self.catalogue, version)
                registration.save(store)
            remove_relabelled_figures(store, self.plan)
        return registration

    def _estimate(self, registration: Registration, steps: Iterable[StepPlan]) -> Estimate:
        execution = Execution(self._export(registration))
        left = [step for step in steps if not execution.is_done(step)]
        if registration.format_version < FORMAT_VERSION:  # Its records are not upgraded yet.
            left = [step for step in left if not self.store.succeeded(step.key)]
        return Estimate.of(left, execution.export)

    def _require_room(self, registration: Registration) -> None:
        """For the whole plan, since shards share their disk."""
        needed = self._estimate(registration, self.steps.values()).disk_bytes
        with naming(self.plan.name):
            require_free_space(self.store.folder, needed, "study")

    def _register_confirmations(self) -> tuple[Registration, list[Layout]]:
        """Register a repeat on new games of each test that said yes."""
        with self.store.locked("registration"):
            registration = Registration.read(self.store)
            if not self.plan.confirmation:
                return registration, []
            export = self._export(registration)
            for step in registration.steps.values():
                if original := registration.steps.get(step.confirms or ""):
                    first, again = ([*export.open(s.runs).values()] for s in (original, step))
                    if migrate.reuses_material(first, again):
                        step.family = "superseded"
            positive = (each for each in export.tests if each.verdict.answer == "yes")
            yes = {(each.key, each.test): each.step.version for each in positive}
            folders = {key: export.folder_of(key) for key in registration.runs}
            repeats, registration.unconfirmed = confirmations(
                self.layouts, yes, self.plan.confirmation, self.planner, folders
            )
            registration.add_confirmations(repeats)
            registration.save(self.store)
        return registration, repeats

    def _export(self, registration: Registration) -> Export:
        return Export(self.store, self.plan, registration)

    def _execute(self, registration: Registration, steps: list[StepPlan], title: str) -> None:
        execution = Execution(self._export(registration))
        execution.run(execution.remaining(steps), title)


def _left(estimate: Estimate, shard: Shard) -> str:
    return "Shard {}/{}: ".format(*parse_shard(shard)) * bool(shard) + str(estimate)


def _steps(layouts: Sequence[Layout]) -> list[StepPlan]:
    """Each once, though several points may have it."""
    return list({step.key: step for layout in layouts for step in layout.steps}.values())


def _by_model(layouts: Sequence[Layout]) -> list[Layout]:
    """So that a process loads few models."""
    rank: dict[Model, int] = {}

    def ranks(layout: Layout) -> list[int]:
        models = (model for step in layout.steps for model in step.models)
        return [rank.setdefault(model, len(rank)) for model in dict.fromkeys(models)]

    return sorted(layouts, key=ranks)


def _in_order(layouts: Sequence[Layout]) -> list[StepPlan]:
    rank: dict[tuple[str, int], int] = {}

    def last_taught(step: StepPlan) -> int:
        arms = (each.arm for run in step.runs for each in run.with_sources)
        used = [rank.setdefault((arm.by, arm.step), len(rank)) for arm in arms if arm and arm.by]
        return max(used, default=-1)

    # A taught model takes as much memory as its base, so each does all its steps in turn.
    return sorted(_steps(_by_model(layouts)), key=last_taught)
