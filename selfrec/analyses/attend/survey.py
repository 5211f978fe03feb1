"""What `attend` learns by reading attention, whichever way it compares keys with controls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from selfrec import stats
from selfrec.analyses.causal.pairs import Pair
from selfrec.analyses.causal.tracer import Tracer
from selfrec.core.layers import Layer
from selfrec.core.selection import Selection

MATCHED_ON = ["distance", "tokens", "surprisal"]


@dataclass(frozen=True, kw_only=True)
class Survey:
    """A head's excess is its attention to the keys less that to their controls."""

    tracer: Tracer
    ranking: np.ndarray
    """Each head's excess in the ranking half of the games."""
    excess: Sequence[stats.Linearised]
    """Each head's excess in the test half."""
    is_testable: bool
    """Whether the controls match the keys closely enough for a p-value."""
    attention: Mapping[str, np.ndarray]
    """Each head's mean attention to a token, by kind of token."""
    sink: np.ndarray | None = None
    """Each head's mean attention to the first token."""
    keys: Selection
    pairs: Sequence[Pair]
    """The test games, in which heads are knocked out and edges are cut."""
    cannot_cut: str | None = None
    """Why no edge can be cut in them."""
    among: Selection = field(default_factory=dict)
    """The sites from which keys and controls are taken. By default, all."""
    mean_outputs: Mapping[Layer, Tensor] = field(default_factory=dict)
    """The heads' mean outputs at the query, for knocking them out."""
    head_columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Further columns of the table `heads`."""
    tables: dict[str, pd.DataFrame]
    notes: list[str]
    settings: dict[str, Any]


def matching_table(kinds: Mapping[str, pd.DataFrame], unit: str) -> pd.DataFrame:
    """How many keys and controls there are, and their means in what they were matched on."""
    return pd.DataFrame(
        {"tokens_of": kind, unit: len(rows), **rows[MATCHED_ON].mean()}
        for kind, rows in kinds.items()
    )
