"""The options of `compare`."""

from typing import Annotated, Literal

from selfrec.analyses.probe.spec import ProbeSpec
from selfrec.core.spec import INCIDENTAL, Flag
from selfrec.models.options import DeviceOptions, ModelLike

Effect = Literal["decodable", "beyond_surface", "spoken"]
TwoModels = Annotated[tuple[ModelLike, ModelLike] | None, INCIDENTAL, Flag(words=tuple[str, str])]


class CompareSpec(ProbeSpec, DeviceOptions):
    effect: Effect = "decodable"
    """`decodable`, the probe's AUC; `beyond_surface`, what it adds to the words; or `spoken`, how
    far the spoken answer follows the truth, which needs no activations."""
    models: TwoModels = None
    """The two readers, if they are already loaded or have moved. Only `beyond_surface` needs
    them."""
