"""Choosing an intervention on half the games, and testing it on the other half."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from selfrec import stats
from selfrec.analyses.causal.conditions import (
    UNCHANGED,
    mean_of,
    score_columns,
    score_conditions,
    steering,
    unrelated,
    unrelated_on_both,
)
from selfrec.analyses.causal.pairs import Pair, contrasts, require_groups, split_games
from selfrec.analyses.causal.random_readouts import rank_among_random_readouts
from selfrec.analyses.causal.spec import SCORE
from selfrec.analyses.causal.tracer import Tracer
from selfrec.analyses.patch.readouts import identify
from selfrec.analyses.places import choose_places, lacking_note, layers_in, place_settings
from selfrec.analyses.probe.trained import NEW, UNKNOWN_MATERIAL
from selfrec.analyses.steer import directions
from selfrec.analyses.steer.directions import RANDOM, Sample
from selfrec.analyses.steer.spec import OPERATIONS, PRESET_PLACEBOS, SteerSpec
from selfrec.analyses.steer.verdict import LEAST_SHARE, limits_of_a_yes, used, why_untestable
from selfrec.core.edits import Intervention
from selfrec.core.errors import UsageError
from selfrec.core.findings import Chart, Findings, Verdict
from selfrec.core.layers import evenly_spaced
from selfrec.core.messages import Contrast
from selfrec.core.places import Place
from selfrec.core.seeds import derive_rng
from selfrec.examples import Examples, find_target, gather_spans
from selfrec.models.model import HookedModel
from selfrec.results import Result
from selfrec.run import Run

REAL = "fitted direction"
_DEFAULT_LAYERS = 6
# Choosing tries many more edits on each game than testing does, so it takes fewer games.
_CHOOSING_GAMES, _CHOOSING_PLACEBOS = 16, 2
_ENOUGH_TO_SPARE = 0.25
"""As a share of the score."""

CHARTS = [
    Chart(
        "Dose and response", "line", "doses", "strength", SCORE, "direction", chance=0,
        caption="On held-out games. At strength 1 the two classes have one mean.",
    ),
    Chart(
        "Score removed, against placebos", "bar", "placebos", "intervention", "removed", chance=0,
        caption="At the tested strength. Of each kind of placebo, the one that removed most.",
    ),
]  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class SteerResult(Result):
    """What `selfrec.steer` returns."""

    @property
    def intervention(self) -> Intervention:
        """The one that was tested, at its strength, for `selfrec.play(interventions=...)`."""
        if not self.fitted:
            old = "selfrec did not yet keep it when this result was saved: run `steer` again."
            cause = old if self.tables else self.verdicts["used"].reason
            raise UsageError(f"Nothing was fitted. {cause}")
        return Intervention(**self.fitted)


def steer(run: Run, spec: SteerSpec) -> Result:
    places = _offered_places(run, spec)
    contrasts(run, run.games, 1)  # Refuses a run with no answer to read.
    pooling = spec.probe.pooling if spec.probe else "mean"
    examples = gather_spans(run, find_target(run, None), pooling)
    if examples.usable.any():
        experiment = _Experiment(run, examples, spec, places)
        real, strength, choice = experiment.choose()
        found, places = experiment.test(real, strength), list(experiment.samples)
        found.tables.update(choice)
        fitted = real.scaled(strength).model_dump(mode="json")
    else:
        verdict = Verdict.untested(examples.target.untestable or "No usable sites are left.")
        found, fitted = Findings(verdicts={"used": verdict}), {}

    # Only the preset sites, direction and number of placebos give the run its verdict.
    is_custom = spec.sites or spec.probe or spec.placebos < PRESET_PLACEBOS
    leak = [UNKNOWN_MATERIAL] if spec.probe and not spec.probe.trained_on else []
    component = places[0].component
    notes = [*found.notes, *leak, *lacking_note(run, component)]
    settings = spec.settings(component=component, probe=identify(spec.probe))
    found = replace(found, notes=notes, settings=place_settings(settings, places))
    return Result(name="steer-custom" if is_custom else "steer", fitted=fitted, **vars(found))


def _offered_places(run: Run, spec: SteerSpec) -> list[Place]:
    if (probe := spec.probe) is None:
        return choose_places(run, spec.component, spec.layers, spec.heads)
    probe.require_model(run.manifest.reader_name, run.reader.revision)
    if spec.operation == "erase":
        raise UsageError("Erasing fits a direction of its own, so it takes no `probe`.")
    heads = None if probe.head is None else (probe.head,)
    if spec.component not in ("residual", probe.component) or spec.heads not in (None, heads):
        raise UsageError(f"This probe reads {probe.place}. Leave out `component` and `heads`.")
    if heads and spec.layers not in (None, str(probe.layer)):
        raise UsageError(f"This probe's direction means nothing outside {probe.place}.")
    return choose_places(run, probe.component, spec.layers or [probe.layer], heads)


def _steerable(model: HookedModel, offered: Sequence[Place], spec: SteerSpec) -> list[Place]:
    if not (layers := [layer for layer in layers_in(offered) if layer != model.layers[-1]]):
        raise UsageError("After the last block no site affects a later one. Use an earlier layer.")
    layers = layers if spec.layers else evenly_spaced(layers, _DEFAULT_LAYERS)
    return [place for place in offered if place.layer in layers]


class _Experiment:
    """The steps that run the model. They pass interventions at strength 1, and scale them last."""

    def __init__(self, run: Run, examples: Examples, spec: SteerSpec, offered: list[Place]) -> None:
        self.examples, self.spec = examples, spec
        self.doses = directions.opposing_doses(examples, spec.sites or {})
        # Stored activations cost nothing to read, so the limits apply only to games that are rerun.
        fitting, self.held_out = split_games(run, spec.seed)
        limit = spec.games and spec.games // 2
        choose_on = contrasts(run, fitting, limit or max(_CHOOSING_GAMES, len(fitting) // 4))
        test_on = contrasts(run, self.held_out, limit)
        require_groups(contrast.group_id for contrast in test_on)

        model = spec.load(run)
        places = _steerable(model, offered, spec)
        self.samples = {place: Sample.of(examples, place, fitting) for place in places}
        self.choose_on = [Pair.of(model, contrast) for contrast in choose_on]
        self.test_on = [Pair.of(model, contrast) for contrast in test_on]
        self.tracer = Tracer(model, self.test_on[0].readings[0], (), spec.batch_size)

    def choose(self) -> tuple[Intervention, float, dict[str, pd.DataFrame]]:
        """An intervention and its strength, and the table `choice` if there was more than one.

        Strengths are tried from the weakest, until one would pass the test with room to spare.
        """
        spec, direction = self.spec, self.spec.probe.direction if self.spec.probe else None
        fitted = [
            directions.fit(name, place, self.doses, sample.activations, sample.labels, direction)
            for place, sample in self.samples.items()
            for name in ([spec.operation] if spec.operation else OPERATIONS)
            if not (spec.probe and name == "erase")
        ]
        if not any(pair.sides[0].encoding.strengths(fitted[0]) for pair in self.test_on):
            raise UsageError(
                f"No site before the answer matches {spec.sites}, so nothing could change it."
            )
        strengths, tables = sorted({1.0, *(each for each in spec.strengths if each > 1)}), []
        if len(fitted) == len(strengths) == 1:
            return fitted[0], 1.0, {}
        for strength in strengths:
            table, score = self._try_strength(fitted, strength)
            tables.append(table)
            if table["spare"].max() > _ENOUGH_TO_SPARE * abs(score):
                break
        table = pd.concat(tables, ignore_index=True)
        best = int(table["spare"].idxmax())
        return fitted[best % len(fitted)], float(table["strength"][best]), {"choice": table}

    def test(self, real: Intervention, strength: float) -> Findings:
        """On the held-out games: the dose and response, the placebos and the verdict."""
        placebos = self._placebos("testing", real, self.spec.placebos)
        strengths = sorted({0.0, 1.0, *map(float, self.spec.strengths)})
        # A condition is a kind of direction, its number within that kind, and a strength.
        tested = [(kind, i, strength) for kind, each in placebos.items() for i in range(len(each))]
        curves = [(kind, 0, dose) for kind in (REAL, RANDOM) for dose in strengths]
        by_kind = {REAL: [real], **placebos}
        edits = {(kind, i, x): by_kind[kind][i].scaled(x) for kind, i, x in tested + curves}
        scored = score_conditions(self.tracer, self.test_on, steering(edits), "Steering")
        before, removed = scored[UNCHANGED], scored[REAL, 0, strength]["removed"].to_numpy()
        by_placebos = {
            kind: [scored[key]["removed"].to_numpy() for key in tested if key[0] == kind]
            for kind in placebos
        }

        parts, notes = {}, list[str]()
        if cause := why_untestable(self.examples, self.doses, [p.contrast for p in self.test_on]):
            verdict = Verdict.untested(cause)
        else:
            unrelated_score, harm = self._ask(unrelated, real.scaled(strength))
            own, other = abs(before["score"].mean()), abs(unrelated_score)
            # A larger score has more to lose, so its loss counts in proportion.
            by_placebos["unrelated question, harm"] = [harm * (own / other if other > own else 1)]
            _, push = self._ask(unrelated_on_both, real.scaled(strength))
            by_placebos["unrelated question, push"] = [push]
            rng = derive_rng("read-outs", self.spec.seed)
            rank = rank_among_random_readouts(self.test_on, before["shift"], rng)
            apart = self._separation(real)
            verdict, parts["parts"] = used(before, removed, by_placebos, apart, rank, strength)
            notes += limits_of_a_yes(before, unrelated_score) if verdict.answer == "yes" else []

        dose_table = pd.DataFrame(
            {"direction": kind, "strength": dose, **score_columns(scored[kind, i, dose])}
            | {"damage": scored[kind, i, dose]["damage"].mean()}
            for kind, i, dose in curves
        )
        strongest = {kind: max(each, key=np.mean) for kind, each in by_placebos.items()}
        placebo_table = pd.DataFrame(
            {"intervention": kind} | stats.mean(x, before["group"]).interval().columns("removed")
            for kind, x in ({REAL: removed} | strongest).items()
        )
        summary = real.model_dump(include={"layer", "component", "head", "operation"})
        tables = {"doses": dose_table, "placebos": placebo_table, **parts}
        return Findings(tables, CHARTS, {"used": verdict}, summary | {"strength": strength}, notes)

    def _try_strength(
        self, fitted: Sequence[Intervention], strength: float
    ) -> tuple[pd.DataFrame, float]:
        """What each intervention removes, and the score that it is removed from.

        Each operation, at the layer where it removes most, also gets what it has to `spare` over
        its placebos. Removal alone would mislead, since any large change destroys the answer.
        """
        pairs, count = self.choose_on, min(self.spec.placebos, _CHOOSING_PLACEBOS)
        scaled = steering({i: each.scaled(strength) for i, each in enumerate(fitted)})
        scored = score_conditions(self.tracer, pairs, scaled, f"Choosing at strength {strength:g}")
        score = scored[UNCHANGED]["score"].mean()
        table = pd.DataFrame(
            {**each.place.columns(), "operation": each.operation, "strength": strength}
            | mean_of(scored[i], "removed").columns("removed")
            for i, each in enumerate(fitted)
        )
        placebos = {
            (i, kind, number): placebo.scaled(strength)
            for i in table.groupby("operation")["removed"].idxmax()
            for kind, each in self._placebos("choosing", fitted[i], count).items()
            for number, placebo in enumerate(each)
        }
        scored = score_conditions(self.tracer, pairs, steering(placebos), "Trying placebos")
        removed = pd.Series({key: scored[key]["removed"].to_numpy().mean() for key in placebos})
        to_beat = removed.groupby(level=0).max().clip(lower=LEAST_SHARE * strength * score)
        return table.assign(spare=table["removed"] - to_beat), score

    def _ask(
        self, question: Callable[[Contrast], Contrast], edit: Intervention
    ) -> tuple[float, np.ndarray]:
        """The test games' score under another question, and how far the edit moves each one's."""
        pairs = [Pair.of(self.tracer.model, question(pair.contrast)) for pair in self.test_on]
        scored = score_conditions(
            self.tracer, pairs, steering({REAL: edit}), "An unrelated question"
        )
        lost = scored[REAL]["removed"].to_numpy()
        return scored[UNCHANGED]["score"].mean(), lost * np.sign(lost.mean())

    def _separation(self, real: Intervention) -> pd.Series:
        """A given probe may have been trained on the test half, so its held-out scores are used."""
        examples, probe = self.examples, self.spec.probe
        held_out = Sample.of(examples, real.place, self.held_out)
        scores = directions.along(real, self.samples[real.place], held_out)
        if probe:
            scored, rows = probe.held_out(examples), directions.rows_of(examples, self.held_out)
            scores = np.where(scored.folds[rows] == NEW, scores, scored.scores[rows])
        return directions.separation(scores, held_out)

    def _placebos(self, stage: str, real: Intervention, count: int) -> directions.Placebos:
        rng = derive_rng("placebos", stage, self.spec.seed)
        return directions.placebos(real, self.samples[real.place], count, rng)
