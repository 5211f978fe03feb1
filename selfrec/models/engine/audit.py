"""Reading a few stored rows again, on the plain back end, to see that they are this model's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd
import torch

from selfrec.core.game import Record
from selfrec.core.messages import Transcript
from selfrec.core.places import Place
from selfrec.models.engine.capture import capture_sites
from selfrec.models.engine.reading import Engine, Reading
from selfrec.models.players.local import HookedPlayer
from selfrec.models.rounding import Gap, Values, compare
from selfrec.models.support import read_values

_SCORES = {"surprisal": "surprisal", "logprob": "log-probability", "entropy": "entropy"}
# Of a player whose activations are not kept, this many last tokens are compared.
_LAST_TOKENS = 32


@dataclass(frozen=True)
class Stored:
    """One chunk's worth of what a reader read."""

    readings: Sequence[tuple[Record, Transcript]]
    transcripts: pd.DataFrame
    sites: pd.DataFrame
    activations: Mapping[Place, torch.Tensor]

    @property
    def lengths(self) -> pd.Series:
        table = self.transcripts.set_index("transcript_id")
        return table["shared"] + table["ids"].map(len)

    def sample(self, others: int) -> list[str]:
        """The longest transcript and, with `others`, a branch and that many of the shortest."""
        parents = self.transcripts.set_index("transcript_id")["parent_id"].dropna()
        order = self.lengths.sort_values(kind="stable").index
        chosen = [order[-1]]
        if others:
            trunk = parents.get(order[-1], order[-1])
            branches = [name for name in order if parents.get(name) == trunk]
            chosen += branches[len(branches) // 2 :][:1]
            chosen += [name for name in order if name not in parents and name != trunk][:others]
        return list(dict.fromkeys([*chosen, *(parents[n] for n in chosen if n in parents)]))


def audit(engine: Engine, stored: Stored, names: Sequence[str], *also: str) -> Gap | None:
    """How far these transcripts lie from a plain reading. None if they now get other tokens.

    `also` names the precision that they were stored in.
    """
    readings = [(r, t) for r, t in stored.readings if f"{r['game_id']}/{t.name}" in names]
    plain = HookedPlayer(engine.plain())
    first = capture_sites(plain, readings)
    held = stored.transcripts.set_index("transcript_id").reindex(names)
    for row in first.transcripts.itertuples():
        then = held.loc[row.transcript_id]
        if then["shared"] != row.shared or list(then["ids"]) != row.ids:
            return None
    if first.sites.empty:
        return Gap("no site", 0, 0)
    rows = stored.sites.index[stored.sites["transcript_id"].isin(names)].tolist()
    if len(rows) != len(first.sites):
        return None
    known = {c: first.sites[c].notna().to_numpy() for c in _SCORES if c in first.sites}

    def values(sites: pd.DataFrame, activations: Mapping[Place, torch.Tensor]) -> Values:
        kept = {str(place): activations[place] for place in engine.places}
        scores = {_SCORES[c]: torch.tensor(sites[c].to_numpy()[at]) for c, at in known.items()}
        return kept | {f"the {name}": column for name, column in scores.items()}

    unread = [first]

    def read() -> Values:
        again = unread.pop() if unread else capture_sites(plain, readings)
        return values(again.sites, again.activations)

    found = values(stored.sites.loc[rows], {n: a[rows] for n, a in stored.activations.items()})
    return compare(engine.model, found, read, *also)


def audit_longest(engine: Engine) -> Gap:
    """For a player that stores nothing: the end of the longest sequence that it has read."""
    ids, strengths = engine.longest.ids, engine.longest.strengths
    readings = [Reading(ids, range(len(ids))[-_LAST_TOKENS:], strengths)]
    found = read_values(engine, readings)
    return compare(engine.model, found, lambda: read_values(engine.plain(), readings))
