"""A call of one of selfrec's functions, written out for a person to run."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from selfrec.core.text import visible

_SELECTIONS = ("sites", "queries", "keys")
_TRUTHS = ("true", "false")
_FLAGS = {"self_author": "self", "models": "model"}


@dataclass(frozen=True)
class Missing:
    """Stands for something of the user's, of which a run keeps only a fingerprint."""

    name: str
    what: str
    is_object: bool = False
    """Only Python can give it."""


@dataclass(frozen=True)
class Code:
    """A Python expression."""

    text: str


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple[Any, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)

    def given(self, **options: Any) -> Self:
        """With these options too, apart from those that are None."""
        present = {name: value for name, value in options.items() if value is not None}
        return replace(self, options={**self.options, **present})

    @property
    def missing(self) -> list[Missing]:
        return list(dict.fromkeys(_missing([*self.arguments, *self.options.values()])))

    def python(self) -> str:
        named = [f"{name}={_python(value)}" for name, value in self.options.items()]
        return f"selfrec.{self.function}({', '.join([*map(_python, self.arguments), *named])})"

    def shell(self) -> str | None:
        """None if no flag can say it."""
        try:
            words = [self.function]
            for value in self.arguments:
                words += map(_word, value if isinstance(value, list) else [value])
            for name, value in self.options.items():
                words += _flag(name, value)
        except _NotAWord:
            return None
        return shlex.join(["selfrec", *words])


class _NotAWord(Exception):
    pass


def _flag(name: str, value: Any) -> list[str]:
    flag = f"--{_FLAGS.get(name, name).replace('_', '-')}"
    if value is True:
        return [flag]
    if name == "with_prompt":
        return ["--without-prompt"]
    if name in _SELECTIONS and value:
        words = [f"{column}={_choices(wanted)}" for column, wanted in value.items()]
    elif flag == "--model" and isinstance(value, list):
        words = list(map(_word, value))
    elif isinstance(value, list) and name != "categories":
        parts = (item if isinstance(item, list) else [item] for item in value)
        words = [",".join(".".join(_word(p) for p in part if p is not None) for part in parts)]
    else:
        words = [_word(value)]
    return [part for word in words for part in (flag, word)]


def _choices(wanted: Any) -> str:
    values = wanted if isinstance(wanted, list) else [wanted]
    # The flag would split such text, or read it as a number or a truth value.
    if any(isinstance(v, str) and (not v.isidentifier() or v.lower() in _TRUTHS) for v in values):
        raise _NotAWord
    return ",".join(map(_word, values))


def _word(value: Any) -> str:
    if isinstance(value, Missing) and not value.is_object:
        return value.name
    # A page spells out control characters, and only Python reads them back.
    if not isinstance(value, str | int | float) or visible(value) != str(value):
        raise _NotAWord
    return str(value)


def _python(value: Any) -> str:
    match value:
        case Call():
            return value.python()
        case Missing(name=text) | Code(text=text):
            return text
        case dict():
            return "{" + ", ".join(f"{k!r}: {_python(v)}" for k, v in value.items()) + "}"
        case list():
            return f"[{', '.join(map(_python, value))}]"
    return repr(value)


def _missing(value: Any) -> Iterator[Missing]:
    if isinstance(value, Missing):
        yield value
    elif isinstance(value, Call):
        yield from value.missing
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _missing(item)
