"""How an exported figure or table names its runs, without this machine's paths."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any, Self

import pandas as pd


@dataclass(frozen=True)
class Source:
    name: str = ""
    paths: tuple[str, ...] = ()
    """The folders of its runs and local models."""

    @classmethod
    def of(cls, sources: Sequence[Self]) -> Self:
        """The source of a result over several runs."""
        name = sources[0].name if len(sources) == 1 else f"{len(sources)} runs."
        return cls(name, tuple(dict.fromkeys(path for each in sources for path in each.paths)))

    def without_paths(self, table: pd.DataFrame) -> pd.DataFrame:
        table = table.copy()
        for column in table.select_dtypes(["object", "string"]):
            table[column] = pd.Series(map(self.shorten, table[column]), table.index, dtype=object)
        return table

    def shorten(self, cell: Any) -> Any:
        """Replace each known folder in a text with its shortest unique suffix."""
        if not self.paths or not isinstance(cell, str):
            return cell
        return self._found.sub(lambda path: self._shortest(path[0]), cell)

    @cached_property
    def _found(self) -> re.Pattern[str]:
        # Only known paths, and only whole ones: a model's token may look like a path too.
        paths = map(re.escape, sorted(self.paths, key=len, reverse=True))
        return re.compile(rf"(?<![\w/])({'|'.join(paths)})(?![\w-])")

    def _shortest(self, path: str) -> str:
        parts = PurePath(path).parts
        others = [PurePath(other).parts for other in self.paths if other != path]
        for count in range(1, len(parts)):
            if all(other[-count:] != parts[-count:] for other in others):
                return "/".join(parts[-count:])
        return path
