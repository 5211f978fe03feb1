"""The two local models that a study compares."""

from collections.abc import Sequence

from selfrec.core.errors import UsageError
from selfrec.core.layers import LayerChoice, choose_layers
from selfrec.core.requests import NOT_LOCAL
from selfrec.models.loading import is_model
from selfrec.models.model import HookedModel
from selfrec.models.options import ModelLike
from selfrec.models.players.local import HookedPlayer
from selfrec.runner.players import Players


def load_pair(
    models: Sequence[ModelLike], players: Players, layers: LayerChoice
) -> dict[str, HookedModel]:
    """As `a` and `b`. Both are loaded and checked before either starts its long work."""
    if is_model(models) or len(models) != 2:
        raise UsageError("This study compares two models. Give two as `models`.")
    pair = {}
    for letter, model in zip("ab", models, strict=True):
        is_local = not (isinstance(model, str) and model.startswith(NOT_LOCAL))
        if not (is_local and isinstance(player := players.player(model), HookedPlayer)):
            raise UsageError(f"{model} has no activations to keep. Both models must be local.")
        choose_layers(layers, player.model.layers)
        pair[letter] = player.model
    if pair["a"].revision == pair["b"].revision or pair["a"].name == pair["b"].name:
        raise UsageError(f"Both models are {pair['a'].name}. Give two different ones.")
    return pair
