"""`selfrec.random_reader`."""

from pathlib import Path
from typing import Any, cast

from selfrec.analyses.probe.controls import RANDOM_READER
from selfrec.core.arguments import checked
from selfrec.core.errors import UsageError
from selfrec.core.recipes import ModelRecord
from selfrec.models.loading import Loading
from selfrec.models.torch_state import with_torch_defaults
from selfrec.run import Run, RunLike, open_run
from selfrec.runner.read import read


@checked
@with_torch_defaults
def random_reader(
    run: RunLike,
    *,
    model: str | Path | None = None,
    device: str | None = None,
    batch_size: int | None = None,
    trust_remote_code: bool = False,
) -> Run:
    """Read a run's games with its reader's architecture, untrained.

    The new run lies inside the first, where `selfrec.probe` finds it and adds it to the controls.

    Args:
        run: A run, or its folder.
        model: Where the run's reader is now, if its folder has moved.
        device: Where the model runs. By default, CUDA if there is one.
        batch_size: Sequences in one pass. By default, as many as free memory allows.
        trust_remote_code: Run the Python code that comes with the model.
    """
    run = open_run(run)
    reader = run.reader
    recipe = cast(ModelRecord, run.manifest.reader_model).recipe
    if recipe.random_weights:
        raise UsageError(f"{run.path} was itself read with random weights. Give the original run.")
    bare = recipe.model_copy(update={"random_weights": True, "adapter": None, "quantize": None})
    untrained = Loading(device, reader.dtype, trust_remote_code).again(bare, model)
    if untrained.revision != bare.revision:
        raise UsageError(f"{untrained.name} is not the model that read {run.path}. Give that one.")
    out = run.path / RANDOM_READER
    kept: dict[str, Any] = {"layers": run.layers, "components": list(run.components)}
    return read("run", run, model=untrained, out=out, batch_size=batch_size, **kept)
