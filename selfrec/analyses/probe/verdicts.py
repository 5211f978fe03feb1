"""The verdicts `decodable` and `beyond_surface`. `level` is what this attempt's p must reach."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import pandas as pd

from selfrec import stats
from selfrec.analyses.probe.estimators import Estimator
from selfrec.analyses.probe.gain import MARGIN, SATURATED, gain, tested_gain
from selfrec.analyses.probe.sensitivity import Sensitivity
from selfrec.analyses.probe.sweep import ALL, BOTH, LIKELY, PROBE, SURFACE, Sweep
from selfrec.core.analysis import MIN_GROUPS
from selfrec.core.findings import ALPHA, POWER, Verdict
from selfrec.core.lengths import LENGTH_COUNTS

_AUC, _GAIN = "held-out AUC", "gain in held-out AUC over the surface baseline"
_MOST_NAMED = 5
_PLANTED = {
    "decodable": "A planted direction with an AUC of {:.2f}",
    "beyond_surface": "A planted direction that adds {:.2f}",
}
_UNMEASURED = "What your estimator could have missed was not measured."

Tested = tuple[stats.Interval, float]
"""A statistic and its p."""


@dataclass(frozen=True)
class ByAuthor:
    """One statistic against each other author, when there are several."""

    results: dict[str, Tested]

    @property
    def tested(self) -> dict[str, Tested]:
        return {name: found for name, found in self.results.items() if found[0].n >= MIN_GROUPS}

    def weigh(self, pooled: Verdict, level: float, claim: str) -> Verdict:
        """A `yes` against the others together stands only if it holds against each."""
        if pooled.answer != "yes" or not self.results:
            return pooled
        tested = self.tested
        p = max([pooled.p or 0, *(own_p for _, own_p in tested.values())])
        rare = [name for name in self.results if name not in tested]
        aside = f" Too few texts to be tested alone: {_listed(rare)}." if rare else ""
        if failed := [name for name, (_, own_p) in tested.items() if own_p > level]:
            weakest = max(failed, key=lambda name: tested[name][1])
            reason = (
                f"{claim} against the other authors together, but this was not shown against "
                f"{_listed(failed)}. To learn what could have been missed, probe that pair alone."
            )
            metric, interval = f"{pooled.metric}, against {weakest}", asdict(tested[weakest][0])
            return Verdict("not_detected", reason + aside, metric, **interval, p=p)
        each = f" This holds against each of {_listed(list(tested))}." if tested else ""
        return replace(pooled, reason=pooled.reason + each + aside, p=p)


def author_aucs(sweep: Sweep) -> ByAuthor:
    scores = sweep.selected(PROBE).held_out[:, 0]
    areas = {name: part.auc(scores) for name, part in sweep.examples.by_author.items()}
    return ByAuthor({name: (a.interval((0, 1)), a.p_above(0.5)) for name, a in areas.items()})


def author_gains(sweep: Sweep) -> ByAuthor:
    parts = sweep.examples.by_author.items()
    return ByAuthor({name: tested_gain(sweep, BOTH, SURFACE, part) for name, part in parts})


def decodable(sweep: Sweep, level: float = ALPHA) -> Verdict:
    target, interval, p = sweep.examples.target, sweep.interval(PROBE), sweep.decodable_p()
    question = (sweep.examples.run.reader_played and target.own_question) or target.question
    if p > level or interval.estimate <= 0.5:
        reason = f"No probe could tell {question}."
        return Verdict("not_detected", reason, _AUC, **asdict(interval), p=p)
    best = sweep.best_place()
    subject = "The residual stream tells" if best.component == "residual" else "Activations tell"
    subject = "Your features tell" if sweep.examples.features else subject
    reason = f"{subject} {question}, best at {best}."
    found = Verdict("yes", reason, _AUC, **asdict(interval), p=p)
    return author_aucs(sweep).weigh(found, level, "The probe beats chance")


def beyond_surface(sweep: Sweep, level: float = ALPHA) -> Verdict:
    added, p = tested_gain(sweep, BOTH, SURFACE)
    interval, baseline = asdict(added), (sweep.retest or sweep).interval(SURFACE).estimate
    how = " with the shuffled reading" * bool(sweep.retest)
    if baseline >= SATURATED:
        return Verdict.untested(
            f"The words alone score {baseline:.3f}{how}, which leaves no room for a gain of more "
            f"than {MARGIN}. Compare with an author who is harder to tell apart, or use shorter "
            "games."
        )
    if p > level:
        reason = (
            f"Activations were not shown to add more than {MARGIN} to the words alone, which "
            f"score {baseline:.2f}{how}."
        )
        return Verdict("not_detected", reason, _GAIN, **interval, p=p)
    if not sweep.retest:
        return lacking_shuffled(sweep)
    further, further_p = gain(sweep, ALL, LIKELY)
    reason = (
        f"Activations in context add to the words alone, which score {baseline:.2f}{how}. "
        f"With likelihood in the baseline too, the gain is {further.value:+.3f}, and "
        f"{'remains' if further_p <= level else 'is not significant'}."
    )
    found = Verdict("yes", reason, _GAIN, **interval, p=p)
    return author_gains(sweep).weigh(found, level, "Activations add to the words")


def lacking_shuffled(*sweeps: Sweep) -> Verdict:
    """For a gain that would otherwise be a `yes`."""
    cause = max(sweep.not_shuffled for sweep in sweeps)
    return Verdict.untested(
        "Activations add to the words out of context. A yes also needs the model to read the same "
        f"words in another order, and that could not be done. {cause}".strip()
    )


def judge(sweep: Sweep, level: float = ALPHA) -> tuple[dict[str, Verdict], pd.DataFrame]:
    """Both verdicts, a null result with its sensitivity, and the games that effects would need."""
    found = {"decodable": decodable(sweep, level), "beyond_surface": beyond_surface(sweep, level)}
    if found["decodable"].answer == "yes":
        words = f"The surface baseline scores {sweep.interval(SURFACE).estimate:.2f} without it."
        found["decodable"] = _adding(found["decodable"], words)
    if sweep.examples.length_counts:
        found = {name: _adding(verdict, LENGTH_COUNTS) for name, verdict in found.items()}
    sensitivity = Sensitivity(sweep, (sweep.retest or sweep).selected(SURFACE), level)
    needed: list[dict[str, Any]] = []
    for name, verdict in found.items():
        if verdict.answer == "not_detected" and verdict.metric in (_AUC, _GAIN):
            if isinstance(sweep.kind, Estimator):  # Planting solves for our own fits only.
                found[name] = _adding(verdict, _UNMEASURED)
                continue
            found[name] = with_sensitivity(verdict, getattr(sensitivity, name), _PLANTED[name])
            needed += sensitivity.games_needed(name)
    return found, pd.DataFrame(needed)


def with_sensitivity(verdict: Verdict, weakest: float | None, planted: str) -> Verdict:
    if weakest is None:
        sentence = "No planted effect, however strong, is reliably found here. Add games."
    else:
        sentence = (
            f"{planted.format(weakest)} is found {POWER:.0%} of the time here, and a weaker one "
            "could have been missed."
        )
    return replace(_adding(verdict, sentence), sensitivity=weakest)


def _adding(verdict: Verdict, sentence: str) -> Verdict:
    return replace(verdict, reason=f"{verdict.reason} {sentence}")


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(str, names[:_MOST_NAMED])) + more
