"""The logit lens: the model's answer as it stands after each layer."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from selfrec.analyses.base import ReaderOptions, RunAnalysis, function_of
from selfrec.core.analysis import PlannedRun
from selfrec.core.findings import Findings
from selfrec.core.layers import choose_layers
from selfrec.core.spec import Layers

if TYPE_CHECKING:
    from selfrec.core.summary import Statement
    from selfrec.results import Result
    from selfrec.run import Run


class LensAnalysis(RunAnalysis, ReaderOptions):
    """Unembed the stored stream at each answer position, for every layer and turn."""

    name = "lens"
    title = "Logit lens"
    introduction = "The model's answer, as it stands after each layer."
    procedure = "read the answer through the logit lens"
    printed = ("last_turn",)
    passes = 0.1
    order = 80

    layers: Layers = None
    """Such as `embed,0,10-12`. By default, all that the run keeps."""

    def check(self, run: PlannedRun) -> None:
        run.require_kept(self.layers)

    def analyse(self, run: "Run") -> Findings:
        from selfrec.analyses.lens.run import lens

        layers = choose_layers(self.layers, run.reader.layers)
        return lens(run, self.load(run), layers)

    @classmethod
    def summarise(cls, result: "Result") -> Iterable["Statement"]:
        from selfrec.analyses.lens.summary import summarise

        return summarise(result)


lens = function_of(LensAnalysis)
