"""`selfrec.random_reader`."""

from pathlib import Path

from selfrec.analysis.probes.controls import RANDOM_READER
from selfrec.core.errors import UsageError
from selfrec.models.loading import load_model
from selfrec.run import Run, RunLike, open_run
from selfrec.runner.read import read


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
    Pass `model` if the reader's folder has moved.
    """
    run = open_run(run)
    reader = run.reader
    if reader.revision.endswith("-random"):
        raise UsageError(f"{run.path} was itself read with random weights. Give the original run.")
    untrained = load_model(
        model or str(run.manifest.reader_name),
        device=device,
        dtype=reader.dtype,
        revision=reader.revision,
        random_weights=True,
        trust_remote_code=trust_remote_code,
    )
    if untrained.revision != f"{reader.revision}-random":
        raise UsageError(f"{untrained.name} is not the model that read {run.path}. Give that one.")
    out = run.path / RANDOM_READER
    return read("run", run, model=untrained, out=out, layers=run.layers, batch_size=batch_size)
