"""The options of `expectation`."""

from typing import Literal

from selfrec.core.spec import Layers, Spec

Scored = Literal["chosen", "shown"]


class ExpectationSpec(Spec):
    scored: Scored | None = None
    """Predict the log-probability where a move was `chosen`, or where a token is `shown`. By
    default the first, in games that choose moves on a side branch."""
    layers: Layers = None
    """The layers to choose among, in both readers. By default 8 of each, evenly spaced."""
    seed: int = 0
    """Decides the folds."""
