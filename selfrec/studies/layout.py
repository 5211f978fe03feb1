"""From a plan's cells to its runs, and the steps that make and analyse them. All are checked."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import permutations
from pathlib import PurePath
from typing import Any, NamedTuple

from selfrec.analyses.behaviour import AVAILABLE
from selfrec.core import analysis as core
from selfrec.core.analysis import ANALYSES, Analysis, PlannedRun
from selfrec.core.arguments import conform
from selfrec.core.errors import UsageError
from selfrec.core.game import find_game
from selfrec.core.progress import progress
from selfrec.core.requests import NOT_LOCAL
from selfrec.core.seeds import digest
from selfrec.core.spec import Spec
from selfrec.results import jsonable
from selfrec.studies.crossed import require_third_author, seed_of
from selfrec.studies.plan import Cell, Plan, Table, did_you_mean, naming, require_few_runs
from selfrec.studies.rehearsal import CHOICES, Rehearsal, RunPlan

_LONGEST_NAME = 120


def analysis_of(action: str) -> type[Analysis] | None:
    """None for a step that plays or reads."""
    return None if action in ("play", "read") else core.analysis_of(action)


def spans_cells(analysis: type[Analysis]) -> bool:
    return analysis.subject in ("one reader", "games")


class Test(NamedTuple):
    """One verdict of the family. Runs go by their keys."""

    verdict: str
    run: str
    also: tuple[str, ...] = ()
    """The other runs that it speaks for."""


@dataclass(frozen=True)
class StepPlan:
    action: str
    """`play`, `read`, `crossed`, or the name of an analysis."""
    runs: tuple[RunPlan, ...]
    tests: tuple[Test, ...] = ()
    options: Table = field(default_factory=dict)
    only_verdicts: bool = False
    """It tests one run for an analysis whose tables and figures cover the whole block."""

    @property
    def analysis(self) -> type[Analysis] | None:
        return analysis_of(self.action)

    @cached_property
    def spec(self) -> Spec:
        return self.analysis.planned(self.options) if self.analysis else Spec()

    @cached_property
    def key(self) -> str:
        options = jsonable(self.spec.model_dump(exclude_defaults=True))
        if self.only_verdicts:
            return digest([self.action, options, self.runs[0].key, "verdicts"])
        # Measures of the games test nothing, so a further reader of them is no change of plan.
        of_games = self.analysis and self.analysis.subject == "games"
        runs = [run.key for run in self.runs if not (of_games and run.source)]
        return digest([self.action, options, runs])


@dataclass
class Layout:
    """Of one cell."""

    cell: Cell
    runs: dict[str, RunPlan] = field(default_factory=dict)
    """By the name that each one's folder should have."""
    steps: list[StepPlan] = field(default_factory=list)


def lay_out(plan: Plan, rehearsal: Rehearsal) -> tuple[list[Layout], list[StepPlan]]:
    """The cells, and the steps that take a whole block's runs."""
    blocks: dict[str, dict[str, Layout]] = defaultdict(dict)
    count = 0
    with naming(plan.name):
        for cell in progress("Checking the plan", plan.cells):
            with naming(cell.place):
                layout = lay_out_cell(cell, rehearsal)
                key = digest([run.key for run in layout.runs.values()])
                if (twin := blocks[cell.block].setdefault(key, layout)) is not layout:
                    raise UsageError(
                        f"It is the same run as {twin.cell.place}, and would pass for its "
                        "replication. Take one of the two out of [grid]."
                    )
            require_few_runs(count := count + len(layout.runs))
        spanning = [step for block in blocks.values() for step in _spanning([*block.values()])]
    return [layout for block in blocks.values() for layout in block.values()], spanning


def lay_out_cell(cell: Cell, rehearsal: Rehearsal, suffix: str = "") -> Layout:
    name = slug([cell.block, *(_word(*column) for column in cell.columns.items())]) or "run"
    layout, settings = Layout(cell), dict(cell.settings)
    analyses = [each for each in cell.analyses if ANALYSES.find(each[0]).subject != "one reader"]
    if cell.kind == "crossed":
        readings = _cross(layout, name + suffix, settings, rehearsal)
        probing = [options for action, options in analyses if action == "probe"]
        analyses = [each for each in analyses if each[0] != "probe"]
    else:
        readings = [_read_by_all(layout, name + suffix, settings, rehearsal)]

    for first, *again in readings:
        has_verdict = first.setting.game.offers("verdicts")
        tests = [Test(AVAILABLE.name, first.key, tuple(run.key for run in again))] * has_verdict
        layout.steps.append(StepPlan(first.function, (first,), tuple(tests)))
        layout.steps += [StepPlan("read", (run,)) for run in again]
    if cell.kind == "crossed":
        seed = conform("seed", cell.settings.get("seed", 0), int)
        layout.steps += [_crossing(readings, {"seed": seed, **each}) for each in probing or [{}]]
    for action, options in analyses:
        with naming(f"[{action}]"):
            only_verdicts = ANALYSES.find(action).subject == "games"
            for runs in _subjects(ANALYSES.find(action), readings):
                if (tests := _tests(action, runs[-1], runs[:-1])) or not only_verdicts:
                    step = StepPlan(action, runs, tests, options, only_verdicts)
                    layout.steps.append(_checked(step))
    return layout


def slug(words: Sequence[str]) -> str:
    """A name for a file or a folder, on any system."""
    return re.sub(r"[^A-Za-z0-9_.+]+", "-", "-".join(words))[:_LONGEST_NAME].strip("-.")


def _word(key: str, value: Any) -> str:
    if isinstance(value, list):
        return "+".join(_word(key, item) for item in value)
    return PurePath(value).name[:60] if isinstance(value, str) else f"{key}-{value}".lower()


