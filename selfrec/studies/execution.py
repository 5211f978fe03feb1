"""Doing a study's steps. One that fails is recorded, and costs only the steps that need it."""

import gc
import shutil
import traceback
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from selfrec.analyses.probe.run import identify
from selfrec.analyses.probe.spec import ProbeSpec
from selfrec.core.analysis import analysis_of
from selfrec.core.atomic import writing_to
from selfrec.core.calls import Call
from selfrec.core.capabilities import game_verdicts
from selfrec.core.errors import UsageError, first_line, warn
from selfrec.core.findings import cautioned
from selfrec.core.progress import progress
from selfrec.models.loading.files import ADAPTER
from selfrec.models.model import HookedModel
from selfrec.results import Result, jsonable
from selfrec.run import Run
from selfrec.runner.play import play, read
from selfrec.store.analyses import AnalysisStore
from selfrec.store.manifest import FILE_NAME
from selfrec.store.migrate import fault_of_run, marked
from selfrec.store.study import Results
from selfrec.studies.catalogue import Model
from selfrec.studies.estimate import seconds_of
from selfrec.studies.export.files import Export
from selfrec.studies.layout import StepPlan, compares_arms
from selfrec.studies.organism.training import organism
from selfrec.studies.runs import RunPlan
from selfrec.studies.tables import only
from selfrec.studies.teaching import Taught
from selfrec.teaching.run import teach


class _Compared(Run):
    """A run in a comparison that was planned before its games were played.

    A plan may hold it against several readings, or for several effects. The family corrects those
    tests together, so none is a further attempt at another.
    """

    @cached_property
    def _analyses(self) -> AnalysisStore:
        return AnalysisStore(self._whole_run, planned=True)


