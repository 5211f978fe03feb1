"""The statistics of the crossed design, and the verdict `self_specific`."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from torch import Tensor

from selfrec import stats
from selfrec.analyses.probe.baselines import likelihood_parts
from selfrec.analyses.probe.crossfit import Scores, stack
from selfrec.analyses.probe.gain import MARGIN, SATURATED, lead
from selfrec.analyses.probe.sensitivity import Sensitivity, auc_of, weakest
from selfrec.analyses.probe.shuffled import Reader, with_reading
from selfrec.analyses.probe.sweep import BOTH, PROBE, SURFACE, Sweep, sweep_layers
from selfrec.analyses.probe.verdicts import lacking_shuffled, with_sensitivity
from selfrec.core.analysis import MIN_GROUPS
from selfrec.core.errors import UsageError
from selfrec.core.findings import ALPHA, Chart, Findings, Verdict
from selfrec.examples.design import NothingToProbe
from selfrec.examples.splits import FOLDS

CHART = Chart(
    "Who reads whose games better", "bar", "readers", "games_of", "gain", "reader", chance=0,
    caption="Gain in held-out AUC over one baseline, which holds both readers' surface features.",
)  # fmt: skip
_METRIC = "the smaller home advantage in held-out AUC"
_PLANTED = "A direction with an AUC of {:.2f}, planted in each host's reading of its own games,"


@dataclass(frozen=True)
class Contest:
    """Each reader's activations on one set of games, added in turn to one baseline."""

    home: Sweep
    away: Sweep
    parts: list[Tensor]
    """Of the baseline."""

    @cached_property
    def baseline(self) -> Scores:
        return stack(self.home.examples, self.parts)

    @cached_property
    def scores(self) -> list[Scores]:
        """The host's, then the visitor's."""
        return [stack(self.home.examples, [*self.parts, probe.nested]) for probe in self._probes]

    @cached_property
    def gains(self) -> list[stats.Linearised]:
        pairs = zip(self.scores, self._probes, strict=True)
        return [lead(self.home.examples, own, self.baseline, probe) for own, probe in pairs]

    @cached_property
    def advantage(self) -> stats.Linearised:
        return lead(self.home.examples, self.scores[0], self.scores[1], self._probes[0])

    @property
    def interval(self) -> stats.Interval:
        return self.advantage.interval((-1, 1)).agreeing(0, self.advantage.p_above())

    @cached_property
    def p(self) -> float:
        """The host must beat the visitor, the baseline and chance."""
        ps = self.advantage.p_above(), self.gains[0].p_above(MARGIN), self.home.decodable_p()
        return max(*ps, self._retested(self.home.retest) if self.home.retest else 0)

    def _retested(self, retest: Sweep) -> float:
        """The same p, with the host's shuffled reading in the baseline.

        Summing the probes over a game can take both to an AUC of 1, so a lead either way counts.
        """
        examples, probe = retest.examples, self._probes[0]
        parts = [*self.parts, *(retest.selected(SURFACE, by).nested for by in (BOTH, SURFACE))]
        baseline, ps = stack(examples, parts), []
        for added in (retest.added_by, self.home.added_by):
            host, visitor = (stack(examples, [*parts, *added(each)]) for each in self._probes)
            over_visitor, over_words = (lead(examples, host, x, probe) for x in (visitor, baseline))
            ps.append(max(over_visitor.p_above(), over_words.p_above(MARGIN)))
        return min(ps)

    def power(self, level: float) -> Callable[[float], float]:
        """By the strength of an effect that is added to what the host already has."""
        tests = Sensitivity(self.home, self.scores[0], level)
        rivals = [(tests.areas(self.scores[1]), 0.0), (tests.areas(self.baseline), MARGIN)]
        return lambda strength: tests.lead_power(tests.plantings.at(strength), rivals)

    @cached_property
    def _probes(self) -> list[Scores]:
        return [sweep.selected(PROBE, BOTH) for sweep in (self.home, self.away)]


