"""What a study has committed to: every plan that it was run with, and every step of those plans.

Nothing is taken out once games exist, so no change to a plan can shrink a family of verdicts.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import BaseModel, PrivateAttr, ValidationError

from selfrec.analyses.probe.spec import MOST_PERMUTATIONS
from selfrec.core.atomic import replace_file, writing_to
from selfrec.core.errors import UsageError
from selfrec.core.files import read_json
from selfrec.stats.corrections import permutations_for
from selfrec.studies.catalogue import Catalogue
from selfrec.studies.layout import Layout, StepPlan, Test, spans_cells

FILE_NAME = "study.json"
WORKINGS = ".study"
EDITED = "edited"
_FORMAT_VERSION = 2
_TAKEN = ("plans", "figures", "tables", EDITED)

Family = Literal["planned", "exploratory", "confirmation", "superseded"]


class Version(BaseModel):
    sha256: str
    date: str
    steps: list[str]


class RunEntry(BaseModel):
    folder: str
    lineage: str
    games: int
    extends: str | None = None
    """The folder of an earlier run that holds its first games."""
    block: str = ""
    columns: dict[str, Any] = {}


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


class Registration(BaseModel):
    format_version: int = _FORMAT_VERSION
    versions: list[Version] = []
    pins: dict[str, str] = {}
    paths: list[str] = []
    """Of this machine. What leaves it gives them by their endings."""
    organisms: dict[str, str] = {}
    """Each one's folder, by its revision."""
    runs: dict[str, RunEntry] = {}
    steps: dict[str, Step] = {}
    unconfirmed: list[str] = []
    """Why a `yes` could not be tested again."""
    _names: set[str] = PrivateAttr(default_factory=set)

    def model_post_init(self, _: Any) -> None:
        folders = [run.folder for run in self.runs.values()]
        labels = [step.label for step in self.steps.values()]
        self._names = set(map(str.lower, (*_TAKEN, *self.organisms.values(), *folders, *labels)))

    @classmethod
    def read(cls, folder: Path) -> "Registration":
        if not (path := folder / FILE_NAME).exists():
            return cls()
        try:
            held = cls.model_validate(read_json(path))
        except ValidationError:
            held = cls()
        if not held.versions or held.format_version > _FORMAT_VERSION:
            raise UsageError(
                f"{path} is not a study that this selfrec can read, so it was left as it is. "
                "Restore it from a copy, upgrade selfrec, or choose another `out`."
            )
        return held

    def save(self, folder: Path) -> None:
        replace_file(folder / FILE_NAME, self.model_dump_json(indent=1, ensure_ascii=True).encode())

    def tests(self, *families: Family) -> int:
        return sum(len(step.tests) for step in self.steps.values() if step.family in families)

    def with_plan(
        self,
        folder: Path,
        catalogue: Catalogue,
        layouts: Sequence[Layout],
        more: list[StepPlan],
        has_results: bool,
    ) -> "Registration":
        """Before any game is stored, a plan replaces the last. After that, it amends it."""
        held = self.model_copy(deep=True)
        if not (has_results or _has_games(folder, self.runs.values())):
            held = Registration(format_version=self.format_version, organisms=self.organisms)
        held.pins |= catalogue.pins
        given = (text for _, text in catalogue.local)
        whole = (str(local.path) for local in catalogue.local.values())
        held.paths = list(dict.fromkeys([*held.paths, *given, *whole]))
        for model in catalogue.organisms:
            if model.revision not in held.organisms:
                held.organisms[model.revision] = held._free(model.name)
        held._add_runs(layouts)

        steps = {step.key: step for layout in layouts for step in layout.steps}
        steps |= {step.key: step for step in more}
        last = held.versions[-1] if held.versions else None
        if not last or (last.sha256, set(last.steps)) != (catalogue.plan.hash, set(steps)):
            today = datetime.now(UTC).date().isoformat()
            held.versions.append(Version(sha256=catalogue.plan.hash, date=today, steps=list(steps)))
        is_late = has_results or _has_games(folder, held.runs.values())
        family: Family = "exploratory" if is_late else "planned"
        new = [step for step in steps.values() if step.key not in held.steps]
        size = held.tests("planned", "exploratory") + sum(len(step.tests) for step in new)
        for step in new:
            held._add_step(step, family, _permutations(step, size))
        for step in steps.values():
            held.steps[step.key].tests = list(step.tests)  # More runs may now share a verdict.
        return held

    def add_confirmations(self, layouts: Sequence[Layout], originals: Mapping[str, str]) -> None:
        """`originals` gives, for each step's key, that of the step which it repeats."""
        self._add_runs(layouts)
        standing = (step for step in self.steps.values() if step.family != "superseded")
        tries = Counter(step.confirms for step in standing if step.tests)
        for step in (step for layout in layouts for step in layout.steps):
            original = originals[step.key]
            if entry := self.steps.get(step.key):
                entry.tests += [test for test in step.tests if test not in entry.tests]
            else:
                # A second try at one confirmation would be a second chance.
                family: Family = "exploratory" if tries[original] else "confirmation"
                self._add_step(step, family, self.steps[original].permutations, original)

    def _add_runs(self, layouts: Sequence[Layout]) -> None:
        earlier = sorted(self.runs.values(), key=lambda run: run.games)
        by_lineage: dict[str, list[RunEntry]] = {}
        for entry in earlier:
            by_lineage.setdefault(entry.lineage, []).append(entry)
        named = [(lay.cell, name, run) for lay in layouts for name, run in lay.runs.items()]
        for _, name, run in named:
            if run.key not in self.runs:
                fewer = [e.folder for e in by_lineage.get(run.lineage, []) if e.games < run.games]
                self.runs[run.key] = RunEntry(
                    folder=self._free(name),
                    lineage=run.lineage,
                    games=run.games,
                    extends=fewer[-1] if fewer else None,
                )
        for cell, _, run in reversed(named):  # A run that two blocks share goes by the first.
            self.runs[run.key].block, self.runs[run.key].columns = cell.block, cell.columns

    def _add_step(
        self, step: StepPlan, family: Family, permutations: int | None, confirms: str | None = None
    ) -> None:
        first = self.runs[step.runs[0].key]
        is_of_block = step.analysis and spans_cells(step.analysis) and not step.only_verdicts
        self.steps[step.key] = Step(
            action=step.action,
            label=self._free(
                f"{first.block or 'all' if is_of_block else first.folder}/{step.action}"
            ),
            runs=[run.key for run in step.runs],
            tests=list(step.tests),
            family=family,
            version=len(self.versions),
            permutations=permutations,
            confirms=confirms,
        )

    def _free(self, wanted: str) -> str:
        """Some file systems ignore case."""
        name, number = wanted, 1
        while name.lower() in self._names:
            name = f"{wanted}-{(number := number + 1)}"
        self._names.add(name.lower())
        return name


@contextmanager
def locked(folder: Path, name: str) -> Iterator[None]:
    """Between the shards of one study."""
    with writing_to(folder):
        (locks := folder / WORKINGS / "locks").mkdir(parents=True, exist_ok=True)
    with FileLock(locks / name):
        yield


def _permutations(step: StepPlan, family: int) -> int | None:
    """Enough for the smallest p to survive the correction, as far as the analysis allows."""
    asked = vars(step.spec).get("permutations")
    return asked and min(permutations_for(max(family, 1), asked), MOST_PERMUTATIONS)


def _has_games(folder: Path, runs: Iterable[RunEntry]) -> bool:
    return any(any((folder / run.folder).glob("chunks/[0-9]*")) for run in runs)
