"""What to make of a run's verdicts."""

from collections.abc import Mapping

from selfrec.core.findings import Verdict
from selfrec.run import Run

CHANCE = {"available": 0.5, "decodable": 0.5, "beyond_surface": 0.0, "self_specific": 0.0}
"""The value of each verdict's statistic when there is nothing to find."""


def verdicts(run: Run) -> dict[str, Verdict]:
    """The older spelling of `run.verdicts`."""
    return run.verdicts


def weak_yes_notes(found: Mapping[str, Verdict]) -> list[str]:
    """A one-sided test can pass while the two-sided interval reaches chance, and that is weak."""
    return [
        f"The yes for {name} is weak: its 95% interval includes {CHANCE[name]:g}. Confirm it on "
        "new games, with another --seed."
        for name, v in found.items()
        if v.answer == "yes" and name in CHANCE and v.low is not None and v.low <= CHANCE[name]
    ]
