"""Fingerprints of a user's code, which is never saved.

A window's or marker rule's is part of a run's identity. An estimator's or a metric's tells one
attempt from another. Stored runs and results hold these digests, so each kind of code keeps its own
encoding: changing one would refuse a stored run, or count a repeated call as a new attempt.
"""

import dis
import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np

from selfrec.core.seeds import digest


def fingerprint(code: object) -> str:
    """Of a function or object: its code, and the plain data and same-module functions it uses.

    Other objects that it holds, such as a model, count by their type alone.
    """
    return digest(_content(_parts(code), frozenset()))


def estimator_fingerprint(estimator: Any) -> str:
    """Of a scikit-learn estimator's parameters, which may be functions or other estimators."""
    return digest(_parameters(estimator))


def metric_fingerprint(metric: object) -> str:
    """Of a function's own bytecode, or of any other callable's `repr`."""
    code = getattr(metric, "__code__", None)
    return digest(
        [code.co_code.hex(), repr(code.co_consts), code.co_names] if code else repr(metric)
    )


def metric_data_fingerprint(metric: Any) -> str | None:
    """Of the defaults, closure and globals that a function or method reads, if it has any."""
    function = getattr(metric, "__func__", metric)
    if not isinstance(function, FunctionType):
        return None
    held = [*_used(function), *(function.__defaults__ or ())]
    held += (function.__kwdefaults__ or {}).values()
    held += getattr(getattr(metric, "__self__", None), "__dict__", {}).values()
    data = [
        _sample(value) if hasattr(value, "reshape") else value
        for value in held
        if not isinstance(value, NoneType | ModuleType | BuiltinFunctionType | type)
    ]
    return digest(_content(data, frozenset())) if data else None


def _sample(array: Any) -> list[Any]:
    """Up to 10,000 of its values, since a metric may hold a whole unembedding."""
    flat = array.reshape(-1)
    return flat[:: 1 + len(flat) // 10_000].tolist()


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


def _parameters(value: Any) -> Any:
    """As JSON values, without the memory addresses that `repr` would show."""
    if hasattr(value, "get_params") and not isinstance(value, type):
        return [type(value).__qualname__, _parameters(value.get_params(deep=False))]
    if isinstance(value, Mapping):
        return {str(key): _parameters(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_parameters, value))
    if isinstance(value, np.random.RandomState):
        return _parameters(value.get_state())
    if isinstance(value, np.ndarray | np.generic):
        return _parameters(value.tolist())
    if isinstance(value, CodeType):
        return [value.co_code.hex(), _parameters(value.co_consts), value.co_names]
    if inspect.isfunction(value):
        held = [repr(cell.cell_contents) for cell in value.__closure__ or ()]
        return [_parameters(value.__code__), _parameters(value.__defaults__), held]
    return repr(value)
