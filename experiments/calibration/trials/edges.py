"""`attend` between sites, where the keys differ from the other sites in what draws attention."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from experiments.calibration.outcome import PLANTED_EVERY, Outcome
from selfrec.analyses.attend.edges import match_edges
from selfrec.core.findings import ALPHA

GAMES, TURNS = 32, 4
_SAME = ["query_role", "query_source", "query_turn", "role", "source", "offset"]


def invented_edges(rng: np.random.Generator) -> pd.DataFrame:
    """Two for each turn of each game."""
    turn = np.tile(np.arange(1, TURNS + 1), 2 * GAMES)
    is_key = rng.random(len(turn)) < turn / (2 * TURNS)
    return pd.DataFrame(
        {
            "group_id": np.repeat(np.arange(GAMES), 2 * TURNS),
            "turn": turn,
            "is_key": is_key,
            "distance": 150 - 30 * turn + rng.integers(4, size=len(turn)),
            "tokens": 1,
            "surprisal": rng.normal(4 + is_key, 1),
            **dict.fromkeys(_SAME, 0),
        }
    )


def edges(seed: int, scratch: Path) -> Iterator[Outcome]:
    """Invented attention between sites, in 32 games.

    Keys are a nat more surprising than other sites, and more often near.
    """
    rng = np.random.default_rng(seed)
    table = invented_edges(rng)
    noise = rng.normal(size=len(table)) + rng.normal(size=GAMES)[table["group_id"]]
    heads = {
        "a head that looks at random": noise,
        "a head that follows surprisal": table["surprisal"] + noise / 10,
        "a head that follows nearness": 100 / table["distance"] + noise / 10,
    }
    if seed % PLANTED_EVERY == 0:
        heads["a head that looks at the keys"] = table["is_key"] + noise
    matched = match_edges(table, rng)
    tested = matched.fault is None
    for name, found in zip(heads, matched.excess(np.column_stack([*heads.values()])), strict=True):
        said, right = tested and found.p_above() <= ALPHA, name.endswith("keys")
        yield Outcome(name, "Is its excess above 0?", right, said, found.value, tested=tested)


TRIALS = {"edges": edges}
