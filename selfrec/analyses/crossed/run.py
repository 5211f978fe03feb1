"""The test of a crossed design. Each set of games has a host, who played them, and a visitor."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from torch import Tensor

from selfrec import stats
from selfrec.analyses.crossed.spec import SELF_SPECIFIC, CrossedOptions
from selfrec.analyses.probe.baselines import likelihood_parts
from selfrec.analyses.probe.gain import SATURATED, lead
from selfrec.analyses.probe.run import identify, probe_result, sweep_run
from selfrec.analyses.probe.sensitivity import Sensitivity, auc_of, weakest
from selfrec.analyses.probe.shuffled import ShuffledReader
from selfrec.analyses.probe.spec import BOTH, MARGIN, PROBE, SURFACE, ProbeSpec
from selfrec.analyses.probe.sweep import Sweep
from selfrec.analyses.probe.verdicts import adding, lacking_retest, with_sensitivity
from selfrec.analyses.readings import reader_names, require_two_readings
from selfrec.core.analysis import MIN_GROUPS
from selfrec.core.calls import Call
from selfrec.core.errors import UsageError
from selfrec.core.findings import ALPHA, Chart, Findings, Verdict, cautioned
from selfrec.examples.design import NothingToProbe
from selfrec.results import Result
from selfrec.run import Run
from selfrec.stats.crossfit import FOLDS, Scores, stack

CHART = Chart(
    "Who reads whose games better", "bar", "readers", "games_of", "gain", "reader", chance=0,
    caption="Each row is one model's games, and each colour a reader. The gain is over one "
    "baseline, which holds both readers' surface features.",
)  # fmt: skip
_METRIC = "the smaller home advantage in held-out AUC"
_PLANTED = "A direction with an AUC of {:.2f}, planted in each host's reading of its own games,"


def crossed(runs: Sequence[Run], options: CrossedOptions) -> Result:
    """Each run also keeps its own probe's result."""
    _require_crossed(runs)
    spec = ProbeSpec.of(**options.subset(ProbeSpec))
    settings = identify(runs[0], spec)[1] if options.design is None else options.design
    attempt, sweeps = max(run.attempt("crossed", settings) for run in runs), []
    first, second = options.models or (None, None)
    for run, model in zip(runs, (first, second, second, first), strict=True):
        # The two models may be loaded on different devices, and `device` is then only the fits'.
        reader = ShuffledReader(run, model) if model else ShuffledReader(run, options=options)
        sweeps.append(sweep_run(run, spec, options.device, reader, attempt))
        probed, call = probe_result(run, spec, sweeps[-1]), Call.of("probe", spec, [str(run.path)])
        run.conclude(replace(probed, analysis="probe", call=call), save=options.save)
    pairs = list(zip(sweeps[::2], sweeps[1::2], strict=True))
    findings = home_advantage(reader_names(runs[::2]), pairs, ALPHA / attempt)
    return Result(name="crossed", **vars(replace(findings, settings=settings)))


def _require_crossed(runs: Sequence[Run]) -> None:
    """In any other order, a better reader could pass for a home advantage."""
    readers = [run.reader.revision for run in runs]
    if len(runs) != 4 or readers != readers[::-1] or not all(r.reader_played for r in runs[::2]):
        raise UsageError(
            "Give four runs: the first model's games as it read them and as the second did, then "
            "the second model's games as it read them and as the first did."
        )
    require_two_readings(runs[:2])
    require_two_readings(runs[2:])


def conclude(result: Result, runs: Sequence[Run], save: bool) -> Result:
    """The verdict rests on both sets of games, so each run keeps the other set's cautions too."""
    first, second = ([f"{run.title}: {note}" for note in run.cautions()] for run in runs[::2])
    saved = []
    for run, others in zip(runs, (second, second, first, first), strict=True):
        verdicts, notes = cautioned(result.verdicts, others), [*others, *result.notes]
        saved.append(run.conclude(replace(result, verdicts=verdicts, notes=notes), save=save))
    counted, cautions = max(saved, key=lambda each: each.attempt), [*first, *second]
    verdict = counted.verdicts[SELF_SPECIFIC.name]
    return replace(
        counted,
        verdicts={SELF_SPECIFIC.name: replace(verdict, cautions=cautions)},
        notes=[*cautions, *(note for note in counted.notes if note not in verdict.cautions)],
    )