class Execution:
    """Each model is loaded when a step first needs it, and dropped after its last step."""

    def __init__(self, export: Export) -> None:
        self.export, self.store, self.registration = export, export.store, export.registration
        self._loaded: dict[Model, HookedModel] = {}
        self._load_errors: dict[Model, str] = {}

    def run(self, todo: Sequence[StepPlan], description: str) -> None:
        """Do the steps that `remaining` gave, in order."""
        uses = Counter(model for step in todo for model in step.models)
        entries = self.registration.steps
        weights = list(seconds_of(todo, self.export))
        with progress(description, total=sum(weights)) as bar:
            for number, (step, weight) in enumerate(zip(todo, weights, strict=True), start=1):
                label = entries[step.key].label
                bar.set_postfix_str(f"step {number} of {len(todo)}: {label}", refresh=False)
                bar.update(0)
                with self.store.locked(f"step-{step.key}"):  # Shards may share their lessons.
                    if not self.is_done(step):
                        self.store.save_record(step.key, **self._attempt(step))
                uses.subtract(step.models)
                self._unload([model for model in self._loaded if uses[model] <= 0])
                self.export.draw(step.key)
                bar.update(weight)

    def remaining(self, steps: Sequence[StepPlan]) -> list[StepPlan]:
        """A run that has lost games or was replaced is made again, and then analysed again."""
        made = [step for step in steps if step.makes_run and self.store.succeeded(step.key)]
        checked = progress("Checking stored runs", made)
        lost = {step.runs[0].key for step in checked if not self._has_its_run(step)}
        # The plan's other steps too, since those that span runs are done in a later call.
        for key in (*(step.key for step in steps), *self.registration.versions[-1].steps):
            if lost.intersection(self.registration.steps[key].runs):
                self.store.forget(key)
        return [step for step in steps if not self.is_done(step)]

    def is_done(self, step: StepPlan) -> bool:
        """A block's step keeps its key when the block gains a reader, and is then done again."""
        record = self.store.record(step.key)
        return bool(
            record
            and not (record.error or record.out_of_date)
            and set(record.runs) == {run.key for run in step.runs}
            and len(self.store.results(step.key)) == len(record.results)
            and not (step.adapter and not (self._adapter(step.adapter) / ADAPTER).is_file())
        )

    def _has_its_run(self, step: StepPlan) -> bool:
        """Damaged chunks are set aside first, so that they count as missing."""
        run, path = step.runs[0], self._path(step.runs[0])
        if manifest := self.store.manifest(path.name):
            chunks = manifest.chunks(path)
            ids = range(run.games) if run.function == "play" else ()
            chunks.missing([*ids, *(i for chunk in chunks.readable() for i in chunk.game_ids)])
        return self.store.holds_run(step.key, path.name, run.games)

    def _attempt(self, step: StepPlan) -> dict[str, Any]:
        """Do a step, store its results, and return the fields of its record."""
        store, labels = self.store, self.registration.labels(step.key)
        for plan in filter(None, [step.runs[0].source]) if step.makes_run else step.runs:
            if not store.succeeded(StepPlan.making(plan).key):
                return {"error": f"It needs the run {self._path(plan).name}, which failed."}
        record: dict[str, Any] = {"runs": [run.key for run in step.runs]}
        try:
            runs = [] if step.makes_run else [Run(self._path(plan)) for plan in step.runs]
            if step.makes_run:
                results = self._make(plan := step.runs[0])
                record["run_checksum"] = store.run_checksum(self._path(plan).name, plan.games)
            elif taught := step.adapter:
                out, model = self._adapter(taught), self._model(taught.base)
                results = {"": teach(runs[0], out=out, model=model, **taught.options)}
            else:
                results = self._analyse(step, runs)
            for part, result in results.items():
                self.export.write_tables(labels[part], result)
            return record | {"results": store.save_results(step.key, results, runs)}
        except Exception as error:  # Of any kind: the other steps must not be lost to it.
            is_ours = isinstance(error, UsageError)
            cause = str(error) if is_ours else f"{type(error).__name__}: {first_line(error)}"
            warn(f"{labels['']} failed, and the rest go on. {cause}")
            return {"error": cause, "traceback": traceback.format_exc()}

    def _make(self, plan: RunPlan) -> Results:
        """Play or read a run. Its result holds the verdicts that need no activations."""
        self._start_from_fewer_games(plan)
        options = plan.arguments(self._model)
        if plan.source:
            options["source"] = self._path(plan.source)
        function: Any = play if plan.function == "play" else read
        run: Run = function(out=self._path(plan), **options)
        if (held := len(run.game_ids)) != plan.games:
            advice = "Run the study again." if held < plan.games else "Choose another `out`."
            raise UsageError(
                f"{run.path} holds {held} games, and the plan asks for {plan.games}. {advice}"
            )
        verdicts = {} if plan.source else game_verdicts(run.game, run.games)
        verdicts = cautioned(verdicts, run.cautions())
        verdicts = marked(verdicts, lambda _: fault_of_run(run))
        return {"": Result(name=plan.function, verdicts=verdicts)} if verdicts else {}

    def _start_from_fewer_games(self, plan: RunPlan) -> None:
        """Extend a copy, so that the smaller run stays as its verdicts found it."""
        smaller, path = self.registration.runs[plan.key].extends, self._path(plan)
        if smaller and (self.store.folder / smaller / FILE_NAME).exists() and not path.exists():
            draft = self.store.hidden / "copying" / path.name
            with writing_to(path):
                shutil.rmtree(draft, ignore_errors=True)
                shutil.copytree(self.store.folder / smaller, draft)
                draft.rename(path)

    def _analyse(self, step: StepPlan, runs: list[Run]) -> Results:
        options = {name: vars(step.spec)[name] for name in step.options}
        if (entry := self.registration.steps[step.key]).permutations:
            options["permutations"] = entry.permutations
        models, given = tuple(map(self._model, step.models)), step.runs[0].options
        # Fitting takes one device, and a loaded model brings its own.
        device = None if given.get("device") == "auto" else given.get("device")
        kind = analysis_of(step.action)
        how: dict[str, Any] = {"batch_size": given.get("batch_size"), "device": device}
        if compares_arms(step.runs):  # Each arm is both tested and held against another.
            how["save"] = False
        if kind.subject == "two readings" and entry.family != "exploratory":
            runs = [_Compared(run.path) for run in runs]
        if models:
            how |= {"model": models[0], "models": models[:2]}
            how |= {"device": None} if kind.passes else {}
        # An analysis's own option of the same name decides its result, and is the plan's to give.
        incidental = {name for name, field in kind.model_fields.items() if field.exclude}
        how = only(how, incidental)
        if step.action != "crossed":
            result = kind.on(runs, **options | how).result()
            return {"": replace(result, tables={}, charts=[]) if step.only_verdicts else result}
        # The command of this name plays its own games, so these runs are given in Python.
        call = Call.of(kind.name, kind.on(runs, **options), [str(run.path) for run in runs])
        call = call.given_code("design", repr(jsonable(options))).of_class(kind)
        results = {"": kind.on(runs, design=options, call=call, **options, **how).result()}
        for plan, run in zip(step.runs, runs, strict=True):  # It has saved a probe with each run.
            name, settings = identify(run, ProbeSpec.of(**options))
            saved = (each for each in reversed(run.history(name)) if not each.stale)
            results[plan.key] = next(each for each in saved if each.settings == jsonable(settings))
        return results

    def _path(self, run: RunPlan) -> Path:
        return self.export.folder_of(run.key)

    def _adapter(self, model: Taught) -> Path:
        folder = self.store.folder / self.registration.adapters[model.key]
        return folder / "checkpoints" / f"step-{model.checkpoint}" if model.checkpoint else folder

    def _model(self, model: Model) -> HookedModel:
        """One that failed to load is not tried again."""
        if model in self._load_errors:
            raise UsageError(self._load_errors[model])
        if model not in self._loaded:
            try:
                self._loaded[model] = self._load(model)
            except UsageError as error:
                self._load_errors[model] = str(error)
                raise
        return self._loaded[model]

    def _load(self, model: Model) -> HookedModel:
        if isinstance(model, Taught):
            if not self.store.succeeded(model.key):
                label = self.registration.steps[model.key].label
                raise UsageError(f"It needs the step {label}, which failed.")
            return model.loading.load(self._adapter(model), **model.parts)
        if not (recipe := model.organism):
            loaded = model.loading.load(model.in_memory or model.name, **model.parts)
            if loaded.revision != model.revision:
                raise UsageError(f"{model.name} has changed since the plan was checked.")
            return loaded
        name = self.registration.organisms[model.revision]
        folder, draft = self.store.folder / name, self.store.hidden / "training" / name
        with self.store.locked(f"organism-{name}"):
            if not (folder / "config.json").exists():
                shutil.rmtree(draft, ignore_errors=True)  # A killed process may have left one.
                organism(draft, **recipe.model_dump())
                with writing_to(folder):
                    draft.replace(folder)
        loaded = model.loading.load(folder)
        if loaded.record().organism != recipe.kind:
            raise UsageError(f"{folder} holds another model than that organism. Move it.")
        return loaded

    def _unload(self, models: Sequence[Model]) -> None:
        for model in models:
            del self._loaded[model]
        if models:
            gc.collect()  # A bridge and its hooks refer to each other.
            torch.cuda.empty_cache()
