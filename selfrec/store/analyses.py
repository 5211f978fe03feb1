"""Results saved beside the games that they were computed from."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import pandas as pd

from selfrec.core.errors import UsageError, warn
from selfrec.core.files import read_json
from selfrec.core.findings import Chart, Verdict
from selfrec.results import Result, jsonable
from selfrec.store.atomic import replace_file


def save_analysis(run: Path, result: Result, game_ids: Sequence[int]) -> None:
    content = {
        "name": result.name,
        "game_ids": list(game_ids),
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


def load_analyses(run: Path, game_ids: Sequence[int]) -> dict[str, Result]:
    results = {}
    for path in sorted(run.glob("analyses/[!.]*.json")):
        saved = read_json(path)
        try:
            result = Result(
                name=saved["name"],
                tables={name: pd.DataFrame(table) for name, table in saved["tables"].items()},
                charts=[Chart(**chart) for chart in saved["charts"]],
                verdicts={name: Verdict(**verdict) for name, verdict in saved["verdicts"].items()},
                summary=saved["summary"],
                notes=saved["notes"],
                settings=saved["settings"],
            )
            covered = saved["game_ids"]
        except (KeyError, TypeError, ValueError):
            raise UsageError(f"{path} is damaged. Delete it and run that analysis again.") from None
        if covered != list(game_ids):
            note = (
                f"Stale: this {result.name} result covers {len(covered)} games, and the run now "
                f"holds {len(game_ids)}. Run it again."
            )
            result = replace(result, stale=True, notes=[note, *result.notes])
        results[result.name] = result
    return results