def _read_by_all(layout: Layout, name: str, settings: Table, rehearsal: Rehearsal) -> list[RunPlan]:
    """A run, and its games as each of `readers` reads them."""
    readers, cell = settings.pop("readers", []), layout.cell
    plays = cell.kind == "play"
    first = rehearsal.play(settings) if plays else rehearsal.read(settings, cell.offered)
    runs = layout.runs
    runs[name] = first
    for reader in readers if isinstance(readers, list) else [readers]:
        again = rehearsal.read_again(first, "readers", reader)
        if again.reader and all(_revision(run) != again.reader.revision for run in runs.values()):
            called = f"{name}-read-by-{slug([_word('', reader)])}"
            runs[f"{called}-{len(runs)}" if called in runs else called] = again
    return list(runs.values())


def _cross(layout: Layout, name: str, settings: Table, rehearsal: Rehearsal) -> list[list[RunPlan]]:
    """The four runs that `selfrec.crossed` makes."""
    for key in settings:
        if key not in ("model", "models", "other") and did_you_mean(key, ("models", "other")):
            raise UsageError(f"There is no key {key!r}.{did_you_mean(key, ('models', 'other'))}")
    models, other = settings.pop("models", None), settings.pop("other", None)
    if not (isinstance(models, list) and len(models) == 2 and isinstance(other, str)):
        raise UsageError("[crossed] needs a list of two `models`, and the third author as `other`.")
    if unusable := [key for key in ("readers", "window_model", *CHOICES) if key in settings]:
        raise UsageError(f"[crossed] names its own models, so it takes no `{unusable[0]}`.")
    if settings.get("layers") == "none":
        raise UsageError("[crossed] needs `layers` other than none.")
    options = rehearsal.options(settings)
    kind = find_game(conform("game", options.get("game", "mirror"), str))
    third = kind.against(other, settings)
    pair = [rehearsal.local("models", model, options).revision for model in models]
    if pair[0] == pair[1]:
        raise UsageError(f"Both `models` are {models[0]}. Give two different ones.")
    if not other.startswith(NOT_LOCAL) and other not in kind.rules_as_other:
        require_third_author(other, rehearsal.local("other", other, options).revision, pair)
    readings = []
    for host, (own, visitor) in enumerate(permutations("ab")):
        dealt = {"model": models[host], "seed": seed_of(options.get("seed", 0), host)}
        home = rehearsal.play(settings | dealt | third)
        away = rehearsal.read_again(home, "models", models[1 - host])
        layout.runs |= {f"{name}-{own}-games": home, f"{name}-{own}-games-read-by-{visitor}": away}
        readings.append([home, away])
    return readings


def _crossing(readings: Sequence[Sequence[RunPlan]], options: Table) -> StepPlan:
    if "target" in options:
        raise UsageError("[crossed] is about the author, so its [probe] takes no `target`.")
    runs = tuple(run for both in readings for run in both)
    tests = [test for run in runs for test in _tests("probe", run)]
    tests += _tests("crossed", runs[0], runs[1:])
    return _checked(StepPlan("crossed", runs, tuple(tests), options))


def _subjects(analysis: type[Analysis], readings: list[list[RunPlan]]) -> list[tuple[RunPlan, ...]]:
    found: list[tuple[RunPlan, ...]] = []
    for runs in readings:
        read = [run for run in runs if run.reader]
        if analysis.subject == "games":
            found += [(run,) for run in runs]
        elif analysis.subject == "two readings":
            found += [(read[0], other) for other in read[1:]]
        else:
            own_only = analysis.subject == "own reading"
            found += [(run,) for run in read if not (own_only and run.source)]
    if not found:
        needs = {
            "two readings": "a second reading of the games. Name another model in `readers`",
            "own reading": "a local `model` that plays, and `layers` other than none",
        }.get(
            analysis.subject, "activations. Keep some `layers` of a local `model` or of `readers`"
        )
        raise UsageError(f"It needs {needs}.")
    return found


def _spanning(layouts: Sequence[Layout]) -> Iterator[StepPlan]:
    cell = layouts[0].cell
    runs = list({run.key: run for layout in layouts for run in layout.runs.values()}.values())
    by_reader: dict[str | None, list[RunPlan]] = defaultdict(list)
    for run in runs:
        by_reader[_revision(run)].append(run)
    for action, options in cell.analyses:
        with naming(f"[blocks.{cell.block}.{action}]" if cell.block else f"[{action}]"):
            if ANALYSES.find(action).subject == "games":
                yield StepPlan(action, tuple(runs), (), options)
            elif ANALYSES.find(action).subject == "one reader":
                sets = [each for reader, each in by_reader.items() if reader and len(each) > 1]
                if not sets:
                    raise UsageError("It needs two runs that one model read. Add a [grid].")
                yield from (_checked(StepPlan(action, tuple(each), (), options)) for each in sets)


def _checked(step: StepPlan) -> StepPlan:
    """Refuse now what the analysis would refuse once its games were played."""
    for run in step.runs:
        if run.reader and isinstance(step.spec, Analysis):
            sizes = run.games, run.groups, run.layers, run.components, run.reader.size.layers
            step.spec.check(PlannedRun(run.setting.game, *sizes))
    return step


def _tests(action: str, run: RunPlan, others: Sequence[RunPlan] = ()) -> tuple[Test, ...]:
    questions = ANALYSES.find(action).questions_for(run.setting.game)
    return tuple(Test(q.name, run.key, tuple(other.key for other in others)) for q in questions)


def _revision(run: RunPlan) -> str | None:
    return run.reader.revision if run.reader else None
