"""`selfrec.behaviour`: each game's own measures, side by side across runs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pandas as pd

from selfrec.core.errors import UsageError
from selfrec.core.findings import Chart, Findings
from selfrec.results import Result
from selfrec.run import Run, RunLike, open_runs, titles


def behaviour(runs: RunLike | Sequence[RunLike], **options: Any) -> Result:
    """What the players did. It needs no activations, and every table has a `run` column.

    `options` go to the game's measures: for Mirror, `marker_rule` and `similarity`.
    """
    opened = open_runs(runs)
    if empty := [run for run in opened if not run.game_ids]:
        raise UsageError(f"{empty[0].path} holds no finished game yet. Run its command again.")
    found = {
        name: _measure(run, opened, options)
        for name, run in zip(titles(opened), opened, strict=True)
    }

    parts: dict[str, list[pd.DataFrame]] = defaultdict(list)
    charts: dict[Chart, None] = {}
    notes = []
    for (name, findings), run in zip(found.items(), opened, strict=True):
        for table, frame in findings.tables.items():
            parts[table].append(frame.assign(run=name)[["run", *frame.columns]])
        charts |= {chart: None for chart in findings.charts if chart.table in findings.tables}
        notes += [note if len(opened) == 1 else f"{name}: {note}" for note in run.cautions()]
    notes += dict.fromkeys(note for findings in found.values() for note in findings.notes)
    tables = {table: pd.concat(frames, ignore_index=True) for table, frames in parts.items()}
    each = {name: {**f.summary, "verdicts": f.verdicts} for name, f in found.items()}
    only = next(iter(found.values())) if len(found) == 1 else Findings(summary={"runs": each})
    return Result(
        name="behaviour",
        tables=tables,
        charts=list(charts),
        verdicts=only.verdicts,
        summary=only.summary,
        notes=notes,
    )


def _measure(run: Run, beside: Sequence[Run], options: dict[str, Any]) -> Findings:
    others = [(other.game, other.games) for other in beside if other is not run]
    findings = run.game.measure(run.games, others, **options)
    probed = run.analyses().get("probe")
    if probed and not probed.stale and "game_accuracy" in probed.tables:
        # What is represented goes beside what could be known and what is said.
        represented = probed.tables["game_accuracy"].assign(who="probe")
        known = findings.tables.get("by_turn")
        findings.tables["by_turn"] = pd.concat([known, represented], ignore_index=True)
    return findings
