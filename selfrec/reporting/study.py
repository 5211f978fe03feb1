"""What a study tells its report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from selfrec.core.findings import Verdict
from selfrec.run import Run


@dataclass(frozen=True)
class StudyRun:
    """Its verdicts are corrected already. A saved one that is not among them is exploratory."""

    run: Run
    title: str
    grid: Mapping[str, Any] = field(default_factory=dict)
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)
    """Any of those that `Run.verdicts` gives."""
    others: Mapping[tuple[str, str], Verdict] = field(default_factory=dict)
    """By the names of the result and of the verdict."""
    about: str = ""


@dataclass(frozen=True)
class Study:
    title: str
    runs: Sequence[StudyRun]
    correction: str
    """A sentence on how the verdicts were corrected together."""
    command: str = ""
    methods: str = ""
    notes: Sequence[str] = ()
