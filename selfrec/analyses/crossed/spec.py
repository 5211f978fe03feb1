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
    overview=Overview(
        short="About self?",
        test="Two models read their own games and each other's, and each must lead on its own.",
        limit="The questions above can be yes for any two authors. This one can rest on how likely "
        "the model finds its own tokens.",
        yes="It and a second model each read their own games better than the other does",
        no="It and a second model were not both shown to read their own games better",
        untested="whether it is about self",
        headline="it is about self, by the crossed test",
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
