"""Giving an intervention to a seat, once it is known that it can act there."""

from collections.abc import Iterable, Mapping, Sequence

from selfrec.core.arguments import conform
from selfrec.core.errors import UsageError, warn
from selfrec.core.game import Game, Record
from selfrec.core.messages import Label
from selfrec.core.requests import Player
from selfrec.models.engine.reading import Engine
from selfrec.models.interventions import Dose, Intervention
from selfrec.models.players.local import HookedPlayer


def steered(
    game: Game, seats: Mapping[str, Player], seat: str, intervention: Intervention
) -> HookedPlayer:
    conform(f"interventions[{seat!r}]", intervention, Intervention)
    player = seats.get(seat)
    if not isinstance(player, HookedPlayer):
        local = ", ".join(s for s, p in seats.items() if isinstance(p, HookedPlayer)) or "none"
        raise UsageError(f"No local model sits in the seat {seat!r}. Those that have one: {local}.")
    model = player.model
    place = intervention.place
    if place.layer not in model.layers or len(intervention.write) != model.support.width(place):
        raise UsageError(f"That intervention was made for another model than {model.name}.")
    if (possible := game.possible_sites(seat)) is not None:
        _require_sites(intervention.doses, possible, seat)
    return HookedPlayer(Engine(model, (), player.engine.backend.batch_size, intervention))


def warn_if_idle(
    game: Game, records: Sequence[Record], seat: str, intervention: Intervention
) -> None:
    """Games can end before the turn that is steered, and a game need not declare its sites."""
    if seat not in game.viewers():
        return
    for record in records:
        for _, transcript in game.readings([record], [seat]):
            labels = [label for text, label in transcript.prompt.labelled() if text.strip()]
            ends = [transcript.end, transcript.written and transcript.written.end]
            if _reaches(intervention.doses, [*labels, *filter(None, ends)]):
                return
    warn(f"The intervention for {seat!r} matches no site of these games.")


def _reaches(doses: Iterable[Dose], labels: Sequence[Label]) -> bool:
    return any(dose.matches(label.as_columns()) for dose in doses for label in labels)


def _require_sites(doses: Sequence[Dose], possible: Sequence[Label], seat: str) -> None:
    if not possible:
        raise UsageError(f"The seat {seat!r} reads no sites in this game, so it cannot be steered.")
    for dose in doses:
        left, met = [label.as_columns() for label in possible], ""
        for column, value in dose.sites.items():
            values = dict.fromkeys(site[column] for site in left)
            if value not in values:
                choices = ", ".join(repr(known) for known in values if known is not None)
                advice = f"Choose from: {choices}." if choices else f"They have no {column}."
                raise UsageError(
                    f"The intervention for {seat!r} would do nothing: no site{met} has "
                    f"{column}={value!r}. {advice}"
                )
            left = [site for site in left if site[column] == value]
            met += f"{' and' if met else ' with'} {column}={value!r}"
