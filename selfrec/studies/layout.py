"""From a plan to its runs, and the steps that make and analyse them. All are checked."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product
from pathlib import PurePath
from typing import Any, NamedTuple, Self

from selfrec.analyses.behaviour import AVAILABLE
from selfrec.core.analysis import Analysis, PlannedRun, analysis_of
from selfrec.core.arguments import conform
from selfrec.core.capabilities import HasVerdicts
from selfrec.core.errors import UsageError
from selfrec.core.progress import progress
from selfrec.core.seeds import digest
from selfrec.core.spec import Spec
from selfrec.results import jsonable
from selfrec.studies.catalogue import Model
from selfrec.studies.grid import GridPoint, require_few_runs
from selfrec.studies.plan import Plan
from selfrec.studies.recipes import crossed_halves
from selfrec.studies.runs import FURTHER_READINGS, PARTS, RunPlan, RunPlanner, game_of
from selfrec.studies.tables import Table, as_list, did_you_mean, naming, without
from selfrec.studies.teaching import Course, Taught

_LONGEST_NAME = 120


class Test(NamedTuple):
    """One verdict of the family. Runs are named by their keys."""

    verdict: str
    run: str
    also: tuple[str, ...] = ()
    """The other runs that it also applies to."""


@dataclass(frozen=True)
class StepPlan:
    action: str
    """`play`, `read`, `crossed`, `teach`, or the name of an analysis."""
    runs: tuple[RunPlan, ...]
    tests: tuple[Test, ...] = ()
    options: Table = field(default_factory=dict)
    only_verdicts: bool = False
    """It keeps no tables or figures: they cover the whole block, or its run is a checkpoint's."""
    confirms: str | None = None
    """The key of the step that it repeats on new games."""
    adapter: Taught | None = None
    """What it teaches."""

    @classmethod
    def making(cls, run: RunPlan, tests: tuple[Test, ...] = ()) -> Self:
        return cls(run.function, (run,), tests)

    @property
    def makes_run(self) -> bool:
        return self.action in ("play", "read")

    @property
    def analysis(self) -> type[Analysis] | None:
        return None if self.makes_run or self.adapter else analysis_of(self.action)

    @property
    def is_of_block(self) -> bool:
        subject = analysis_of(self.action).subject
        return subject in ("one reader", "games") and not self.only_verdicts

    @property
    def models(self) -> list[Model]:
        """The local models that it must load."""
        if self.adapter:
            return [self.adapter.base]
        if self.action == "play":
            return self.runs[0].players
        if self.action == "read":
            return list(dict.fromkeys(filter(None, [self.runs[0].reader, *self.runs[0].players])))
        if {"model", "models"} & vars(self.spec).keys():
            return [run.reader for run in self.runs if run.reader]
        return []

    @cached_property
    def spec(self) -> Spec:
        return self.analysis.planned(self.options) if self.analysis else Spec()

    @cached_property
    def key(self) -> str:
        if self.adapter:
            return self.adapter.key
        options = jsonable(self.spec.model_dump(exclude_defaults=True))
        if self.only_verdicts:
            return digest([self.action, options, self.runs[0].key, "verdicts"])
        # A block's measures test nothing, so a further reader is no change of plan.
        of_games = self.analysis and self.analysis.subject == "games"
        runs = [run.key for run in self.runs if not (of_games and run.source)]
        return digest([self.action, options, runs])


@dataclass
class Layout:
    """The runs and steps of one point of a grid."""

    point: GridPoint
    runs: dict[str, RunPlan] = field(default_factory=dict)
    """By the name that each one's folder should have."""
    steps: list[StepPlan] = field(default_factory=list)


def lay_out(plan: Plan, planner: RunPlanner) -> tuple[list[Layout], list[StepPlan]]:
    """Each grid point's runs and steps, and the steps that take a whole block's runs."""
    blocks: dict[str, dict[str, Layout]] = defaultdict(dict)
    count = 0
    with naming(plan.name):
        for point in progress("Checking the plan", plan.points):
            with naming(point.place):
                layout = lay_out_point(point, planner)
                key = digest([run.key for run in layout.runs.values()])
                if (twin := blocks[point.block].setdefault(key, layout)) is not layout:
                    raise UsageError(
                        f"It is the same run as {twin.point.place}, and would pass for its "
                        "replication. Take one of the two out of [grid]."
                    )
            require_few_runs(count := count + len(layout.runs))
        block_steps = [
            step for block in blocks.values() for step in _block_steps([*block.values()])
        ]
    return [layout for block in blocks.values() for layout in block.values()], block_steps