@dataclass(frozen=True)
class Crossing:
    """Both sets of games, over the words, and over the words and both readers' likelihood."""

    names: Sequence[str]
    over_words: list[Contest]
    over_likelihood: list[Contest]
    notes: list[str]

    @classmethod
    def of(cls, names: Sequence[str], pairs: Sequence[tuple[Sweep, Sweep]]) -> "Crossing":
        """`pairs[i]` is player i's games as read by player i, and by the other."""
        crossing = cls(names, [], [], [])
        for name, (whole, away) in zip(names, pairs, strict=True):
            home, away = _split_alike(name, whole, away)
            if left_out := whole.examples.usable.sum() - home.examples.usable.sum():
                crossing.notes.append(
                    f"{left_out} of {whole.examples.usable.sum()} moves in {name}'s games were "
                    "left out of `self_specific`: the two tokenizers split them differently."
                )
            words = [s.selected(SURFACE, by).nested for s in (home, away) for by in (BOTH, SURFACE)]
            likelihood = likelihood_parts(home.examples, away.examples)
            crossing.over_words.append(Contest(home, away, words))
            crossing.over_likelihood.append(Contest(home, away, [*words, *likelihood]))
        return crossing

    @classmethod
    def controlled(
        cls,
        names: Sequence[str],
        pairs: Sequence[tuple[Sweep, Sweep]],
        hosts: Sequence[Reader],
        level: float = ALPHA,
    ) -> "Crossing":
        """With each host's shuffled reading in the baseline, if the answer could be `yes`."""
        crossing = cls.of(names, pairs)
        if max(contest.p for contest in crossing.over_words) > level:
            return crossing
        both = zip(pairs, hosts, strict=True)
        return cls.of(names, [(with_reading(home, read), away) for (home, away), read in both])

    @property
    def interaction(self) -> stats.Linearised:
        """The sum of the two home advantages. The sets are independent, so their errors join."""
        first, second = (contest.advantage for contest in self.over_words)
        influence = np.concatenate([first.influence, second.influence])
        return stats.Linearised(first.value + second.value, influence)

    def verdict(self, level: float = ALPHA) -> Verdict:
        """A reader that is simply better wins on both sets, and so loses one of the two tests."""
        for name, contest in zip(self.names, self.over_words, strict=True):
            if (words := contest.home.auc(contest.baseline).value) >= SATURATED:
                return Verdict.untested(
                    f"On {name}'s games the words alone score {words:.3f}, which leaves no room "
                    "for either reader. Choose an --other who is harder to tell from the players."
                )
        both, p = " and ".join(self.names), max(contest.p for contest in self.over_words)
        weaker = asdict(_smaller(self.over_words))
        if p <= level and not all(contest.home.retest for contest in self.over_words):
            return lacking_shuffled(*(contest.home for contest in self.over_words))
        if p <= level:
            remains = max(contest.p for contest in self.over_likelihood) <= level
            reason = (
                f"{both} each read their own games better than the other does, beyond the words. "
                "With both readers' likelihood in the baseline too, the smaller advantage is "
                f"{_smaller(self.over_likelihood).estimate:+.3f}"
            )
            reason += ", and remains." if remains else ": likelihood may account for all of it."
            return Verdict("yes", reason, _METRIC, **weaker, p=p)
        reason = f"{both} were not both shown to read their own games better than the other does."
        return Verdict("not_detected", reason + self._better_reader(level), _METRIC, **weaker, p=p)

    def _better_reader(self, level: float) -> str:
        first, second = (contest.advantage.value for contest in self.over_words)
        if first * second >= 0:
            return ""
        interval, p = self.interaction.interval(), self.interaction.p_above()
        meaning = (
            "That is above zero, as a home advantage would make it, but so would one set of games "
            "that rewards a better reader more."
        )
        return (
            f" {self.names[first < 0]} scored higher on both sets, which can hide a home "
            "advantage. The interaction, its lead at home less its lead away, is "
            f"{interval.estimate:+.3f} ({interval.low:+.3f} to {interval.high:+.3f})."
        ) + (f" {meaning}" if p <= level else "")

    def tables(self) -> dict[str, pd.DataFrame]:
        readers, advantages = [], []
        for i, (name, contest) in enumerate(zip(self.names, self.over_words, strict=True)):
            seats = zip((name, self.names[1 - i]), contest.gains, contest.scores, strict=True)
            readers += [
                {"games_of": name, "reader": reader, **gain.interval().columns("gain")}
                | {"auc": contest.home.auc(scores).value}
                for reader, gain, scores in seats
            ]
        for contests in (self.over_words, self.over_likelihood):
            advantages.append(
                pd.DataFrame(
                    {"games_of": name, **c.interval.columns("home_advantage"), "p": c.p}
                    for name, c in zip(self.names, contests, strict=True)
                )
            )
        names = "readers", "advantages", "advantages_over_likelihood"
        return dict(zip(names, (pd.DataFrame(readers), *advantages), strict=True))


def home_advantage(
    names: Sequence[str],
    pairs: Sequence[tuple[Sweep, Sweep]],
    hosts: Sequence[Reader],
    level: float = ALPHA,
) -> Findings:
    try:
        crossing = Crossing.controlled(names, pairs, hosts, level)
    except NothingToProbe as cause:
        return Findings(verdicts={"self_specific": Verdict.untested(str(cause))})
    verdict, interaction = crossing.verdict(level), crossing.interaction
    if verdict.answer == "not_detected":
        first, second = (contest.power(level) for contest in crossing.over_words)
        strength = weakest(lambda planted: first(planted) * second(planted))
        verdict = with_sensitivity(verdict, strength and auc_of(strength), _PLANTED)
    return Findings(
        tables=crossing.tables(),
        charts=[CHART],
        verdicts={"self_specific": verdict},
        summary={"interaction": {**asdict(interaction.interval()), "p": interaction.p_above()}},
        notes=crossing.notes,
    )


def _smaller(contests: Sequence[Contest]) -> stats.Interval:
    return min((contest.interval for contest in contests), key=lambda found: found.estimate)


def _split_alike(name: str, home: Sweep, away: Sweep) -> tuple[Sweep, Sweep]:
    """Both readings, probed on the moves for which they have the same number of tokens.

    The host writes in its own tokens, so a visitor that gets them in pieces starts behind.
    """
    ours, theirs = home.examples.spans, away.examples.spans
    if not ours[["span_id", "group_id"]].equals(theirs[["span_id", "group_id"]]):
        raise UsageError(f"The two readers of {name}'s games did not read the same spans.")
    usable, labels = home.examples.usable, home.examples.labels
    alike = usable & (ours["tokens"] == theirs["tokens"]).to_numpy()
    if alike.sum() == usable.sum():
        return home, away
    sides = alike & labels, alike & ~labels
    if ours["group_id"][alike].nunique() < MIN_GROUPS or any(
        len(set(home.examples.folds[side])) < FOLDS for side in sides
    ):
        raise NothingToProbe(
            f"The two tokenizers split all but {alike.sum()} of the {usable.sum()} moves in "
            f"{name}'s games differently, which would favour the host. Use word moves, more "
            "games, or two models whose vocabularies are closer."
        )
    home, away = (
        sweep_layers(
            s.examples.relabelled(usable=alike), s.places, s.kind, s.permutations, s.seed, s.device
        ).beside(s.retest.shuffled if s.retest else {}, s.not_shuffled)
        for s in (home, away)
    )
    return home, away
