"""Giving an intervention to a seat, and checking that edits match some site."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from selfrec.core.capabilities import DeclaresSites
from selfrec.core.edits import Edit, Intervention
from selfrec.core.errors import UsageError, warn
from selfrec.core.game import Game, Record
from selfrec.core.messages import Transcript, with_edit
from selfrec.core.requests import Player, Reply, Request
from selfrec.models.players.local import HookedPlayer


class SteeredPlayer(HookedPlayer):
    """Adds one edit to every request. Other seats of the same model keep the unsteered player."""

    def __init__(self, player: HookedPlayer, edit: Edit) -> None:
        model = player.model
        super().__init__(model, model.engine(batch_size=player.engine.backend.batch_size))
        self.edit = edit

    def answer(self, requests: Sequence[Request]) -> list[Reply]:
        return super().answer([with_edit(request, self.edit) for request in requests])


def steered(
    game: Game, seats: Mapping[str, Player], seat: str, intervention: Intervention
) -> SteeredPlayer:
    """The seat's player with an intervention. One that could never act there is refused."""
    player = seats.get(seat)
    if not isinstance(player, HookedPlayer):
        local = ", ".join(s for s, p in seats.items() if isinstance(p, HookedPlayer)) or "none"
        raise UsageError(f"No local model sits in the seat {seat!r}. Those that have one: {local}.")
    player.check_edits([intervention])
    if isinstance(game, DeclaresSites) and (possible := game.possible_sites(seat)) is not None:
        if not possible:
            raise UsageError(
                f"The seat {seat!r} reads no sites in this game, so it cannot be steered."
            )
        sites = [label.as_columns() for label in possible]
        intervention.require_sites(sites, f"The intervention for {seat!r}")
    return SteeredPlayer(player, intervention)


def interventions_of(seats: Mapping[str, Player]) -> dict[str, dict[str, Any]]:
    """Each steered seat's intervention, as a run's identity stores it."""
    edits = {seat: p.edit for seat, p in seats.items() if isinstance(p, SteeredPlayer)}
    return {seat: edit.model_dump(mode="json") for seat, edit in edits.items()}


def warn_if_idle(game: Game, records: Sequence[Record], seat: str, edit: Edit) -> None:
    """Games can end before the turn that is steered, and a game need not declare its sites."""
    shown = (t for record in records for _, t in game.transcripts_of([record], [seat]))
    if seat in game.viewers() and not any(_matches(edit, transcript) for transcript in shown):
        warn(f"The intervention for {seat!r} matches no site of these games.")


def warn_if_unmatched(transcripts: Iterable[Transcript]) -> None:
    """A game's own edits do nothing if, say, their role is misspelt."""
    matches = [_matches(edit, each) for each in transcripts for edit in each.edits]
    if matches and not any(matches):
        warn("The edits of these games match no site in their transcripts, so they do nothing.")


def _matches(edit: Edit, transcript: Transcript) -> bool:
    labels = [label for text, label in transcript.prompt.labelled() if text.strip()]
    labels += filter(None, [transcript.end, transcript.written and transcript.written.end])
    return any(dose.matches(label.as_columns()) for dose in edit.doses for label in labels)
