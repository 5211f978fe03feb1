"""`selfrec.random_reader`."""

from dataclasses import replace
from typing import Any, cast

from selfrec.analyses.probe.spec import RANDOM_READER
from selfrec.core.errors import UsageError
from selfrec.core.recipes import ModelRecord
from selfrec.core.spec import takes
from selfrec.models.loading import Loading
from selfrec.models.torch_state import with_torch_defaults
from selfrec.run import Run, open_run
from selfrec.runner.play import read
from selfrec.studies.spec import RandomReaderSpec


@takes(RandomReaderSpec)
@with_torch_defaults
def random_reader(spec: RandomReaderSpec) -> Run:
    run = open_run(spec.run)
    reader = run.reader
    recipe = cast(ModelRecord, run.manifest.reader_model).recipe
    if recipe.random_weights:
        raise UsageError(f"{run.path} was itself read with random weights. Give the original run.")
    bare = recipe.model_copy(update={"random_weights": True, "adapter": None, "quantize": None})
    untrained = replace(Loading.of(spec), dtype=reader.dtype).again(bare, spec.model)
    if untrained.revision != bare.revision:
        raise UsageError(f"{untrained.name} is not the model that read {run.path}. Give that one.")
    out = run.path / RANDOM_READER
    kept: dict[str, Any] = {"layers": run.layers, "components": list(run.components)}
    return read("run", run, model=untrained, out=out, batch_size=spec.batch_size, **kept)
