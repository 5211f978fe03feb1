"""Doing a study's steps. One that fails is recorded, and costs only the steps that need it."""

import shutil
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePath
from typing import Any, cast

import torch

import selfrec
from selfrec.analyses.crossed.run import judge_crossed
from selfrec.analyses.probe.spec import ProbeSpec
from selfrec.core.analysis import Analysis
from selfrec.core.atomic import writing_to
from selfrec.core.errors import UsageError, first_line, warn
from selfrec.core.findings import Verdict, cautioned
from selfrec.core.progress import progress
from selfrec.models.loading import usable_device
from selfrec.results import Result, jsonable
from selfrec.run import Run
from selfrec.store import migrate
from selfrec.store.manifest import FILE_NAME, read_manifest
from selfrec.store.migrate import MENDED_IN, fault_of_run, marked
from selfrec.studies.catalogue import Model
from selfrec.studies.estimate import seconds_for
from selfrec.studies.layout import StepPlan
from selfrec.studies.outcomes import Outcome, Outcomes, checksum_of
from selfrec.studies.registration import WORKINGS, Registration
from selfrec.studies.rehearsal import CHOICES, LOADING, RunPlan, with_each
from selfrec.studies.shelf import Shelf


def models_of(step: StepPlan) -> list[Model]:
    """Those that must be loaded."""
    if step.action == "play":
        found: list[Model] = []
        with_each(step.runs[0].setting.arguments, found.append, Model)
        return found
    if (
        step.action != "crossed"
        and step.analysis
        and not {"model", "models"} & {*step.analysis.model_fields}
    ):
        return []
    return [run.reader for run in step.runs if run.reader]


