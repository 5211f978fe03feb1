"""The read-out: how expected a token was, from its own residual stream."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import StandardScaler

from selfrec import stats
from selfrec.core.errors import UsageError
from selfrec.core.game import Record
from selfrec.core.selection import select
from selfrec.run import Run

_PENALTIES = np.logspace(0, 5, 11)
_LEAST_TOKENS = 20


@dataclass(frozen=True)
class Expectedness:
    direction: torch.Tensor
    """A change of the stream, times this, is a change of predicted log-probability in nats."""
    held_out: stats.Linearised
    """Its correlation with the true log-probability, on the games that it was not fitted to."""

    @classmethod
    def fit(cls, run: Run, layer: int, fitting: Sequence[Record]) -> Self:
        sites = run.sites[select(run.sites, run.game.written_sites())]
        x, y = run.activations(layer)[sites.index.tolist()].numpy(), -sites["surprisal"].to_numpy()
        known = sites["game_id"].isin(record["game_id"] for record in fitting).to_numpy()
        if min(known.sum(), (~known).sum()) < _LEAST_TOKENS:
            raise UsageError(
                f"Too few tokens to fit and test the read-out: each half of the games needs "
                f"{_LEAST_TOKENS}. Play more `games`."
            )
        scaler = StandardScaler().fit(x[known])
        ridge = RidgeCV(_PENALTIES).fit(scaler.transform(x[known]).astype(float), y[known])
        direction = ridge.coef_ / scaler.scale_
        agreement = _standardised(x[~known] @ direction) * _standardised(y[~known])
        return cls(
            torch.tensor(direction).float(), stats.mean(agreement, sites["group_id"][~known])
        )


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / max(values.std(), 1e-12)
