"""How far apart the residual streams of one model's seats are."""

from itertools import combinations

import numpy as np
import pandas as pd

from selfrec import stats
from selfrec.core.findings import Chart
from selfrec.core.selection import Selection, select
from selfrec.run import Run

CHART = Chart(
    "Distance between the copies' residual streams", "heatmap", "distance", "turn", "layer",
    "distance", "run",
    caption="The norm of their difference over their mean norm, averaged over games. It is 0 "
    "where the copies read the same text.",
)  # fmt: skip


def seat_distance(run: Run, where: Selection) -> pd.DataFrame:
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
