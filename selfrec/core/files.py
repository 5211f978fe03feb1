"""Reading the files that users bring."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from selfrec.core.errors import UsageError, first_line

MAX_FILE_BYTES = 256 * 2**20
PARQUET = "a Parquet file"
_FORMATS = {
    b"PAR1\x15": PARQUET,
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "an old Excel file",
    b"\x1f\x8b": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"ARROW1\x00": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"SQLite format 3\x00": "an SQLite database",
    b"\x80\x04": "a pickle",
    b"\x80\x05": "a pickle",
}
_SPACE, _SEPARATOR = re.compile(r"\s*"), re.compile(r"\s*,?\s*")


def binary_format(path: str | Path) -> str | None:
    """A binary file's format, from its first bytes. Refuses a missing or oversized file."""
    path = Path(path).expanduser()
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB. Split it.")
        if path.is_fifo():  # A pipe can be read only once.
            return None
        with path.open("rb") as file:
            start = file.read(16)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    return next((name for magic, name in _FORMATS.items() if start.startswith(magic)), None)


def read_text(path: str | Path) -> str:
    """A UTF-8 file's text, without its BOM and with plain line ends."""
    path = Path(path).expanduser()
    if kind := binary_format(path):
        raise UsageError(f"{path} is {kind}, not text. Unpack it, or export it as UTF-8 text.")
    try:
        # Files that were joined have a BOM where each began.
        return path.read_text(encoding="utf-8-sig").replace("\n\ufeff", "\n")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from None


def read_json(path: str | Path) -> Any:
    if not (text := read_text(path)).strip():
        raise UsageError(f"{path} is empty.")
    value, end = _parse(text, _skip(_SPACE, text, 0), path)
    if rest := text[end:].lstrip():
        line = _line(text, len(text) - len(rest))
        raise UsageError(f"{path}, line {line}: not valid JSON (Extra data).")
    return value


def json_values(text: str, path: str | Path) -> Iterator[tuple[int, Any]]:
    """Each value of JSON Lines or of a JSON array, with its line."""
    text = text.rstrip()
    at, end, between = _skip(_SPACE, text, 0), len(text), _SPACE
    if text.startswith("[", at) and text.endswith("]"):
        at, end, between = _skip(_SPACE, text, at + 1), end - 1, _SEPARATOR
    elif text.startswith("[", at):
        _parse(text, at, path)  # Names the fault in an array that was cut short.
    line = _line(text, at)
    while at < end:
        value, after = _parse(text, at, path)
        yield line, value
        start, at = at, _skip(between, text, after)
        line += text.count("\n", start, at)


def parquet_rows(path: str | Path) -> list[dict[str, Any]]:
    from pyarrow import ArrowException, parquet  # Imported late, to keep `--help` fast.

    try:
        return parquet.ParquetFile(Path(path).expanduser()).read().to_pylist()
    except (ArrowException, OSError) as error:
        raise UsageError(f"{path} is a damaged Parquet file: {first_line(error)}") from None


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at


def _line(text: str, at: int) -> int:
    return text.count("\n", 0, at) + 1


def _parse(text: str, at: int, path: str | Path) -> tuple[Any, int]:
    """The value that starts there, and where it ends."""
    try:
        return json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode(text, at)
    except json.JSONDecodeError as error:
        begun = _line(text, at)
        within = f" It is in the value that begins on line {begun}." if begun < error.lineno else ""
        raise UsageError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}).{within}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}, from line {_line(text, at)}: {error}.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} appears twice, so one value would be lost")
        found[key] = value
    return found
