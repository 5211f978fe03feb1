"""Telling whether a user's window or marker rule is still the one that a run began with."""

import dis
import inspect
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from selfrec.core.seeds import digest


def fingerprint(code: object) -> str:
    """Of a function or object: its code, and the plain data and neighbouring functions it uses.

    Other objects that it holds, such as a model, count by their type alone.
    """
    return digest(_content(_parts(code), frozenset()))


def _parts(code: Any) -> Any:
    if isinstance(code, FunctionType):
        return code
    if isinstance(code, MethodType):
        return code.__name__, _parts(code.__self__)
    if isinstance(code, partial):
        return _parts(code.func), code.args, code.keywords
    own_classes = (c for c in type(code).__mro__ if not c.__module__.startswith("selfrec."))
    members = [
        (name, member)
        for kind in own_classes
        for name, member in vars(kind).items()
        if inspect.isfunction(member) or not name.startswith("__")
    ]
    return members, getattr(code, "__dict__", {})


def _content(value: Any, enclosing: frozenset[int]) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if id(value) in enclosing:
        return "itself"
    inner = partial(_content, enclosing=enclosing | {id(value)})
    match value:
        case list() | tuple():
            return list(map(inner, value))
        case set() | frozenset():
            return sorted(digest(inner(item)) for item in value)
        case dict():
            return inner(list(value.items()))
        case np.ndarray():
            return inner(value.tolist())
        case CodeType():
            return inner((value.co_code.hex(), value.co_names, value.co_consts))
        case FunctionType():
            return inner((value.__code__, value.__defaults__, value.__kwdefaults__, _used(value)))
    return type(value).__name__


def _used(function: FunctionType) -> list[Any]:
    """What it closes over, and the globals that it names, but not the functions of libraries."""
    named = [function.__globals__.get(name) for name in _names(function.__code__)]
    found = [cell.cell_contents for cell in function.__closure__ or ()] + named
    return [v for v in found if not inspect.isfunction(v) or v.__module__ == function.__module__]


def _names(code: CodeType) -> Iterator[str]:
    yield from (i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