@dataclass(frozen=True)
class Work:
    folder: Path
    registration: Registration
    shelf: Shelf
    formats: tuple[str, ...]

    @property
    def outcomes(self) -> Outcomes:
        return Outcomes(self.folder)

    def do(self, steps: Iterable[StepPlan], description: str) -> None:
        """Those that are not done yet, in order."""
        todo = self._remaining(list({step.key: step for step in steps}.values()))
        self.shelf.reserve(model for step in todo for model in models_of(step))
        entries = self.registration.steps
        weights = [seconds_for(step, entries[step.key].permutations) for step in todo]
        with progress(description, total=sum(weights)) as bar:
            for number, (step, weight) in enumerate(zip(todo, weights, strict=True), start=1):
                entry = entries[step.key]
                bar.set_postfix_str(f"step {number} of {len(todo)}: {entry.label}", refresh=False)
                bar.update(0)
                self.outcomes.put(step.key, self._attempt(step))
                self.shelf.release(models_of(step))
                self.outcomes.draw(step.key, entry, self.formats)
                bar.update(weight)

    def _remaining(self, steps: Sequence[StepPlan]) -> list[StepPlan]:
        """A run that has lost games or was replaced is made again, and then analysed again."""
        made = [s.runs[0] for s in steps if not s.analysis and self.outcomes.succeeded(s.key)]
        lost = {
            run.key for run in progress("Checking stored runs", made) if not self._is_whole(run)
        }
        for step in steps:
            if self._lacks_a_reader(step):
                self.outcomes.forget(step.key)
            elif lost.isdisjoint(run.key for run in step.runs):
                self._review_if_older(step)
        # The plan's other steps too, since those that span runs are done in a later call.
        for key in (*(step.key for step in steps), *self.registration.versions[-1].steps):
            if lost.intersection(self.registration.steps[key].runs):
                self.outcomes.forget(key)
        return [step for step in steps if not self.outcomes.succeeded(step.key)]

    def _review_if_older(self, step: StepPlan) -> None:
        """Do again what is out of date, which is the same attempt. Faulty games are only marked."""
        done = self.outcomes.get(step.key)
        if not done or done.error or done.format_version >= MENDED_IN:
            return
        runs = [Run(self._path(run)) for run in step.runs]
        if fault := next(filter(None, map(fault_of_run, runs)), None):
            for key, plain in done.verdicts.items():
                found = {name: Verdict(**migrate.verdict(name, v)) for name, v in plain.items()}
                done.verdicts[key] = _plain(marked(found, lambda _: fault))
            self.outcomes.put(step.key, done)
            return
        if not step.analysis:
            is_out_of_date = any(run.games != run.records for run in runs)
        elif not step.tests:
            is_out_of_date = step.action in ("transfer", "behaviour")
        else:
            saved = (
                v for run in runs for result in run.history() for v in result.verdicts.values()
            )
            is_out_of_date = any(verdict.out_of_date for verdict in saved)
        if is_out_of_date:
            self.outcomes.forget(step.key)

    def _lacks_a_reader(self, step: StepPlan) -> bool:
        if not (step.analysis and step.analysis.subject == "games"):
            return False
        done = self.outcomes.get(step.key)
        return bool(done and done.facts.get("readings", []) != _readings(step))

    def _is_whole(self, run: RunPlan) -> bool:
        try:
            store = read_manifest(self._path(run)).chunks(self._path(run))
        except UsageError:
            return False
        ids = range(run.games) if run.function == "play" else ()
        store.missing([*ids, *(i for chunk in store.readable() for i in chunk.game_ids)])
        made = self.outcomes.get(StepPlan(run.function, (run,)).key)
        return bool(made and made.is_of(self._path(run)))

    def _attempt(self, step: StepPlan) -> Outcome:
        needed = step.runs if step.analysis else filter(None, [step.runs[0].source])
        for run in needed:
            if not self.outcomes.succeeded(StepPlan(run.function, (run,)).key):
                return Outcome(error=f"It needs the run {self._path(run).name}, which failed.")
        try:
            return self._analyse(step) if step.analysis else self._make(step.runs[0])
        except Exception as error:  # Of any kind: the other cells must not be lost to it.
            is_ours = isinstance(error, UsageError)
            cause = str(error) if is_ours else f"{type(error).__name__}: {first_line(error)}"
            warn(f"{self.registration.steps[step.key].label} failed, and the rest go on. {cause}")
            return Outcome(error=cause, traceback=traceback.format_exc())

    def _make(self, plan: RunPlan) -> Outcome:
        self._start_from_fewer_games(plan)
        # Each model arrives loaded, with these applied.
        options = {k: v for k, v in plan.options.items() if k not in (*LOADING, *CHOICES)}
        options |= with_each(plan.setting.arguments, self.shelf.get, Model)
        options |= {"source": self._path(plan.source)} if plan.source else {}
        options |= (
            {"model": self.shelf.get(plan.reader)}
            if plan.function == "read" and plan.reader
            else {}
        )
        run: Run = getattr(selfrec, plan.function)(out=self._path(plan), **options)
        if (held := len(run.game_ids)) != plan.games:
            advice = "Run the study again." if held < plan.games else "Choose another `out`."
            raise UsageError(
                f"{run.path} holds {held} games, and the plan asks for {plan.games}. {advice}"
            )
        verdicts = {} if plan.source else cautioned(run.game.verdicts(run.games), run.cautions())
        verdicts = (
            {name: run.verdicts[name] for name in verdicts} if fault_of_run(run) else verdicts
        )
        return Outcome(verdicts={plan.key: _plain(verdicts)}, facts=_facts(run))

    def _start_from_fewer_games(self, plan: RunPlan) -> None:
        """From a copy, so that the smaller run stays as its verdicts found it."""
        entry, path = self.registration.runs[plan.key], self._path(plan)
        if path.exists() or not (
            entry.extends and (self.folder / entry.extends / FILE_NAME).exists()
        ):
            return
        draft = self.folder / WORKINGS / "copying" / entry.folder
        with writing_to(path):
            shutil.rmtree(draft, ignore_errors=True)
            shutil.copytree(self.folder / entry.extends, draft)
            draft.rename(path)

    def _analyse(self, step: StepPlan) -> Outcome:
        entry, runs = self.registration.steps[step.key], [Run(self._path(r)) for r in step.runs]
        options = {name: vars(step.spec)[name] for name in step.options}
        options |= {"permutations": entry.permutations} if entry.permutations else {}
        results, verdicts = {}, {}
        if step.action == "crossed":
            device = torch.device(usable_device(_device(step.runs[0])))
            pairs = list(zip(runs[::2], runs[1::2], strict=True))
            hosts = [self.shelf.get(run.reader) for run in step.runs[::2] if run.reader]
            result = judge_crossed(pairs, hosts, ProbeSpec.of(**options), options, device)
            for plan, run in zip(step.runs, runs, strict=True):
                probed = [each for each in run.history() if each.analysis == "probe"][-1]
                results[f"{run.path.name}/{PurePath(entry.label).name}-probe"] = probed
                verdicts[plan.key] = probed.verdicts
        else:
            result = self._call(step, cast(Any, step.analysis), runs, options)
        found = {plan.key: verdicts.get(plan.key, {}) | result.verdicts for plan in step.runs}
        for label, each in results.items():
            results[label] = replace(
                each, source=each.source if each.source.name else runs[0].source
            )
        if not step.only_verdicts:
            self.outcomes.keep_results(step.key, {entry.label: result, **results})
        settings = next(iter(results.values()), result).settings
        return Outcome(
            name=result.name,
            verdicts={test.run: _plain(found[test.run]) for test in step.tests or ()},
            facts=jsonable({"settings": settings, "readings": _readings(step)}),
        )

    def _call(
        self, step: StepPlan, kind: type[Analysis], runs: list[Run], options: dict[str, Any]
    ) -> Result:
        first = step.runs[0]
        how = {"batch_size": first.options.get("batch_size"), "device": _device(first)}
        if loaded := tuple(map(self.shelf.get, models_of(step))):
            how |= {"model": loaded[0], "models": loaded}
            how |= {"device": None} if kind.passes else {}
        options = options | {
            name: value for name, value in how.items() if name in kind.model_fields
        }
        return kind.on(runs, **options).result()

    def _path(self, run: RunPlan) -> Path:
        return self.folder / self.registration.runs[run.key].folder


def _readings(step: StepPlan) -> list[str]:
    return [run.key for run in step.runs if run.source]


def _device(run: RunPlan) -> str | None:
    """For fitting, which takes one."""
    device = run.options.get("device")
    return None if device == "auto" else device


def _plain(verdicts: dict[str, Verdict]) -> dict[str, Any]:
    return jsonable({name: asdict(verdict) for name, verdict in verdicts.items()})


def _facts(run: Run) -> dict[str, Any]:
    manifest, game = run.manifest, run.game
    identity, usual = manifest.identity, type(game).model_fields
    settings = {
        name: value
        for name, value in identity.settings.items()
        if name in usual and isinstance(value, str | int | float) and name != "content"
    }
    models = {str(manifest.reader_name): manifest.reader_model} if manifest.reader_model else {}
    models |= {manifest.player_names[seat]: record for seat, record in manifest.models.items()}
    return {
        "game": game.name,
        "games": len(run.game_ids),
        "checksum": checksum_of(run.path, len(run.game_ids)),
        "seed": identity.seed,
        "settings": settings,
        "changed": list(game.model_dump(exclude_defaults=True)),
        "players": manifest.player_names,
        "reader": manifest.reader_name,
        "layers": len(run.layers),
        "components": list(run.components),
        "models": {
            name: {"revision": m.recipe.revision, "precision": m.precision, "organism": m.organism}
            for name, m in models.items()
        },
        "versions": manifest.versions,
    }
