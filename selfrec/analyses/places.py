"""Which of a run's places an analysis goes through."""

from collections.abc import Sequence
from typing import Any

from selfrec.core.errors import UsageError, require_range
from selfrec.core.layers import Layer, LayerChoice, choose_layers
from selfrec.core.places import Component, Place
from selfrec.store.contents import RunContents, layers_of


def choose_places(
    run: RunContents, component: Component, layers: LayerChoice, heads: Sequence[int] | None
) -> list[Place]:
    """A place for each layer, or for each head of each layer.

    A block that lacks the component is skipped, so that `0-7` works in a hybrid model.
    """
    kept = layers_of(run, component)
    if not (chosen := [layer for layer in choose_layers(layers, run.layers) if layer in kept]):
        raise UsageError(
            f"The run has no {component} at those layers. Choose from: {', '.join(map(str, kept))}."
        )
    if component != "head":
        return [Place(component, layer) for layer in chosen]
    count = run.reader.heads or 0
    for head in heads or ():
        require_range("head", head, 0, count - 1)
    return [Place("head", n, head) for n in chosen for head in sorted(set(heads or range(count)))]


def layers_in(places: Sequence[Place]) -> list[Layer]:
    return list(dict.fromkeys(place.layer for place in places))


def place_settings(settings: dict[str, Any], places: Sequence[Place]) -> dict[str, Any]:
    """With the places listed. Defaults are left out, so that stored results still match."""
    settings = settings | {"layers": layers_in(places)}
    if places[0].head is None:
        del settings["heads"]
    else:
        settings["heads"] = list(dict.fromkeys(place.head for place in places))
    if places[0].component == "residual":
        del settings["component"]
    return settings


def lacking_note(run: RunContents, component: Component) -> list[str]:
    kept = run.components[component]
    lacking = ", ".join(str(n) for n in run.layers if n not in kept and n != "embed")
    return [f"These blocks have no {component}, and are left out: {lacking}."] if lacking else []
