"""The question and the options of a crossed design's test."""

from typing import Annotated, Any

from selfrec.analyses.base import SavingOptions
from selfrec.analyses.compare.spec import TwoModels
from selfrec.analyses.probe.spec import ProbeSpec
from selfrec.core.calls import Call
from selfrec.core.findings import Overview, Question
from selfrec.core.spec import INCIDENTAL, PYTHON_ONLY
from selfrec.models.options import DeviceOptions

SELF_SPECIFIC = Question(
    "self_specific",
    "Is it about self?",
    chance=0.0,
    organism="keyed",
    overview=Overview(
        short="About self?",
        test="Two models read their own games and each other's, and each must lead on its own.",
        limit="A model may simply find its own tokens likelier than another model does.",
        yes="Each of the two models reads its own games better than the other does",
        no="The two models were not both shown to read their own games better than the other does",
        untested="whether it is about self",
        headline="each reads its own games better than the other does (by {number} in AUC)",
        strength=5,
    ),
)


class CrossedOptions(ProbeSpec, DeviceOptions, SavingOptions):
    models: TwoModels = None
    """The two models, if they are already loaded or have moved."""
    design: Annotated[dict[str, Any] | None, INCIDENTAL, PYTHON_ONLY] = None
    """The settings to save with the result, which identify its attempt. By default, the probe's."""
    call: Annotated[Call | None, INCIDENTAL, PYTHON_ONLY] = None
    """The call to save with it: the one that played the games, since no command takes four runs."""
