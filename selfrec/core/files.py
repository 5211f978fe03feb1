"""Reading the files that users bring."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from selfrec.core.errors import UsageError

MAX_FILE_BYTES = 256 * 2**20


def read_text(path: str | Path) -> str:
    """A UTF-8 file's text, without its BOM and with plain line ends."""
    path = Path(path).expanduser()
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB. Split it.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from None


def read_json(path: str | Path) -> Any:
    return _parse(read_text(path), path, first_line=1)


def read_json_lines(path: str | Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with its line number. Blank lines are skipped."""
    # Not splitlines: it also splits at characters that JSON strings may hold.
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if line.strip():
            value = _parse(line, path, number, " Each line must hold one whole object.")
            if not isinstance(value, dict):
                raise UsageError(f"{path}, line {number}: expected one JSON object on each line.")
            yield number, value


def _parse(text: str, path: str | Path, first_line: int, advice: str = "") -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UsageError(f"{path}, line {line}: not valid JSON ({error.msg}).{advice}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}, from line {first_line}: {error}.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} appears twice, so one value would be lost")
        found[key] = value
    return found
