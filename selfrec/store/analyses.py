"""Every result that was computed from a run, saved beside its games. None is ever overwritten."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
from filelock import FileLock

from selfrec.core.analysis import analyses, analysis_of
from selfrec.core.atomic import replace_file, writing_to
from selfrec.core.calls import Call
from selfrec.core.errors import UsageError, warn
from selfrec.core.findings import Chart, Verdict
from selfrec.core.seeds import digest
from selfrec.results import Result, jsonable
from selfrec.stats.corrections import corrected
from selfrec.store import migrate
from selfrec.store.chunks import Chunk
from selfrec.store.manifest import Manifest

R = TypeVar("R", bound=Result)
Saved = dict[str, Any]
"""A result's file, parsed."""

_CALL = ("settings", "game_ids", "games_checksum")
"""Two results of one name that agree in these come from identical calls."""


class AnalysisStore:
    """The files `NAME.json`, `NAME.2.json` and so on. Results of one name answer one question."""

    def __init__(self, run: Path, manifest: Manifest, chunks: Sequence[Chunk]) -> None:
        self.run, self.folder, self.format_version = run, run / "analyses", manifest.format_version
        # Ids alone would not do: a remote player writes other games when a chunk is played again.
        self.games = {
            "game_ids": sorted(i for chunk in chunks for i in chunk.game_ids),
            "games_checksum": digest([chunk.records_checksum for chunk in chunks]),
        }
        identity = manifest.identity
        reader = identity.reader and identity.reader.model_dump(include={"revision", "dtype"})
        self.origin = {"game": identity.game, "seed": identity.seed, "reader": reader}

    def history(self, name: str | None = None) -> list[Result]:
        """Oldest first. A call that one version made twice appears once, as it last came out."""
        entries = {
            (saved["name"], _call(saved), saved["version"], saved["format_version"]): saved
            for saved in self._read(name)
        }
        return [self._result(saved) for saved in entries.values()]

    def attempt(self, name: str, settings: dict[str, Any]) -> int:
        """The number that this call has already, or else the next one."""
        call = _call({"settings": jsonable(settings), **self.games})
        numbers = {_call(saved): saved["attempt"] for saved in self._tests(name)}
        return numbers.get(call, max(numbers.values(), default=0) + 1)

    def planned(self, name: str) -> dict[str, Verdict]:
        """The verdicts of the first attempt, as it last came out."""
        first = min(reversed(self._tests(name)), key=lambda saved: saved["attempt"], default=None)
        return self._result(first).verdicts if first else {}

    def counted(self, result: R) -> R:
        """With its number, and its verdicts corrected for the earlier attempts."""
        attempt = self.attempt(result.name, result.settings)
        planned = self.planned(result.name)
        verdicts = {
            name: corrected(verdict, attempt, planned.get(name))
            for name, verdict in result.verdicts.items()
        }
        later = (
            f"This is attempt {attempt} at `{result.name}` on this run, so it is exploratory. The "
            "p-values in its tables are not corrected for the earlier ones."
        )
        notes = [*result.notes, later] if attempt > 1 else result.notes
        return replace(result, attempt=attempt, verdicts=verdicts, notes=notes)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """So that two processes cannot both take the next number."""
        with writing_to(self.folder):
            self.folder.mkdir(exist_ok=True)
            with FileLock(self.folder / ".lock"):
                yield

    def add(self, result: Result) -> None:
        content = {
            "name": result.name,
            "analysis": result.analysis,
            "call": result.call and result.call.with_arguments(self._relative).model_dump(),
            "attempt": result.attempt,
            "version": result.version,
            "format_version": result.format_version,
            "origin": self.origin,
            **self.games,
            "settings": result.settings,
            "summary": result.summary,
            "notes": result.notes,
            "verdicts": {name: asdict(verdict) for name, verdict in result.verdicts.items()},
            "charts": [asdict(chart) for chart in result.charts],
            "tables": {name: table.to_dict("list") for name, table in result.tables.items()},
            "fitted": result.fitted,
        }
        content = jsonable(content)
        repeats = [saved for saved in self._read(result.name) if _call(saved) == _call(content)]
        if repeats and content.items() <= (repeats[-1] | {"call": content["call"]}).items():
            return
        last = max(map(_place, self._files(result.name)), default=0)
        names = (f"{result.name}{f'.{n}' if n > 1 else ''}.json" for n in count(last + 1))
        file = next(name for name in names if not (self.folder / name).exists())
        replace_file(self.folder / file, json.dumps(content | {"file": file}).encode())

    def _tests(self, name: str) -> list[Saved]:
        shared = (kind.shared_attempts for kind in analyses().values())
        names = next((each for each in shared if name in each), (name,))
        return [saved for each in names for saved in self._read(each) if _tests_something(saved)]

    def _relative(self, path: str) -> str:
        """So that runs can be moved, alone or together."""
        own, other = self.run.resolve(), Path(path).resolve()
        if other.parent != own.parent:
            return str(other)
        return "." if other == own else f"../{other.name}"

    def _files(self, name: str | None) -> list[Path]:
        paths = sorted(self.folder.glob("[!.]*.json"), key=lambda path: (_place(path), path))
        return [
            path for path in paths if name in (None, path.stem.removesuffix(f".{_place(path)}"))
        ]

    def _read(self, name: str | None) -> Iterator[Saved]:
        for path in self._files(name):
            try:
                saved = json.loads(path.read_bytes())
                saved = migrate.result(saved, self.format_version, self.origin)
                self._result(saved)
            except (OSError, AttributeError, KeyError, TypeError, ValueError):
                advice = "Delete it and run that analysis again."
                raise UsageError(f"{path} is damaged. {advice}") from None
            if saved["origin"] != self.origin:
                warn(f"{path} was computed from another run or reader, and is ignored.")
            elif saved["file"] != path.name:
                warn(f"{path} is a copy of {saved['file']}, and is ignored.")
            else:
                yield saved

    def _result(self, saved: Saved) -> Result:
        plain = ("name", "summary", "notes", "settings", "attempt", "version", "fitted")
        call = saved["call"] and Call(**saved["call"])
        result = Result(
            **{key: saved[key] for key in plain},
            analysis=saved["analysis"],
            call=call and call.with_arguments(lambda path: os.path.normpath(self.run / path)),
            game_ids=saved["game_ids"],
            format_version=saved["format_version"],
            tables={name: pd.DataFrame(table) for name, table in saved["tables"].items()},
            charts=[Chart(**chart) for chart in saved["charts"]],
            verdicts={name: Verdict(**verdict) for name, verdict in saved["verdicts"].items()},
        )
        result = analysis_of(result.analysis).restore(result)
        if all(saved[key] == held for key, held in self.games.items()):
            return result
        before, now = len(saved["game_ids"]), len(self.games["game_ids"])
        change = f"the run now holds {now}" if now != before else "some have since changed"
        note = f"Stale: this {result.name} result covers {before} games, and {change}."
        return replace(result, stale=True, notes=[f"{note} Run it again.", *result.notes])


def _call(saved: Saved) -> str:
    return digest([saved[key] for key in _CALL])


def _tests_something(saved: Saved) -> bool:
    """A result whose every verdict is `not_tested` had no chance to say yes, and costs nothing."""
    answers = {verdict["answer"] for verdict in saved["verdicts"].values()}
    return answers != {"not_tested"}


def _place(path: Path) -> int:
    number = path.stem.rpartition(".")[2]
    return int(number) if "." in path.stem and number.isdecimal() else 1
