"""`selfrec submit`, whose work is another command."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from typer import Typer
from typer.main import get_command

import selfrec
from selfrec.cli.command import ShellOptions, keep_freed_memory, read_flags
from selfrec.cli.output import plain, say
from selfrec.core.errors import UsageError
from selfrec.core.spec import Flag
from selfrec.studies.spec import StudySpec

_COMMAND = Flag(metavar="-- play|read|study ...", is_argument=True, words=list[str])


def submit_flags(make_app: Callable[[], Typer]) -> type[ShellOptions]:
    """`make_app` gives the command line that each job runs."""

    class SubmitFlags(ShellOptions):
        command: Annotated[list[str], _COMMAND]
        """The command, without --shard."""
        wait: bool = False
        """Return when every shard has ended."""

        def call(self, function: Callable[..., Any], options: dict[str, Any]) -> Any:
            _check(make_app(), self.command)
            submission = function(work=partial(_run_shard, make_app, self.command), **options)
            if self.wait:
                submission.wait()
            return submission

        def finish(self, result: Any) -> None:
            if not self.as_json:
                ids = ", ".join(job.job_id for job in result.jobs)
                say(
                    plain(f"{'Finished' if self.wait else 'Submitted'}: {ids}. Logs: {result.logs}")
                )

    return SubmitFlags


def _check(app: Typer, command: list[str]) -> None:
    """Parse the command now, so that a mistyped option does not wait in the queue to fail."""
    if command[0] not in ("play", "read", "study"):
        raise UsageError(f"Only `play`, `read` and `study` can be shared out, not {command[0]!r}.")
    parser: Any = get_command(app)
    context, words = parser.context_class(parser, info_name="selfrec"), list(command)
    while hasattr(parser, "resolve_command"):
        if not words:
            raise UsageError("Say which game to play, as in `-- play mirror ...`.")
        name, parser, words = parser.resolve_command(context, words)
    given = parser.make_context(f"selfrec ... {name}", words).params
    if given["shard"] is not None:
        raise UsageError("Leave --shard out of the command: each job gets its own.")
    if name == "study":
        # A login node may lack the jobs' device.
        options = read_flags(StudySpec.options(), given | {"check": True, "device": "cpu"})
        say(*map(plain, selfrec.study(**options).notes), problem=True)


def _run_shard(make_app: Callable[[], Typer], command: list[str], shard: str) -> None:
    """In the job. Errors are raised, not printed, so that submitit records the failure."""
    keep_freed_memory()
    arguments = [*command, "--shard", shard]
    if status := make_app()(arguments, prog_name="selfrec", standalone_mode=False):
        raise UsageError(f"The command ended with status {status}. Its output says what failed.")
