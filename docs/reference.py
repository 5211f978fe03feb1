"""Writes docs/reference.md from the public API's signatures and docstrings: `make reference`."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import griffe

import selfrec

PAGE = Path(__file__).with_suffix(".md")
OPENING = """\
# Reference

Every public name of `selfrec`. [Types](#types) spells out the short names in their annotations.
`make reference` writes this page from the docstrings, so edit those.
"""
# By the module or package that defines a name.
HEADINGS = {
    "runner": "Playing and reading",
    "models": "Models",
    "run": "Runs",
    "analyses": "Analyses",
    "results": "Results",
    "reporting": "Reports",
    "studies": "Studies",
    "games": "Your own window",
    "core": "Data and errors",
}
# Members that only the package's own modules use. Any other must be documented.
INTERNAL = {
    "AttentionPattern": "drawable to_dict provenance",
    "HookedModel": "__init__ logits final_norm overflow require_fit require_known our_hooks "
    "require_gradients without_users_hooks has_hook checksum checksum_at_loading record modules "
    "source",
    "Intervention": "strength_at strengths apply moved hook",
    "Probe": "restore described held_out require_model",
    "Result": "provenance",
    "Run": "attempt conclude records repeats source",
    "Verdict": "untested",
    "WindowView": "seed",
}


@dataclass(frozen=True)
class Entry:
    """A parameter, or an attribute of a class."""

    name: str
    annotation: griffe.Expr | str | None
    description: str
    default: Any = None

    def markdown(self) -> str:
        # Where the default is None, the description says what that means.
        is_shown = isinstance(self.default, str | int | float | tuple)
        default = f", default `{self.default!r}`" if is_shown else ""
        kind = f" (`{self.annotation}`{default})" if self.annotation else ""
        return f"- `{self.name}`{kind}: {' '.join(self.description.split())}"


class Reference:
    def __init__(self) -> None:
        self.package = griffe.load("selfrec", search_paths=[PAGE.parents[1]])
        self.public = {
            f"selfrec.{name}": self._find(f"{item.__module__}.{item.__qualname__}")
            for name in selfrec.__all__
            for item in [getattr(selfrec, name)]
        }
        for item in list(self.public.values()):
            for returned in self._named_in(item.returns if item.is_function else None):
                if returned.is_class and returned not in self.public.values():
                    self.public[returned.name] = returned

    def faults(self) -> Iterator[str]:
        """Each public parameter that lacks a type or a description, or is only described."""
        for name, item in self._every():
            if not item.docstring:
                yield f"{name} has no docstring"
            entries = parameters(item)
            for entry in entries:
                if entry.annotation is None or str(entry.annotation) == "Any":
                    yield f"{name}: {entry.name} has no type"
                if not entry.description:
                    yield f"{name}: {entry.name} has no description"
            for stray in _described(item).keys() - {entry.name for entry in entries}:
                yield f"{name}: {stray} is described, but is no parameter"

    def markdown(self) -> str:
        parts = [OPENING.strip()]
        by_package: dict[str, list[str]] = {package: [] for package in HEADINGS}
        for name, item in self.public.items():
            by_package[item.path.split(".")[1]].append(name)
        for package, names in by_package.items():
            parts.append(f"## {HEADINGS[package]}")
            for name in sorted(names, key=lambda name: (self.public[name].is_class, name)):
                item = self.public[name]
                parts += _block(f"### `{name}`", item)
                for method in methods(item):
                    parts += _block(f"#### `{item.name}.{method.name}`", method)
        parts += ["## Types", "\n".join(map(_alias, self._aliases()))]
        return "\n\n".join(filter(None, parts)) + "\n"

    def _every(self) -> Iterator[tuple[str, Any]]:
        for name, item in self.public.items():
            yield name, item
            yield from ((f"{name}.{method.name}", method) for method in methods(item))

    def _aliases(self) -> list[griffe.Attribute]:
        left = [entry.annotation for _, item in self._every() for entry in parameters(item)]
        found = {}
        while left:
            for named in self._named_in(left.pop()):
                if named.is_attribute and named.path not in found:
                    found[named.path] = named
                    left.append(named.value)
        return sorted(found.values(), key=lambda alias: (alias.name, alias.path))

    def _named_in(self, annotation: griffe.Expr | str | None) -> Iterator[Any]:
        for part in annotation.iterate() if isinstance(annotation, griffe.Expr) else ():
            if isinstance(part, griffe.ExprName) and part.canonical_path.startswith("selfrec."):
                yield self._find(part.canonical_path)

    def _find(self, path: str) -> Any:
        found = self.package.modules_collection[path]
        return found.final_target if found.is_alias else found


def members(item: Any) -> dict[str, Any]:
    if not item.is_class:
        return {}
    internal = INTERNAL.get(item.name, "").split()
    # What a result inherits from `Result` is listed there.
    listed = any(base.name in selfrec.__all__ for base in item.mro())
    return {
        name: member
        for name, member in (item.members if listed else item.all_members).items()
        if name not in internal and (name in ("__init__", "__call__") or not name.startswith("_"))
    }


def methods(item: Any) -> list[Any]:
    return [m for name, m in members(item).items() if m.is_function and name != "__init__"]


def parameters(item: Any) -> list[Entry]:
    """Of a function, or of a class's constructor. Types are as written, and defaults as run."""
    held = members(item)
    function = item if item.is_function else held.get("__init__")
    if function is None:
        return []
    texts = {name: _prose(member) for name, member in held.items()} | _described(item)
    running = inspect.signature(resolve_name(item.canonical_path)).parameters
    has_fields = item.is_class and "dataclass" in item.labels
    return [
        Entry(name, annotation, texts.get(name, ""), running[name.lstrip("*")].default)
        for name, annotation in _annotations(function)
        if name not in ("self", "cls") and (name in held or not has_fields)
    ]


def _annotations(function: Any) -> Iterator[tuple[str, Any]]:
    """With `**options: Unpack[Keywords]` as one parameter for each key."""
    for given in function.parameters:
        annotation = given.annotation
        if given.kind is not griffe.ParameterKind.var_keyword:
            yield given.name, annotation
        elif str(annotation).startswith("Unpack["):
            keys = function.modules_collection[annotation.slice.canonical_path].attributes
            yield from ((name, key.annotation) for name, key in keys.items())
        else:
            yield f"**{given.name}", annotation


def _sections(item: Any, kind: str) -> list[Any]:
    parsed = item.docstring.parse("google", warnings=False) if item.docstring else []
    return [section.value for section in parsed if section.kind.value == kind]


def _prose(item: Any) -> str:
    return "\n\n".join(_sections(item, "text"))


def _described(item: Any) -> dict[str, str]:
    return {arg.name: arg.description for args in _sections(item, "parameters") for arg in args}


def _block(heading: str, item: Any) -> list[str]:
    entries = parameters(item)
    attributes = [
        Entry(name, member.annotation, _prose(member))
        for name, member in members(item).items()
        if member.is_attribute and member.docstring and name not in [e.name for e in entries]
    ]
    lines = [entry.markdown() for entry in (*entries, *attributes)]
    return [heading, _call(item), _prose(item), "\n".join(lines)]


def _call(item: Any) -> str:
    """Such as `play(game, *, out, ...) -> Run`: what goes by position, and what must be given."""
    if not item.is_function:
        return ""
    given = [each for each in item.parameters if each.name not in ("self", "cls")]
    placed = [each.name for each in given if each.kind.value.startswith("positional")]
    needed = [each.name for each in given[len(placed) :] if each.required]
    more = ["..."] if len(placed) + len(needed) < len(given) else []
    names = [*placed, *(["*"] if needed or more else []), *needed, *more]
    return f"    {item.name}({', '.join(names)}) -> {item.returns}"


def _alias(alias: griffe.Attribute) -> str:
    value = str(alias.value).strip("'")  # One that names a late import is written as text.
    return f"- `{alias.name}` is `{value}`. {' '.join(_prose(alias).split())}".strip()


if __name__ == "__main__":
    PAGE.write_text(Reference().markdown(), encoding="utf-8")