@dataclass(frozen=True)
class HomeAdvantage:
    """On one set of games, the host's gain over a baseline less the visitor's."""

    host: str
    home: Sweep
    away: Sweep
    parts: list[Tensor]
    """The baseline's nested scores."""

    @classmethod
    def of(cls, host: str, home: Sweep, away: Sweep) -> "HomeAdvantage":
        """Over both readers' surface baselines, on the moves that they tokenise alike."""
        if (alike := _tokenised_alike(host, home, away)).sum() < home.examples.usable.sum():
            home, away = home.restricted_to(alike), away.restricted_to(alike)
        return cls(host, home, away, [*_surface_parts(home), *_surface_parts(away)])

    def over_likelihood(self) -> "HomeAdvantage":
        likelihood = likelihood_parts(self.home.examples, self.away.examples)
        return replace(self, parts=[*self.parts, *likelihood])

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
    def test(self) -> stats.Tested:
        """The host must beat the visitor, the baseline and chance."""
        advantage = lead(self.home.examples, self.scores[0], self.scores[1], self._probes[0])
        ps = [advantage.p_above(), self.gains[0].p_above(MARGIN), self.home.probe_test.p]
        ps += [self._retested_p(self.home.retest)] if self.home.retest else []
        return stats.Tested(advantage, advantage.interval((-1, 1)).agreeing(0, ps[0]), max(ps))

    def _retested_p(self, retest: Sweep) -> float:
        """The same p, with the host's shuffled reading in the baseline.

        Summed over a game, both probes can reach an AUC of 1, so a lead counts summed or not.
        """
        examples, probe = retest.examples, self._probes[0]
        parts = [*self.parts, *_surface_parts(retest)]
        baseline, ps = stack(examples, parts), []
        for added in (retest.baselines.probe_parts, self.home.baselines.probe_parts):
            host, visitor = (stack(examples, [*parts, *added(each)]) for each in self._probes)
            over_visitor, over_words = (lead(examples, host, x, probe) for x in (visitor, baseline))
            ps.append(max(over_visitor.p_above(), over_words.p_above(MARGIN)))
        return min(ps)

    def power(self, level: float) -> Callable[[float], float]:
        """The test's power, by the strength of an effect that is added to the host's reading."""
        tests = Sensitivity(self.home, self.scores[0], level)
        rivals = [(tests.aucs(self.scores[1]), 0.0), (tests.aucs(self.baseline), MARGIN)]
        return lambda strength: tests.lead_power(tests.plantings.at(strength), rivals)

    @cached_property
    def _probes(self) -> list[Scores]:
        return [sweep.selected(PROBE, BOTH) for sweep in (self.home, self.away)]


def home_advantage(
    names: Sequence[str], pairs: Sequence[tuple[Sweep, Sweep]], level: float = ALPHA
) -> Findings:
    """`pairs[i]` is model i's games as model i read them, and as the other did."""
    try:
        both = both_advantages(names, pairs, level)
    except NothingToProbe as cause:
        return Findings(verdicts={SELF_SPECIFIC.name: Verdict.untested(str(cause))})
    verdict, over_likelihood = judge(both, level), [each.over_likelihood() for each in both]
    first, second = (each.test.statistic for each in both)
    # The two sets of games are independent, so their groups' influences are joined.
    influence = np.concatenate([first.influence, second.influence])
    interaction = stats.Linearised(first.value + second.value, influence)
    if verdict.answer == "yes":
        verdict = adding(verdict, _after_likelihood(over_likelihood, level))
    elif verdict.answer == "not_detected":
        if first.value * second.value < 0:
            verdict = adding(
                verdict, _better_reader(names[int(first.value < 0)], interaction, level)
            )
        powers = [each.power(level) for each in both]
        strength = weakest(lambda planted: powers[0](planted) * powers[1](planted))
        verdict = with_sensitivity(verdict, strength and auc_of(strength), _PLANTED)
    notes = [
        f"{left_out} of {whole.examples.usable.sum()} moves in {each.host}'s games were left out "
        f"of `{SELF_SPECIFIC.name}`: the two tokenizers split them differently."
        for each, (whole, _) in zip(both, pairs, strict=True)
        if (left_out := whole.examples.usable.sum() - each.home.examples.usable.sum())
    ]
    return Findings(
        tables={
            "readers": _readers_table(both),
            "advantages": _advantages_table(both),
            "advantages_over_likelihood": _advantages_table(over_likelihood),
        },
        charts=[CHART],
        verdicts={SELF_SPECIFIC.name: verdict},
        summary={"interaction": {**asdict(interaction.interval()), "p": interaction.p_above()}},
        notes=notes,
    )


