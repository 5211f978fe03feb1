"""Finding games and analyses by name: selfrec's, another package's or a script's."""

from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from typing import Generic, TypeVar

from selfrec.core.errors import UsageError, first_line, warn

T = TypeVar("T")


class Registry(Generic[T]):
    """The classes that are installed under an entry point, or defined in this process."""

    def __init__(self, group: str, noun: str) -> None:
        self.group, self.noun = group, noun
        self._defined: dict[str, T] = {}

    def add(self, name: str, kind: T) -> None:
        self._defined.pop(name, None)  # So that the latest comes last.
        self._defined[name] = kind

    def is_installed(self, name: str) -> bool:
        """Whether a new process can find it."""
        return name in self._installed

    def find(self, name: str) -> T:
        if name in self._installed:
            return self._installed[name].load()
        if name in self._defined:
            return self._defined[name]
        known = ", ".join(sorted({*self._installed, *self._defined}))
        raise UsageError(
            f"There is no {self.noun} {name!r}. Choose from {known}, or import your own first."
        )

    def all(self) -> dict[str, T]:
        """In order of precedence: selfrec's, other packages', then a script's from the latest.

        A package that fails to load is left out with a warning, so that it breaks no other.
        """
        loaded = {}
        for name, entry in list(self._installed.items()):
            try:
                if getattr(kind := entry.load(), "name", None) != name:
                    raise TypeError(f"it is not a class whose `name` is {name!r}.")
                loaded[name] = kind
            except Exception as error:
                del self._installed[name]
                warn(f"The {self.noun} {name} ({entry.value}) failed to load: {first_line(error)}")
        return loaded | {n: kind for n, kind in reversed(self._defined.items()) if n not in loaded}

    @cached_property
    def _installed(self) -> dict[str, EntryPoint]:
        found: dict[str, EntryPoint] = {}
        entries = entry_points(group=self.group)
        for entry in sorted(entries, key=lambda e: (not e.module.startswith("selfrec."), e.value)):
            if found.setdefault(entry.name, entry).value != entry.value:
                warn(f"The {self.noun} {entry.value} is left out: the name {entry.name} is taken.")
        return found
