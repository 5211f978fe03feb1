"""Results saved beside the games that they were computed from."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd

from selfrec.core.errors import UsageError, warn
from selfrec.core.findings import Chart, Verdict
from selfrec.core.seeds import digest
from selfrec.results import Result, jsonable
from selfrec.store.atomic import replace_file
from selfrec.store.chunks import Chunk


def _coverage(chunks: Sequence[Chunk]) -> dict[str, Any]:
    """Ids alone would not do: a remote player writes other games when a chunk is played again."""
    return {
        "game_ids": sorted(i for chunk in chunks for i in chunk.game_ids),
        "games_checksum": digest([chunk.records_checksum for chunk in chunks]),
    }


def save_analysis(run: Path, result: Result, chunks: Sequence[Chunk]) -> None:
    content = {
        "name": result.name,
        **_coverage(chunks),
        "settings": result.settings,
        "summary": result.summary,
        "notes": result.notes,
        "verdicts": {name: asdict(verdict) for name, verdict in result.verdicts.items()},
        "charts": [asdict(chart) for chart in result.charts],
        "tables": {name: table.to_dict("list") for name, table in result.tables.items()},
    }
    try:
        replace_file(
            run / "analyses" / f"{result.name}.json", json.dumps(jsonable(content)).encode()
        )
    except UsageError as error:
        # A run that is read-only can still be analysed.
        warn(f"The result was not saved. {error}")


def load_analyses(run: Path, chunks: Sequence[Chunk]) -> dict[str, Result]:
    results, held = {}, _coverage(chunks)
    for path in sorted(run.glob("analyses/[!.]*.json")):
        try:
            saved = json.loads(path.read_bytes())
            result = Result(
                name=saved["name"],
                tables={name: pd.DataFrame(table) for name, table in saved["tables"].items()},
                charts=[Chart(**chart) for chart in saved["charts"]],
                verdicts={name: Verdict(**verdict) for name, verdict in saved["verdicts"].items()},
                summary=saved["summary"],
                notes=saved["notes"],
                settings=saved["settings"],
            )
            covered = {key: saved[key] for key in held}
        except (OSError, AttributeError, KeyError, TypeError, ValueError):
            raise UsageError(f"{path} is damaged. Delete it and run that analysis again.") from None
        if covered != held:
            before, now = len(covered["game_ids"]), len(held["game_ids"])
            change = f"the run now holds {now}" if now != before else "some have since changed"
            note = f"Stale: this {result.name} result covers {before} games, and {change}."
            note += " Run it again."
            result = replace(result, stale=True, notes=[note, *result.notes])
        results[result.name] = result
    return results