def lay_out_point(point: GridPoint, planner: RunPlanner, suffix: str = "") -> Layout:
    name = _name(point, point.columns) or "run"
    layout, settings = Layout(point), dict(point.settings)
    analyses = [each for each in point.analyses if analysis_of(each[0]).subject != "one reader"]
    if point.teach is not None:
        readings = _teach(layout, suffix, planner)
    elif point.kind == "crossed":
        readings = _cross(layout, name + suffix, settings, planner)
        probing = [options for action, options in analyses if action == "probe"]
        analyses = [each for each in analyses if each[0] != "probe"]
    else:
        settings = without(settings, FURTHER_READINGS)
        plays = point.kind == "play"
        first = planner.play(settings) if plays else planner.read(settings, point.offered)
        readings = [_read_by_all(layout, name + suffix, first, planner)]

    _add_rewrites(layout, readings, planner)
    for first, *again in readings:
        alike = tuple(run.key for run in again if not (run.arm or run.is_rewrite))
        available = Test(AVAILABLE.name, first.key, alike)
        tests = (available,) * isinstance(first.setting.game, HasVerdicts)
        layout.steps += [StepPlan.making(first, tests), *map(StepPlan.making, again)]
    if point.kind == "crossed":
        seed = conform("seed", point.settings.get("seed", 0), int)
        layout.steps += [_crossed_step(readings, {"seed": seed} | o) for o in probing or [{}]]
    for action, options in analyses:
        with naming(f"[{action}]"):
            only_verdicts = analysis_of(action).subject == "games"
            for runs in _subjects(analysis_of(action), readings):
                *others, tested = runs[::-1] if compares_arms(runs) else runs
                if (tests := _tests(action, tested, others)) or not only_verdicts:
                    step = StepPlan(action, runs, tests, options, only_verdicts)
                    layout.steps.append(_checked(step))
    layout.steps += _curve_steps(layout)
    return layout


def _teach(layout: Layout, suffix: str, planner: RunPlanner) -> list[list[RunPlan]]:
    """Add the lessons and the teaching. Returns the arms, with those of the same games together."""
    point = layout.point
    course = Course(point, planner, _name(point, point.teaching_columns))
    layout.runs[slug([point.block, "lessons"])] = lessons = course.lessons
    layout.steps.append(StepPlan.making(lessons))
    layout.steps += [StepPlan("teach", (lessons,), adapter=a) for a in course.adapters.values()]
    name = _name(point, point.untaught_columns, "before") + suffix
    readings = [_read_by_all(layout, name, course.before, planner)]
    for ending, run in course.arms():
        layout.runs[name := _name(point, point.columns, ending) + suffix] = run
        if run.source and not run.is_aside:
            readings[0].append(run)
        elif not run.is_aside:
            readings.append(_read_by_all(layout, name, run, planner))
    return readings


def _curve_steps(layout: Layout) -> list[StepPlan]:
    """Each checkpoint gets the analyses that test `after` alone. None of its steps is a test."""
    after = [run.key for run in _in_arm("after", layout.runs.values())]
    steps = [step for step in layout.steps if [run.key for run in step.runs] == after]
    return [
        replace(step, runs=(run,), tests=(), only_verdicts=not step.makes_run)
        for run in _in_arm("checkpoint", layout.runs.values())
        for step in steps
        if step.tests or step.makes_run
    ]


def _in_arm(name: str, runs: Iterable[RunPlan]) -> list[RunPlan]:
    return [run for run in runs if run.arm and run.arm.name == name]


def compares_arms(runs: Sequence[RunPlan]) -> bool:
    """Then the first is the one that is tested, and the second is what it is held against."""
    return len(runs) == 2 and all(run.arm for run in runs)


def slug(words: Sequence[str]) -> str:
    """A name for a file or a folder, on any system."""
    return re.sub(r"[^A-Za-z0-9_.+]+", "-", "-".join(words))[:_LONGEST_NAME].strip("-.")


def _name(point: GridPoint, columns: Table, ending: str = "") -> str:
    words = (_word(key.removeprefix("teach."), value) for key, value in columns.items())
    return slug([point.block, *words, ending])


def _word(key: str, value: Any) -> str:
    if isinstance(value, list):
        return "+".join(_word(key, item) for item in value)
    return PurePath(value).name[:60] if isinstance(value, str) else f"{key}-{value}".lower()


def _read_by_all(layout: Layout, name: str, first: RunPlan, planner: RunPlanner) -> list[RunPlan]:
    """A run, and its games as each of `readers` reads them."""
    runs = {name: first}
    for reader in as_list(layout.point.settings.get("readers", [])):
        again = planner.read_again(first, "readers", reader)
        if again.reader and all(_revision(run) != again.reader.revision for run in runs.values()):
            called = f"{name}-read-by-{slug([_word('', reader)])}"
            runs[f"{called}-{len(runs)}" if called in runs else called] = again
    layout.runs |= runs
    return list(runs.values())


