"""Choosing sites by what they mean."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from selfrec.core.arguments import conform
from selfrec.core.errors import UsageError
from selfrec.core.spec import Flag

if TYPE_CHECKING:
    import pandas as pd

Selection = Mapping[str, Any]
"""Column to value, or to several values: `{"role": "mirror", "turn": [1, 2]}`."""

Pooling = Literal["first", "last", "mean"]
POOLED = {"first": slice(1), "last": slice(-1, None), "mean": slice(None)}
"""The tokens of a span that each pooling averages."""

_MOST_CHOICES = 20


def select(sites: "pd.DataFrame", selection: Selection) -> np.ndarray:
    """A mask of the rows that meet every condition."""
    mask = np.ones(len(sites), dtype=bool)
    for column, wanted in selection.items():
        if column not in sites:
            known = ", ".join(sites.columns)
            raise UsageError(f"Sites have no column {column!r}. Choose from: {known}.")
        mask &= sites[column].isin(values_of(wanted)).to_numpy(dtype=bool)
    return mask


def require_known(sites: "pd.DataFrame", selection: Selection) -> None:
    """Refuse a user's selection if it has a misspelt name, or a condition that no site meets.

    Numbers and `text` may list more than there is, as a range of turns or a word list does.
    """
    if not isinstance(selection, Mapping):
        raise UsageError(f"Select sites as in {{'role': 'mirror'}}, not with {selection!r:.60}.")
    for column, wanted in selection.items():
        select(sites, {column: []})
        held, values = sites[column].dropna().unique().tolist(), values_of(wanted)
        absent = [value for value in values if value not in held and value is not None]
        names = [value for value in absent if isinstance(value, str) and column != "text"]
        if names or len(absent) == len(values):
            choices = ", ".join(sorted(map(repr, held), key=lambda s: (len(s), s))[:_MOST_CHOICES])
            raise UsageError(
                f"No site has {column} {next(iter(names or absent), [])!r}. Choose from: "
                f"{choices}{', ...' if len(held) > _MOST_CHOICES else '.'}"
            )


def values_of(wanted: Any) -> list[Any]:
    """What a selection holds for one column, as a list."""
    several = isinstance(wanted, Collection) and not isinstance(wanted, str)
    return list(wanted) if several else [wanted]


def _read_conditions(conditions: list[str]) -> dict[str, list[Any]]:
    selection: dict[str, list[Any]] = {}
    for condition in conditions:
        column, _, values = condition.partition("=")
        if not values:
            raise UsageError(f"Give sites as COLUMN=VALUE, such as role=mirror, not {condition!r}.")
        selection.setdefault(column.strip(), []).extend(map(_typed, values.split(",")))
    return selection


def _typed(word: str) -> Any:
    if (word := word.strip()).removeprefix("-").isdecimal():
        return int(word)
    return {"true": True, "false": False}.get(word.lower(), word)


def _write_conditions(selection: Selection) -> list[str] | None:
    """None unless the flag would read it back as it is."""
    words = [f"{name}={','.join(map(str, values_of(each)))}" for name, each in selection.items()]
    is_readable = words and not any(word.endswith("=") for word in words)
    return words if is_readable and _read_conditions(words) == selection else None


CONDITIONS = Flag(
    metavar="COLUMN=VALUE,...", words=list[str], read=_read_conditions, write=_write_conditions
)
"""A `Selection` as a flag, which can be repeated."""


@dataclass(frozen=True)
class Target:
    """A two-class question for a probe: among the sites `where`, which are `positive`?"""

    name: str
    """Its result is saved under this name."""
    where: Selection
    """The sites to ask about, such as `{"role": ["mirror", "window"]}`."""
    positive: Selection
    """Those of them that are the positive class. The rest are the other."""
    question: str = "the two classes apart"
    """Completes "The residual stream tells ..."."""
    own_question: str | None = None
    """Takes its place when the reader wrote the positive class itself."""
    untestable: str | None = None
    """Why a probe could prove nothing here, such as a prompt that states the label."""
    null: Literal["flip", "shuffle"] = "shuffle"
    """How labels are permuted. `flip` is for labels that one coin toss for each game decides.
    `shuffle` permutes them among the sources of a group, or its spans if they have none."""
    controlled: bool = True
    """Whether prompt, length and position are kept from giving the label away."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = conform(field.name, getattr(self, field.name), field.type)
            object.__setattr__(self, field.name, value)


@dataclass(frozen=True)
class Focus:
    """A game's markers: the tokens whose attention is compared with that of matched controls."""

    where: Selection
    kinds: Mapping[str, Selection]
    """Names for them in a table, each with the markers that it covers."""
    remedy: str = ""
    """A sentence that says how to get markers that can be matched."""
