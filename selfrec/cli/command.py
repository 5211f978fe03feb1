"""A command, made from the declaration of its options."""

import ctypes
import inspect
import json
import platform
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic.fields import FieldInfo
from typer import Argument, Option

from selfrec.core.spec import Flag, Spec, flag_of, spelling_of

# From malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class ShellOptions(Spec):
    """The flags that a command has and its function lacks. A subclass may change the call."""

    as_json: Annotated[bool, Flag("--json")] = False
    """Print one JSON object."""

    def call(self, function: Callable[..., Any], options: dict[str, Any]) -> Any:
        return function(**options)

    def finish(self, result: Any) -> None:
        """After the result is printed."""


def command(
    spec: type[Spec],
    function: Callable[..., Any],
    printer: Callable[[Any], None],
    shell: type[ShellOptions] = ShellOptions,
) -> Callable[..., None]:
    """What Typer makes a command of. Only the flags that were given reach the function."""
    fields = {
        name: field
        for name, field in (spec.options() | shell.options()).items()
        if not flag_of(field).python_only
    }
    fields["as_json"] = fields.pop("as_json")

    def run(**given: Any) -> None:
        options = read_flags(fields, given)
        own = shell.of(
            **{name: options.pop(name) for name in shell.model_fields if name in options}
        )
        with redirect_stdout(sys.stderr):  # Stdout is for the result alone.
            result = own.call(function, options)
        if own.as_json:
            print(json.dumps(result.to_dict(), allow_nan=False))
        else:
            printer(result)
        own.finish(result)

    run.__doc__ = _plain(spec.__doc__)
    vars(run)["__signature__"] = inspect.Signature([_parameter(*each) for each in fields.items()])
    return run


def read_flags(fields: dict[str, FieldInfo], given: dict[str, Any]) -> dict[str, Any]:
    """The options' values, from what the parser found."""
    options = {}
    for name in fields.keys() & given.keys():
        if given[name] is not None:
            read = flag_of(fields[name]).read
            options[name] = read(given[name]) if read else given[name]
    return options


def keep_freed_memory() -> None:
    """Stop glibc from returning each pass's tensors to the system, only to fault them in again.

    It affects the whole process, so the command line chooses it and an import never does.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 2**30)


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    flag, text = flag_of(field), _plain(field.description)
    is_union = get_origin(field.annotation) in (Union, UnionType)
    kinds = set(get_args(field.annotation) if is_union else [field.annotation]) - {NoneType}
    kind: Any = flag.words or (kinds.pop() if kinds in ({int}, {float}, {bool}) else str)
    if flag.is_argument:
        declared = Argument(metavar=flag.metavar, help=text)
    else:
        text += " Repeatable." if flag.words == list[str] else ""
        text += f" [default: {default}]" if (default := _shown_default(field)) else ""
        declared = Option(spelling_of(name, field), metavar=flag.metavar, help=text)
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if field.is_required() else None,
        annotation=Annotated[kind | None, declared],
    )


def _shown_default(field: FieldInfo) -> str:
    if isinstance(default := field.default, tuple):
        return ",".join(map(str, default))
    return str(default) if type(default) in (str, int, float) else ""


def _plain(markdown: str | None) -> str:
    return inspect.cleandoc(markdown or "").replace("`", "")
