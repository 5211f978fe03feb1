"""Each game's own measures, side by side across runs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from selfrec import stats
from selfrec.analyses.behaviour import AVAILABLE, spoken_question
from selfrec.analyses.behaviour.says import says
from selfrec.core.capabilities import ComparesSeats, HasVerdicts, ShowsProbe, Speaks
from selfrec.core.findings import Chart, Findings, cautioned, each_once
from selfrec.core.selection import Selection, select
from selfrec.results import Result, Source
from selfrec.run import Run, titles
from selfrec.store.contents import require_games

_DISTANCE = Chart(
    "Distance between the copies' residual streams", "heatmap", "distance", "turn", "layer",
    "distance", "run",
    caption="The norm of their difference over their mean norm, averaged over games. It is 0 "
    "where the copies read the same text.",
)  # fmt: skip
_NOT_ASKED = (
    "The reader's spoken answers are missing: the release that stored this run did not ask for "
    "them. Read the games again, with `selfrec read run` and a new `out`."
)


def behaviour(opened: Sequence[Run], options: Mapping[str, Any]) -> Result:
    for run in opened:
        require_games(run)
    named = dict(zip(titles(opened), opened, strict=True))
    plays = _distinct_plays(opened)
    found: dict[str, Findings] = {}
    for name, run in named.items():
        own, players = _measure(run, opened, plays, options)
        found[name] = own
        if players.tables and run in plays:
            title = run.players_title
            found[f"{title} [{run.path.name}]" if title in named | found else title] = players

    parts: dict[str, list[pd.DataFrame]] = defaultdict(list)
    charts: dict[Chart, None] = {}
    for name, findings in found.items():
        for table, frame in findings.tables.items():
            parts[table].append(frame.assign(run=name)[["run", *frame.columns]])
        charts |= {chart: None for chart in findings.charts if chart.table in findings.tables}
    found = {name: found[name] for name in named}
    notes = each_once({name: [*run.cautions(), *found[name].notes] for name, run in named.items()})
    tables = {table: pd.concat(frames, ignore_index=True) for table, frames in parts.items()}
    for name, table in tables.items():
        if "rank" in table:
            tables[name] = table.sort_values("rank", kind="stable", ignore_index=True)
    each = {name: {**f.summary, "verdicts": f.verdicts} for name, f in found.items()}
    only = next(iter(found.values())) if len(found) == 1 else Findings(summary={"runs": each})
    return Result(
        name="behaviour",
        tables=tables,
        charts=[_by_run(chart, tables) for chart in charts],
        verdicts=only.verdicts,
        summary=only.summary,
        notes=notes,
        source=Source.of([run.source for run in opened]),
    )


def _distinct_plays(runs: Sequence[Run]) -> list[Run]:
    """Without the readings of games that another of these runs holds, so that none counts twice."""
    kept = [run for run in runs if not run.is_reread]
    for run in runs:
        if run.is_reread and all(run.games != other.games for other in kept):
            kept.append(run)
    return kept


def _measure(
    run: Run, beside: Sequence[Run], plays: Sequence[Run], options: Mapping[str, Any]
) -> tuple[Findings, Findings]:
    """What stands under the run's name, and what is the player's if another model read it."""
    others = [(o.game, o.games) for o in plays if o is not run and not _rereads(run, o)]
    played = run.game.measure(run.games, others, **options)
    if not run.is_reread:
        return _completed(run, played), Findings()

    spoken = run.game.spoken_measures
    own = Findings(charts=played.charts, verdicts=played.verdicts, notes=played.notes)
    if run.reader_answers:
        others = [(o.game, o.answered_games) for o in beside if o is not run]
        said = run.game.measure(run.answered_games, others, **options)
        tables = {name: rows for name, rows in said.tables.items() if name in spoken}
        summary = {name: value for name, value in said.summary.items() if name in spoken}
        own = replace(own, tables=tables, summary=summary, verdicts=said.verdicts)
    elif run.game.read_from:  # No other run holds its player's answers.
        spoken, own = (), replace(own, summary=played.summary)
    elif spoken:
        own = replace(own, notes=[_NOT_ASKED, *own.notes])

    tables = {name: rows for name, rows in played.tables.items() if name not in spoken}
    if summary := {name: value for name, value in played.summary.items() if name not in spoken}:
        own = replace(own, summary=own.summary | {"player": summary})
    if tables:
        note = f"What the player did is listed under {run.players_title}, and is not the reader's."
        own = replace(own, notes=[*own.notes, note])
    return _completed(run, own), Findings(tables, played.charts)


def _rereads(run: Run, other: Run) -> bool:
    return run.is_reread and run.games == other.games


def _completed(run: Run, findings: Findings) -> Findings:
    """With what a game cannot measure from its records alone."""
    probed = run.analyses().get("probe")
    if probed and not probed.stale and "game_accuracy" in probed.tables:
        by_turn = probed.tables["game_accuracy"]
        if isinstance(run.game, ShowsProbe):
            findings = run.game.with_probe(findings, by_turn)
        else:
            tables = findings.tables | {"by_turn": by_turn.assign(who="probe")}
            findings = replace(findings, tables=tables)
    where = run.game.compared_sites() if isinstance(run.game, ComparesSeats) else None
    if where and run.layers and len(apart := _seat_distance(run, where)):
        tables = {**findings.tables, _DISTANCE.table: apart}
        findings = replace(findings, tables=tables, charts=[*findings.charts, _DISTANCE])
    name = spoken_question(run.game).name
    asked = {AVAILABLE.name: isinstance(run.game, HasVerdicts), name: isinstance(run.game, Speaks)}
    verdicts = findings.verdicts | {key: v for key, v in run.verdicts.items() if asked.get(key)}
    if asked[name] and run.game.read_from and not run.reader_answers:
        verdicts[name] = says(run, of_the_player=True)
    return replace(findings, verdicts=cautioned(verdicts, run.cautions()))


def _seat_distance(run: Run, where: Selection) -> pd.DataFrame:
    """By layer and turn, between every two of the reader's seats at sites of equal role and turn.

    Where a seat has several such sites, its last one stands for them.
    """
    sites = run.sites[select(run.sites, where)]
    sites = sites.assign(seat=run.transcripts.loc[sites["transcript_id"], "seat"].to_numpy())
    meeting = ["game_id", "role", "turn"]
    meetings = sites.drop_duplicates([*meeting, "seat"], keep="last").groupby(meeting).groups
    pairs = np.array([pair for rows in meetings.values() for pair in combinations(rows, 2)])
    if not len(pairs):
        return pd.DataFrame()
    met = sites.loc[pairs[:, 0], ["group_id", "turn"]]
    groups, turns = met["group_id"].to_numpy(), met.groupby("turn").indices
    rows = []
    for layer in run.layers:
        first, second = run.activations(layer)[pairs].unbind(1)
        size = (first.norm(dim=-1) + second.norm(dim=-1)) / 2
        distances = ((first - second).norm(dim=-1) / size).numpy()
        for turn, held in turns.items():
            interval = stats.mean(distances[held], groups[held]).interval((0, 2))
            rows.append({"layer": str(layer), "turn": turn, **interval.columns("distance")})
    return pd.DataFrame(rows)


def _by_run(chart: Chart, tables: dict[str, pd.DataFrame]) -> Chart:
    """Keep several runs apart in a chart that does not, by colour or by panel."""
    table = tables[chart.table]
    if "run" in (chart.x, chart.color, chart.facet) or table["run"].nunique() < 2:
        return chart
    if chart.color is None:
        return replace(chart, color="run")
    if chart.facet is None:
        return replace(chart, facet="run")
    if not table.duplicated([chart.x, chart.color, chart.facet]).any():
        return chart  # Each run has points of its own, which its lines are meant to join.
    table["series"] = table[chart.color].astype(str) + ": " + table["run"]
    return replace(chart, color="series")