def both_advantages(
    names: Sequence[str], pairs: Sequence[tuple[Sweep, Sweep]], level: float = ALPHA
) -> list[HomeAdvantage]:
    """With each host's shuffled reading in the baseline, if the answer could be `yes`."""
    sets = [(name, *pair) for name, pair in zip(names, pairs, strict=True)]
    both = [HomeAdvantage.of(*each) for each in sets]
    if max(each.test.p for each in both) > level:
        return both
    return [HomeAdvantage.of(name, home.with_retest(), away) for name, home, away in sets]


def judge(both: Sequence[HomeAdvantage], level: float = ALPHA) -> Verdict:
    """A reader that is simply better wins on both sets, and so loses one of the two tests."""
    for each in both:
        if (words := each.home.auc(each.baseline).value) >= SATURATED:
            return Verdict.untested(
                f"On {each.host}'s games the words alone score {words:.3f}, which leaves no room "
                "for either reader. Choose an --other who is harder to tell from the players."
            )
    test = stats.Tested.jointly([each.test for each in both])
    hosts = " and ".join(each.host for each in both)
    if test.p > level:
        reason = f"{hosts} were not both shown to read their own games better than the other does."
        return test.verdict(False, reason, _METRIC)
    if not all(each.home.retest for each in both):
        return lacking_retest(*(each.home for each in both))
    reason = f"{hosts} each read their own games better than the other does, beyond the words."
    return test.verdict(True, reason, _METRIC)


def _after_likelihood(both: Sequence[HomeAdvantage], level: float) -> str:
    test = stats.Tested.jointly([each.test for each in both])
    outcome = ", and remains." if test.p <= level else ": likelihood may account for all of it."
    return (
        "With both readers' likelihood in the baseline too, the smaller advantage is "
        f"{test.interval.estimate:+z.3f}{outcome}"
    )


def _better_reader(name: str, interaction: stats.Linearised, level: float) -> str:
    interval = interaction.interval()
    meaning = (
        " That is above zero, as a home advantage would make it, but so would one set of games "
        "that rewards a better reader more."
    )
    return (
        f"{name} scored higher on both sets, which can hide a home advantage. The interaction, its "
        f"lead at home less its lead away, is {interval.estimate:+.3f} ({interval.low:+.3f} to "
        f"{interval.high:+.3f}).{meaning if interaction.p_above() <= level else ''}"
    )


def _readers_table(both: Sequence[HomeAdvantage]) -> pd.DataFrame:
    return pd.DataFrame(
        {"games_of": each.host, "reader": reader, **each.gains[i].interval().columns("gain")}
        | {"auc": each.home.auc(each.scores[i]).value}
        for each, other in zip(both, both[::-1], strict=True)
        for i, reader in enumerate((each.host, other.host))
    )


def _advantages_table(both: Sequence[HomeAdvantage]) -> pd.DataFrame:
    return pd.DataFrame({"games_of": x.host, **x.test.columns("home_advantage")} for x in both)


def _surface_parts(sweep: Sweep) -> list[Tensor]:
    return [sweep.selected(SURFACE, by).nested for by in (BOTH, SURFACE)]


def _tokenised_alike(name: str, home: Sweep, away: Sweep) -> np.ndarray:
    """The usable moves that have the same number of tokens for both readers.

    The host writes in its own tokens, so a visitor that gets them in pieces is at a disadvantage.
    """
    ours, theirs = home.examples.spans, away.examples.spans
    if not ours[["span_id", "group_id"]].equals(theirs[["span_id", "group_id"]]):
        raise UsageError(f"The two readers of {name}'s games did not read the same spans.")
    usable, labels = home.examples.usable, home.examples.labels
    alike = usable & (ours["tokens"] == theirs["tokens"]).to_numpy()
    if alike.sum() == usable.sum():
        return alike
    sides = alike & labels, alike & ~labels
    if ours["group_id"][alike].nunique() < MIN_GROUPS or any(
        len(set(home.examples.folds[side])) < FOLDS for side in sides
    ):
        raise NothingToProbe(
            f"The two tokenizers split all but {alike.sum()} of the {usable.sum()} moves in "
            f"{name}'s games differently, which would favour the host. Use word moves, more "
            "games, or two models whose vocabularies are closer."
        )
    return alike
