"""What a study has committed to: every plan that it was run with, and every step of those plans.

Nothing is taken out once games exist, so no change to a plan can shrink a family of verdicts.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import PurePath
from typing import Any, Literal

from pydantic import BaseModel, PrivateAttr, ValidationError

from selfrec.analyses.probe.spec import MOST_PERMUTATIONS
from selfrec.core.atomic import replace_file
from selfrec.core.errors import UsageError
from selfrec.core.files import read_json
from selfrec.stats.corrections import permutations_for
from selfrec.store.study import EDITED, StudyStore
from selfrec.studies.catalogue import Catalogue
from selfrec.studies.layout import Layout, StepPlan, Test
from selfrec.studies.runs import Arm

FILE_NAME = "study.json"
FORMAT_VERSION = 3
_RESERVED = ("plans", "figures", "tables", EDITED)

Family = Literal["planned", "exploratory", "confirmation", "superseded"]


class Version(BaseModel):
    """A plan that the study was run with."""

    sha256: str
    date: str
    steps: list[str]


class RunEntry(BaseModel):
    folder: str
    lineage: str
    """Equal for runs that differ only in how many games they have."""
    games: int
    extends: str | None = None
    """The folder of an earlier run that holds its first games."""
    block: str = ""
    columns: dict[str, Any] = {}
    """Its place in the grid."""
    arm: Arm | None = None

    @property
    def is_aside(self) -> bool:
        return bool(self.arm and self.arm.is_aside)

    @property
    def grid(self) -> dict[str, Any]:
        """`columns`, with lists as text, and its arm."""
        return {
            key: ", ".join(map(str, value)) if isinstance(value, list | dict) else value
            for key, value in self.columns.items()
        } | ({"arm": self.arm.name} if self.arm else {})

    @property
    def names(self) -> dict[str, Any]:
        """The first cells of its rows in a table."""
        return {"run": self.folder, "block": self.block, **self.grid}


class Step(BaseModel):
    action: str
    label: str
    """Its place under `figures` and `tables`."""
    runs: list[str]
    tests: list[Test]
    family: Family
    version: int
    """The plan that brought it, counted from 1."""
    permutations: int | None = None
    confirms: str | None = None
    """The step that it repeats on new games."""

    @property
    def makes_run(self) -> bool:
        return self.action in ("play", "read")


class Registration(BaseModel):
    format_version: int = FORMAT_VERSION
    versions: list[Version] = []
    pins: dict[str, str] = {}
    paths: list[str] = []
    """Local paths that the plans name. Exported files give only their endings."""
    organisms: dict[str, str] = {}
    """Each one's folder, by its revision."""
    adapters: dict[str, str] = {}
    """Each one's folder, by the key of the step that teaches it."""
    runs: dict[str, RunEntry] = {}
    steps: dict[str, Step] = {}
    older_confirmations: list[str] = []
    """Those that an older release ran. New verdicts do not change their correction."""
    unconfirmed: list[str] = []
    """Why a `yes` could not be tested again."""
    _names: set[str] = PrivateAttr(default_factory=set)

    def model_post_init(self, _: Any) -> None:
        folders = [*self.adapters.values(), *(run.folder for run in self.runs.values())]
        labels = [step.label for step in self.steps.values()]
        self._names = set(map(str.lower, (*_RESERVED, *self.organisms.values(), *folders, *labels)))

    @classmethod
    def read(cls, store: StudyStore) -> "Registration":
        if not (path := store.folder / FILE_NAME).exists():
            return cls()
        try:
            held = cls.model_validate(read_json(path))
        except ValidationError:
            held = cls()
        if not held.versions or held.format_version > FORMAT_VERSION:
            raise UsageError(
                f"{path} is not a study that this selfrec can read, so it was left as it is. "
                "Restore it from a copy, upgrade selfrec, or choose another `out`."
            )
        return held

    def save(self, store: StudyStore) -> None:
        content = self.model_dump_json(indent=1, ensure_ascii=True)
        replace_file(store.folder / FILE_NAME, content.encode())

    def current_steps(self) -> set[str]:
        """The keys of the last plan's steps, and of their confirmations."""
        planned = set(self.versions[-1].steps)
        return {key for key, step in self.steps.items() if (step.confirms or key) in planned}

    def repeated(self) -> dict[str, str]:
        """For each run of a confirmation, the run that it repeats."""
        pairs = ((step, self.steps[step.confirms]) for step in self.steps.values() if step.confirms)
        return {n: o for new, old in pairs for n, o in zip(new.runs, old.runs, strict=True)}

    def labels(self, key: str) -> dict[str, str]:
        """The label of each result of a step. A crossed design also probes each of its runs."""
        step = self.steps[key]
        probed, name = step.runs if step.action == "crossed" else [], PurePath(step.label).name
        return {"": step.label} | {run: f"{self.runs[run].folder}/{name}-probe" for run in probed}

    def naming_columns(self) -> list[str]:
        """The columns of a table that say which run a row is about."""
        grid = dict.fromkeys(column for run in self.runs.values() for column in run.columns)
        grid |= dict.fromkeys("arm" for run in self.runs.values() if run.arm)
        return ["run", *["block"] * any(run.block for run in self.runs.values()), *grid]

    def tests(self, *families: Family) -> int:
        """How many tests these families hold."""
        return sum(len(step.tests) for step in self.steps.values() if step.family in families)

    def with_plan(
        self,
        store: StudyStore,
        catalogue: Catalogue,
        layouts: Sequence[Layout],
        steps: Mapping[str, StepPlan],
    ) -> "Registration":
        """Before any game is stored, a plan replaces the last. After that, it amends it."""
        held = self.model_copy(deep=True)
        if not self._has_begun(store):
            held = Registration(format_version=self.format_version, organisms=self.organisms)
        held.pins |= catalogue.pins
        given = (text for _, text in catalogue.local)
        whole = (str(local.path) for local in catalogue.local.values())
        held.paths = list(dict.fromkeys([*held.paths, *given, *whole]))
        for model in catalogue.organisms:
            if model.revision not in held.organisms:
                held.organisms[model.revision] = held._free(model.name)
        held._add_runs(layouts)

        last = held.versions[-1] if held.versions else None
        if not last or (last.sha256, set(last.steps)) != (catalogue.plan.hash, set(steps)):
            today = datetime.now(UTC).date().isoformat()
            held.versions.append(Version(sha256=catalogue.plan.hash, date=today, steps=list(steps)))
        family: Family = "exploratory" if held._has_begun(store) else "planned"
        new = [step for step in steps.values() if step.key not in held.steps]
        size = held.tests("planned", "exploratory") + sum(len(step.tests) for step in new)
        for step in new:
            held._add_step(step, family, _permutations(step, size))
        for step in steps.values():
            held.steps[step.key].tests = list(step.tests)  # More runs may now share a verdict.
        return held

    def add_confirmations(self, layouts: Sequence[Layout]) -> None:
        self._add_runs(layouts)
        standing = (step for step in self.steps.values() if step.family != "superseded")
        tries = Counter(step.confirms for step in standing if step.tests)
        for step in (step for layout in layouts for step in layout.steps):
            if entry := self.steps.get(step.key):
                entry.tests += [test for test in step.tests if test not in entry.tests]
            else:
                # A second try at one confirmation would be a second chance.
                family: Family = "exploratory" if tries[step.confirms] else "confirmation"
                self._add_step(step, family, self.steps[str(step.confirms)].permutations)

    def _has_begun(self, store: StudyStore) -> bool:
        """Whether any game has been played, even if its run was deleted since."""
        chunks = ((store.folder / run.folder).glob("chunks/[0-9]*") for run in self.runs.values())
        return any(map(store.succeeded, self.steps)) or any(map(any, chunks))

    def _add_runs(self, layouts: Sequence[Layout]) -> None:
        by_lineage: dict[str, list[RunEntry]] = defaultdict(list)
        for entry in sorted(self.runs.values(), key=lambda run: run.games):
            by_lineage[entry.lineage].append(entry)
        named = [(lay.point, name, run) for lay in layouts for name, run in lay.runs.items()]
        for _, name, run in named:
            if run.key not in self.runs:
                fewer = [e.folder for e in by_lineage[run.lineage] if e.games < run.games]
                self.runs[run.key] = RunEntry(
                    folder=self._free(name),
                    lineage=run.lineage,
                    games=run.games,
                    extends=fewer[-1] if fewer else None,
                )
        for point, _, run in reversed(named):  # A run that two blocks share goes by the first.
            entry, origin = self.runs[run.key], run.arm or (run.source or run).arm
            entry.block, entry.arm = point.block, run.arm or entry.arm
            entry.columns = point.columns if origin is None or origin.by else point.untaught_columns
            if run.arm and run.arm.name == "lessons":
                entry.columns = {}

    def _add_step(self, step: StepPlan, family: Family, permutations: int | None) -> None:
        # A rewrite's comparison goes by the rewrite, since its original may have one of its own.
        is_of_rewrite = step.runs[-1].is_rewrite and not step.is_of_block
        first = self.runs[step.runs[-1 if is_of_rewrite else 0].key]
        place = first.block or "all" if step.is_of_block else first.folder
        if step.adapter:
            place = self.adapters[step.key] = self._free(step.adapter.name)
        self.steps[step.key] = Step(
            action=step.action,
            label=self._free(f"{place}/{step.action}"),
            runs=[run.key for run in step.runs],
            tests=list(step.tests),
            family=family,
            version=len(self.versions),
            permutations=permutations,
            confirms=step.confirms,
        )

    def _free(self, wanted: str) -> str:
        """Take a name that is not in use, even on a file system that ignores case."""
        name, number = wanted, 1
        while name.lower() in self._names:
            name = f"{wanted}-{(number := number + 1)}"
        self._names.add(name.lower())
        return name


def _permutations(step: StepPlan, family: int) -> int | None:
    """Enough for the smallest p to survive the correction, as far as the analysis allows."""
    asked = vars(step.spec).get("permutations")
    return asked and min(permutations_for(max(family, 1), asked), MOST_PERMUTATIONS)
