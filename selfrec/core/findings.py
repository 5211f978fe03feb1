"""What an analysis found, as plain data: verdicts, tables, and how to chart them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Self

if TYPE_CHECKING:
    import pandas as pd

ALPHA = 0.05
POWER = 0.8
"""How often a test must find an effect, for that to be its sensitivity."""
IDEAL_OBSERVER = "accuracy of the ideal observer"
"""The metric of an `available` verdict that is an upper bound on any reader's accuracy."""
NULL_LIMIT = "null, 95% limit"
"""The name of the series that shows the 95th percentile under permuted labels."""


@dataclass(frozen=True)
class Overview:
    """The words for a question on a report's first screen. `{question}` is the game's target."""

    short: str
    """A column's heading."""
    test: str
    """How it is tested."""
    limit: str
    """What a `yes` does not show."""
    yes: str
    no: str
    untested: str = ""
    """Completes "Left open: ..."."""
    headline: str = ""
    """What a `yes` says of the model, with its statistic as `{number}`. A question about the text
    alone has none."""
    caveat: str = ""
    """Completes the headline's "..., but"."""
    strength: int = 0
    """Of the questions with a `yes`, the strongest gives the headline."""
    of_a_preference: str = ""
    """For a question about the spoken answer: what a `yes` says if the game asked only for a
    preference. It then has no part in the headline."""


@dataclass(frozen=True)
class Question:
    """What a verdict answers."""

    name: str
    """The verdict's key."""
    text: str
    chance: float | None = None
    """Its statistic when there is nothing to find."""
    least_p: float = 0.0
    """The smallest p that its test can give, if more permutations cannot lower it."""
    overview: Overview | None = None
    """If it is given, every run lists this verdict, as `not_tested` until it is tested."""
    instead_of: str | None = None
    """The verdict whose place it takes. Only the runs of games that ask it then list it."""
    organism: str | None = None
    """The kind of organism that should get a `yes`, and whose sibling should not."""

    @property
    def short(self) -> str:
        return self.overview.short if self.overview else self.text

    def is_weak_yes(self, verdict: "Verdict") -> bool:
        """A one-sided test can pass while the two-sided interval reaches chance."""
        if verdict.answer != "yes" or self.chance is None or verdict.low is None:
            return False
        return bool(verdict.low <= self.chance)


@dataclass(frozen=True)
class Verdict:
    """An answer with its preset statistic, 95% interval, number of groups and one-sided p."""

    answer: Literal["yes", "not_detected", "not_tested"]
    """`not_detected` is no proof of absence: see `sensitivity`."""
    reason: str
    """The finding in words."""
    metric: str | None = None
    """The name of the statistic."""
    estimate: float | None = None
    """Its value."""
    low: float | None = None
    """The lower end of its interval."""
    high: float | None = None
    """The upper end."""
    n: int | None = None
    """How many groups of games it rests on."""
    p: float | None = None
    """Corrected for the earlier attempts at this question."""
    p_uncorrected: float | None = None
    """Before that correction."""
    attempt: int = 1
    """Its place among the run's attempts at this question."""
    exploratory: bool = False
    """It is not the planned test, which is a run's first attempt at the question."""
    command: str | None = None
    """What to run in order to test it."""
    cautions: list[str] = field(default_factory=list, compare=False)
    """What must be known of the run first, such as that its game was not really played."""
    sensitivity: float | None = None
    """With `not_detected`: the weakest planted effect that this test finds 80% of the time."""
    out_of_date: bool = False
    """A fault of an older release could have changed it. `command` makes it again."""
    details: dict[str, float] = field(default_factory=dict, compare=False)
    """Further numbers that its reason cites, by name."""
    lower_bound: bool = False
    """Its statistic only bounds the answer from below, so short of `yes` it is `not_tested`."""

    @classmethod
    def untested(cls, cause: str, command: str | None = None) -> Self:
        return cls("not_tested", f"{cause} Next: {command}" if command else cause, command=command)

    @property
    def is_lost_to_correction(self) -> bool:
        """It would have been a `yes`, were it the only test."""
        alone = self.p_uncorrected
        return self.answer != "yes" and alone is not None and alone <= ALPHA

    @property
    def sentence(self) -> str:
        """The reason without the command."""
        return self.reason.removesuffix(f" Next: {self.command}")


class Caution(str):
    """A note that bears on one question. Any other note of a run bears on them all."""

    question = ""


def bearing_on(question: str, notes: Iterable[str]) -> list[str]:
    """The notes, each marked with the name of the verdict beside which a report shows it."""
    cautions = list(map(Caution, notes))
    for caution in cautions:
        caution.question = question
    return list(cautions)


def each_once(notes: Mapping[str, Sequence[str]]) -> list[str]:
    """Several runs' notes, by title. One names its runs, unless it is about them all."""
    runs = {note: [t for t in notes if note in notes[t]] for own in notes.values() for note in own}
    return [n if len(of) == len(notes) else f"{'; '.join(of)}: {n}" for n, of in runs.items()]


def cautioned(verdicts: Mapping[str, Verdict], cautions: Sequence[str]) -> dict[str, Verdict]:
    """Each verdict with these cautions before any of its own."""
    return {
        name: replace(verdict, cautions=list(dict.fromkeys([*cautions, *verdict.cautions])))
        for name, verdict in verdicts.items()
    }


@dataclass(frozen=True)
class Chart:
    """A figure of one table. Axes take their titles from the columns.

    The columns `low` and `high`, if the table has them, are drawn as intervals. A heatmap is
    coloured by `color`; lines, bars and dots get one series for each of its values.
    """

    title: str
    """Shown above it."""
    kind: Literal["line", "bar", "dots", "heatmap"]
    """How it is drawn."""
    table: str
    """The name of its table."""
    x: str
    """The column along the first axis."""
    y: str
    """The column of the values, or of a heatmap's rows."""
    color: str | None = None
    """The column that colours it."""
    facet: str | None = None
    """A column with a panel for each value."""
    chance: float | None = None
    """The value when there is nothing to find, which is marked."""
    caption: str = ""
    """A sentence on how to read it."""
    band: str | None = NULL_LIMIT
    """The series that is the upper limit under the null. It is shaded down to `chance`."""

    @property
    def measure(self) -> str:
        """The column of the values."""
        return str(self.color) if self.kind == "heatmap" else self.y


@dataclass(frozen=True)
class Findings:
    tables: dict[str, "pd.DataFrame"] = field(default_factory=dict, repr=False)
    """The first is the main one."""
    charts: list[Chart] = field(default_factory=list, repr=False)
    """The first is the main one."""
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    """By name, such as `decodable`."""
    summary: dict[str, Any] = field(default_factory=dict)
    """Headline figures. They are top-level keys of the JSON output."""
    notes: list[str] = field(default_factory=list)
    """Cautions, the gravest first."""
    settings: dict[str, Any] = field(default_factory=dict, repr=False)
    """The options that decided it."""
