"""What each step gave, kept beside the runs so that the tables need not open any of them."""

import json
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import BaseModel, ValidationError

from selfrec.core.atomic import replace_file
from selfrec.core.errors import UsageError, warn
from selfrec.core.findings import Chart, Verdict
from selfrec.core.seeds import digest
from selfrec.core.source import Source
from selfrec.results import FORMAT_VERSION, PER_TOKEN, Result, jsonable
from selfrec.store import migrate
from selfrec.store.manifest import read_manifest
from selfrec.studies.layout import slug
from selfrec.studies.registration import WORKINGS, Step
from selfrec.studies.written import Written


class Outcome(BaseModel):
    format_version: int = 2
    """Of the results in it. Older releases did not say."""
    error: str | None = None
    traceback: str | None = None
    name: str = ""
    """Of its result, such as `probe-marker`."""
    verdicts: dict[str, dict[str, Any]] = {}
    """By the run's key, then by name."""
    facts: dict[str, Any] = {}
    """What was really run, for the methods paragraph."""

    def verdict(self, run: str, name: str) -> Verdict | None:
        found = self.verdicts.get(run, {}).get(name)
        return found and Verdict(**migrate.verdict(name, found))

    def is_of(self, folder: Path) -> bool:
        """Whether the folder holds the run that this step made, with the same games."""
        try:
            manifest = read_manifest(folder)
        except UsageError:
            return False
        facts, identity = self.facts, manifest.identity
        if "checksum" in facts:
            return facts["checksum"] == checksum_of(folder, facts["games"])
        # A study of format 1 kept only what its methods paragraph says.
        stored = sum(len(chunk.game_ids) for chunk in manifest.chunks(folder).readable())
        return (
            stored >= facts["games"]
            and (facts["game"], facts["seed"]) == (identity.game, identity.seed)
            and facts["players"] == manifest.player_names
            and facts["settings"].items() <= identity.settings.items()
            and {model["revision"] for model in facts["models"].values()}
            <= {m.recipe.revision for m in (*manifest.models.values(), manifest.reader_model) if m}
        )


def checksum_of(run: Path, games: int) -> str:
    """Of a run's identity and its first games. Games that are added later leave it as it is."""
    manifest = read_manifest(run)
    chunks, stored = [], 0
    for chunk in manifest.chunks(run).readable():
        if stored < games:
            chunks.append(chunk.checksums)
            stored += len(chunk.game_ids)
    return digest([manifest.fingerprint, chunks])


class Outcomes:
    def __init__(self, folder: Path) -> None:
        self.folder, self._steps = folder, folder / WORKINGS / "steps"
        self._written = Written(folder)

    def get(self, key: str) -> Outcome | None:
        """One that is damaged counts as missing, so its step is done again."""
        try:
            return Outcome.model_validate_json((self._steps / f"{key}.json").read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def succeeded(self, key: str) -> bool:
        return bool((outcome := self.get(key)) and not outcome.error)

    def put(self, key: str, outcome: Outcome) -> None:
        outcome.format_version = FORMAT_VERSION
        replace_file(self._steps / f"{key}.json", outcome.model_dump_json().encode())

    def forget(self, key: str) -> None:
        (self._steps / f"{key}.json").unlink(missing_ok=True)

    def keep_results(self, key: str, results: dict[str, Result]) -> None:
        """Write their tables, and keep their charts for whichever formats are asked for later."""
        drawings = {}
        for label, result in results.items():
            for name in result.tables:
                if not name.startswith(PER_TOKEN):
                    path = self.folder / "tables" / f"{label}-{slug([name])}.csv"
                    self._written.write(path, result.to_csv(name).encode())
            for name, chart in result.drawable().items():
                rows = result.tables[chart.table].to_dict("list")
                drawing = {"chart": asdict(chart), "rows": rows, "source": asdict(result.source)}
                drawings[f"{label}-{slug([name])}"] = drawing
        for name, kind in product(drawings, ("pdf", "png", "svg")):
            self._written.remove(self.folder / "figures" / f"{name}.{kind}")
        replace_file(self._steps / f"{key}.charts.json", json.dumps(jsonable(drawings)).encode())

    def draw(self, key: str, step: Step, formats: tuple[str, ...]) -> None:
        """Those of a step's figures that are not there yet."""
        if not formats or not (file := self._steps / f"{key}.charts.json").exists():
            return
        for name, drawing in json.loads(file.read_bytes()).items():
            chart, source = Chart(**drawing["chart"]), drawing["source"]
            about = source["name"] + " Exploratory." * (step.family == "exploratory")
            result = Result(
                name=step.action,
                tables={chart.table: pd.DataFrame(drawing["rows"])},
                charts=[chart],
                source=Source(about, tuple(source["paths"])),
            )
            paths = [self.folder / "figures" / f"{name}.{kind}" for kind in formats]
            save_figures(result, None, [p for p in paths if not p.exists()], self._written)


def save_figures(result: Result, chart: str | None, paths: list[Path], written: Written) -> None:
    """A figure that cannot be drawn, such as one of too many rows, must not cost a result."""
    for path in paths:
        try:
            written.require_free(path)
            with written.replacing(path):
                result.save_figure(path, chart)
        except UsageError as error:
            warn(f"{path} was not drawn. {error}")