def _add_rewrites(layout: Layout, readings: list[list[RunPlan]], planner: RunPlanner) -> None:
    """Each run's own reader, and a taught one, read it again after each of `rewrites`."""
    rewrites = as_list(layout.point.settings.get("rewrites", []))
    names = {run.key: name for name, run in layout.runs.items()}
    for runs in readings:
        for run, each in product([runs[0], *_in_arm("after", runs[1:])], rewrites):
            with naming("rewrites"):
                again = planner.rewritten(run, each)
            if all(again.key != other.key for other in runs):
                by = each["rewrite"] if isinstance(each, dict) else each
                name = f"{names[run.key]}-rewritten-by-{slug([_word('', by)])}"
                layout.runs[f"{name}-{len(runs)}" if name in layout.runs else name] = again
                runs.append(again)


def _cross(layout: Layout, name: str, settings: Table, planner: RunPlanner) -> list[list[RunPlan]]:
    """Each of two models' games, as it reads them and as the other does."""
    for key in settings:
        if key not in ("model", "models", "other") and did_you_mean(key, ("models", "other")):
            raise UsageError(f"There is no key {key!r}.{did_you_mean(key, ('models', 'other'))}")
    models, other = settings.pop("models", None), settings.pop("other", None)
    if not (isinstance(models, list) and len(models) == 2 and isinstance(other, str)):
        raise UsageError("[crossed] needs a list of two `models`, and the third author as `other`.")
    if unusable := [key for key in (*FURTHER_READINGS, "window_model", *PARTS) if key in settings]:
        raise UsageError(f"[crossed] names its own models, so it takes no `{unusable[0]}`.")
    if settings.get("layers") == "none":
        raise UsageError("[crossed] needs `layers` other than none.")
    options, readings = planner.options(settings), []
    pair = [planner.local("models", model, options) for model in models]
    find = partial(planner.local, "other", options=options)
    halves = crossed_halves(game_of(settings), settings, options.get("seed", 0), pair, other, find)
    for half, host, visitor in zip(halves, models, models[::-1], strict=True):
        home = planner.play(half.settings | {"model": host})
        away = planner.read_again(home, "models", visitor)
        layout.runs |= {f"{name}-{half.name}": home, f"{name}-{half.reading}": away}
        readings.append([home, away])
    return readings


def _crossed_step(readings: Sequence[Sequence[RunPlan]], options: Table) -> StepPlan:
    """It probes each of the four runs, and tests the pair of models."""
    if "target" in options:
        raise UsageError("[crossed] is about the author, so its [probe] takes no `target`.")
    runs = tuple(run for both in readings for run in both)
    tests = [test for run in runs for test in _tests("probe", run)]
    tests += _tests("crossed", runs[0], runs[1:])
    return _checked(StepPlan("crossed", runs, tuple(tests), options))


def _subjects(analysis: type[Analysis], readings: list[list[RunPlan]]) -> list[tuple[RunPlan, ...]]:
    """The runs that each of an analysis's steps takes."""
    found: list[tuple[RunPlan, ...]] = []
    for runs in readings:
        read = [run for run in runs if run.reader]
        if analysis.subject == "games":
            found += [(run,) for run in runs]
        elif analysis.subject == "two readings":
            after = _in_arm("after", runs[1:])
            found += [(read[0], run) for run in read[1:] if not (run.arm or run.is_rewrite)]
            if analysis.name == "compare":  # The others need both readings to hold the same texts.
                found += [(run.source, run) for run in read if run.source and run.is_rewrite]
            # That a placebo's change is not detected does not show that the real one is larger.
            for run in (run for run in runs[1:] if run.arm):
                found.append((run, runs[0] if run is after[0] else after[0]))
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


def _block_steps(layouts: Sequence[Layout]) -> Iterator[StepPlan]:
    point = layouts[0].point
    runs = list({run.key: run for layout in layouts for run in layout.runs.values()}.values())
    runs = [run for run in runs if not run.is_aside]
    by_reader: dict[str | None, list[RunPlan]] = defaultdict(list)
    for run in runs:
        by_reader[_revision(run)].append(run)
    for action, options in point.analyses:
        with naming(f"[blocks.{point.block}.{action}]" if point.block else f"[{action}]"):
            if analysis_of(action).subject == "games":
                yield StepPlan(action, tuple(runs), (), options)
            elif analysis_of(action).subject == "one reader":
                sets = [each for reader, each in by_reader.items() if reader and len(each) > 1]
                if not sets:
                    raise UsageError("It needs two runs that one model read. Add a [grid].")
                yield from (_checked(StepPlan(action, tuple(each), (), options)) for each in sets)


def _checked(step: StepPlan) -> StepPlan:
    """Refuse now what the analysis would refuse once its games were played."""
    for run in step.runs:
        if run.reader and isinstance(step.spec, Analysis):
            sizes = run.games, run.groups, run.layers, run.components, run.reader.layers
            step.spec.check(PlannedRun(run.setting.game, *sizes))
    return step


def _tests(action: str, run: RunPlan, others: Sequence[RunPlan] = ()) -> tuple[Test, ...]:
    questions = analysis_of(action).questions_for(run.setting.game)
    return tuple(Test(q.name, run.key, tuple(other.key for other in others)) for q in questions)


def _revision(run: RunPlan) -> str | None:
    return run.reader.revision if run.reader else None
