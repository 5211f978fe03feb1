"""The options of `expectation`."""

from typing import Literal

from selfrec.core.spec import Layers, Spec

Scored = Literal["chosen", "shown"]


class ExpectationSpec(Spec):
    scored: Scored | None = None
    """Predict a text's log-probability where it was chosen, or where it is shown.
    [default: chosen, in games that choose moves on a side branch]"""
    layers: Layers = None
    """The layers to choose among, in both readers. [default: 8 of each, evenly spaced]"""
    seed: int = 0
    """Decides the folds."""
