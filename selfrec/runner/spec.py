"""The options and docs of the runner's functions."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from selfrec.core.errors import UsageError
from selfrec.core.spec import PYTHON_ONLY, Flag, Spec


def _read_sbatch(items: list[str]) -> dict[str, str]:
    options = {}
    for item in items:
        name, _, value = item.partition("=")
        if not name.strip("-") or not value:
            raise UsageError(f"`sbatch` takes OPTION=VALUE, such as partition=gpu, not {item!r}.")
        options[name.lstrip("-")] = value
    return options


_SBATCH = Flag(metavar="OPTION=VALUE", words=list[str], read=_read_sbatch)


class SubmitSpec(Spec):
    """Run `play`, `read` or `study` as one job for each shard, and return without waiting.

    A job that is pre-empted or reaches its time limit is requeued, and resumes.
    """

    work: Annotated[Callable[..., object], PYTHON_ONLY] = Field(kw_only=False)
    """Each job calls it with `shard="I/N"`. For example,
    `functools.partial(selfrec.play, "mirror", model=..., out=...)`."""
    shards: int = Field(ge=1, le=1000)
    """How many jobs share the run."""
    cluster: Literal["slurm", "local"] = "slurm"
    """`slurm`, or `local` for processes on this machine."""
    logs: str | Path = "selfrec-jobs"
    """A folder that every node sees."""
    minutes: int = Field(default=240, ge=1, le=60 * 24 * 30)
    """A job's time limit."""
    cpus: int = Field(default=2, ge=1, le=1024)
    """Cores for each job."""
    gpus: int = Field(default=0, ge=0, le=64)
    """GPUs for each job."""
    memory_gb: float | None = Field(default=None, ge=1, le=100_000)
    """Memory for each job. By default, the cluster decides."""
    sbatch: Annotated[Mapping[str, object] | None, _SBATCH] = None
    """Any other options of sbatch, such as its `partition`."""
