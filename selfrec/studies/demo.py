"""`selfrec.demo`."""

import tomllib
from pathlib import Path

from selfrec.core.errors import UsageError, require_range
from selfrec.core.spec import takes
from selfrec.models.loading import Loading
from selfrec.models.torch_state import with_torch_defaults
from selfrec.results import Result
from selfrec.runner.filling import MAX_GAMES
from selfrec.studies.plan import read_plan
from selfrec.studies.spec import DemoSpec
from selfrec.studies.study import Conductor

PLAN = Path(__file__).with_name("demo.toml")
_ON_THE_MODEL = ("panel", "twin")
_HOW = ("device", "dtype", "batch_size")
_LEAST_GAMES = 16


@takes(DemoSpec)
@with_torch_defaults
def demo(spec: DemoSpec) -> Result:
    model, games = spec.model, spec.games
    require_range("`games`", games, _LEAST_GAMES, MAX_GAMES)
    loaded = {}
    if not isinstance(model, str | Path):
        in_memory = Loading.of(spec).load(model)
        model, loaded = in_memory.name, {in_memory.name: in_memory}
    tables = tomllib.loads(PLAN.read_text(encoding="utf-8"))
    tables["play"] |= {"model": model, "games": games}
    how = {name: value for name in _HOW if (value := getattr(spec, name)) is not None}
    for block in _ON_THE_MODEL:
        tables["blocks"][block]["play"] |= how
    result, report = Conductor(read_plan(tables), Path(spec.out).expanduser(), {}, loaded).run()
    if report is None or result.summary["failed"]:
        raise UsageError(result.notes[0])
    return report
