"""Reading a plan's TOML. No torch is needed."""

import hashlib
import json
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import Field

from selfrec.core.errors import UsageError
from selfrec.core.files import read_text
from selfrec.core.spec import COMMAS, Spec
from selfrec.studies.grid import GridPoint, block_keys, grid_points
from selfrec.studies.spec import OrganismRecipe
from selfrec.studies.tables import Table, named_tables, naming, only, require_known, table_at

MAX_PLAN_CHARS = 4_000_000


class Confirmation(Spec):
    games: int | None = Field(None, ge=1)
    """By default, as many as the run that is confirmed."""


class Options(Spec):
    """What a plan says of the whole study."""

    title: str = ""
    figures: Annotated[tuple[Literal["pdf", "svg", "png"], ...], COMMAS] = ("pdf",)
    labels: dict[str, str] = Field(default_factory=dict)
    """As `save_figure` takes them, for every figure."""
    revisions: dict[str, str] = Field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    name: str
    """Its file, for messages."""
    text: str
    folder: Path
    """Where its relative paths start."""
    options: Options
    organisms: dict[str, OrganismRecipe]
    confirmation: Confirmation | None
    points: list[GridPoint]

    @property
    def title(self) -> str:
        return self.options.title or "A study"

    @property
    def hash(self) -> str:
        """Of the text as it is stored, so that line ends and a BOM do not count."""
        return hashlib.sha256(self.text.encode()).hexdigest()


def read_plan(plan: str | Path | Mapping[str, Any]) -> Plan:
    if isinstance(plan, Mapping):
        return parse_plan(_as_toml(plan), "The plan", Path.cwd())
    return parse_plan(read_text(plan), str(plan), Path(plan).expanduser().resolve().parent)


def parse_plan(text: str, name: str, folder: Path) -> Plan:
    with naming(name):
        tables = _tables(text)
        require_known(
            tables, [*block_keys(), "blocks", "organisms", "confirm", *Options.model_fields]
        )
        options = Options.of(**only(tables, Options.model_fields))
        organisms = {}
        for called, table in named_tables(tables, "organisms").items():
            with naming(f"[organisms.{called}]"):
                organisms[called] = OrganismRecipe.of(**table)
        confirm = table_at(tables, "confirm")
        with naming("[confirm]"):
            confirmation = None if confirm is None else Confirmation.of(**confirm)
        return Plan(name, text, folder, options, organisms, confirmation, grid_points(tables))


def _as_toml(plan: Mapping[str, Any]) -> str:
    try:
        return tomli_w.dumps(json.loads(json.dumps(dict(plan), default=os.fspath)))
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"A plan is stored as TOML, so it holds only text, numbers, lists and dicts: {error}."
        ) from None


def _tables(text: str) -> Table:
    if len(text) > MAX_PLAN_CHARS:
        raise UsageError(f"It is over the limit of {MAX_PLAN_CHARS:,} characters.")
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        said = f"It is not valid TOML: {error}."
        if number := re.search(r"at line (\d+)", said):
            line = text.split("\n")[int(number[1]) - 1]
            said += f" That line is {line!r:.120}."
            if "\\" in line:
                said += " Write a Windows path in single quotes, as in 'C:\\models'."
        raise UsageError(said) from None
