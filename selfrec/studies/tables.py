"""The tables of a plan's TOML. A mistake in one is named by its place."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

from selfrec.core.errors import UsageError

_NAME = re.compile(r"\w[\w.-]{0,59}")

Table = dict[str, Any]


def only(table: Mapping[str, Any], keys: Container[str]) -> Table:
    return {key: value for key, value in table.items() if key in keys}


def without(table: Mapping[str, Any], keys: Container[str]) -> Table:
    return {key: value for key, value in table.items() if key not in keys}


def as_given(settings: Mapping[Any, Any]) -> Table:
    """For a figure, with floats as text. A statistic's format would show 1 as 1.000, and round."""
    return {k: f"{v:.12g}" if isinstance(v, float) and v == v else v for k, v in settings.items()}


def as_list(given: Any) -> list[Any]:
    """A plan may give one value where it could list several."""
    return given if isinstance(given, list) else [given]


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Add the place in the plan to an error. Keys lose their backticks, which mark flags."""
    try:
        yield
    except UsageError as error:
        said = re.sub(r"`(\w+(?:=[^`]+)?)`", r'"\1"', str(error))
        raise UsageError(f"{place}: {said}") from None


def table_at(tables: Table, key: str) -> Table | None:
    """None if it is absent or `false`. `true` is a table of defaults."""
    value = tables.get(key, False)
    if not isinstance(value, dict | bool):
        raise UsageError(f"`{key}` must be a table, as in [{key}], not {value!r:.60}.")
    return value if isinstance(value, dict) else {} if value else None


def named_tables(tables: Table, key: str) -> dict[str, Table]:
    given = tables.get(key, {})
    if not isinstance(given, dict) or not all(isinstance(t, dict) for t in given.values()):
        raise UsageError(f"Each of the `{key}` is a table with a name, as in [{key}.first].")
    for name in given:
        if not _NAME.fullmatch(name):
            raise UsageError(
                f"[{key}.{name:.80}] names a folder, so use up to 60 letters, digits and hyphens."
            )
    return given


def did_you_mean(key: str, known: Iterable[str]) -> str:
    close = get_close_matches(key.lower().replace("-", "_"), list(known), n=1, cutoff=0.7)
    return f" Did you mean {close[0]!r}?" if close else ""


def require_known(table: Table, known: Iterable[str]) -> None:
    for key in table:
        if key not in known:
            raise UsageError(
                f"There is no key {key!r:.80} here.{did_you_mean(key, known)} Choose from: "
                f"{', '.join(known) or 'none'}."
            )
