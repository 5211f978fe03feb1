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
        """A package that fails to load is left out with a warning, so that it breaks no other."""
        loaded = {}
        for name, entry in list(self._installed.items()):
            try:
                loaded[name] = entry.load()
            except Exception as error:
                del self._installed[name]
                warn(f"The {self.noun} {name} ({entry.value}) failed to load: {first_line(error)}")
        return self._defined | loaded

    @cached_property
    def _installed(self) -> dict[str, EntryPoint]:
        return {entry.name: entry for entry in entry_points(group=self.group)}
