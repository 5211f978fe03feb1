"""Does a probe that was trained on one run work on another?"""

from typing import TYPE_CHECKING

from selfrec.analyses.base import RunsAnalysis, function_of
from selfrec.analyses.probe.spec import TransferSpec
from selfrec.core.findings import Findings

if TYPE_CHECKING:
    from selfrec.run import Run


class TransferAnalysis(TransferSpec, RunsAnalysis):
    """Train a probe on each of the runs that one model read, and test it on them all.

    Each probe reads the layer that is best in its own run. Material that two runs share is held
    out, fold by fold. The result belongs to no one run, and is not saved.
    """

    name = "transfer"
    procedure = "tested each run's probe on the other runs"
    subject = "one reader"
    order = 90

    def analyse(self, *runs: "Run") -> Findings:
        from selfrec.analyses.transfer.run import transfer

        return transfer(runs, self)


transfer = function_of(TransferAnalysis)
