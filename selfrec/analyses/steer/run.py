"""Choosing an intervention on half the games, and testing it on the other half."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import pandas as pd

from selfrec.analyses.causal.pairs import Pair, contrasts, split_games
from selfrec.analyses.causal.spec import LEAST_TEST_GROUPS
from selfrec.analyses.causal.tracer import Tracer
from selfrec.analyses.patch.readouts import identify
from selfrec.analyses.places import choose_places, lacking_note, layers_in, place_settings
from selfrec.analyses.probe.learnt import NEW
from selfrec.analyses.probe.trained import UNKNOWN_MATERIAL
from selfrec.analyses.steer import directions
from selfrec.analyses.steer.aim import aim
from selfrec.analyses.steer.choosing import Candidate, choose
from selfrec.analyses.steer.directions import Sample
from selfrec.analyses.steer.dosing import Dosing
from selfrec.analyses.steer.spec import PRESET_PLACEBOS, Operation, SteerSpec
from selfrec.analyses.steer.used import used
from selfrec.core.edits import Dose, Intervention
from selfrec.core.errors import UsageError
from selfrec.core.findings import Chart, Findings, Verdict
from selfrec.core.game import Record
from selfrec.core.layers import evenly_spaced
from selfrec.core.messages import Contrast
from selfrec.core.places import Place
from selfrec.core.seeds import derive_rng
from selfrec.examples import Examples, find_target, gather_spans
from selfrec.models.model import HookedModel
from selfrec.results import Result
from selfrec.run import Run

_DEFAULT_LAYERS = 6
# Choosing tries many more edits on each game than testing does, so it takes fewer games.
_CHOOSING_GAMES, _CHOOSING_PLACEBOS = 16, 2
_LEAST_UNRELATED_SCORE = 0.2
_LEAST_ACCURACY = 0.55

CHARTS = [
    Chart(
        "Dose and response", "line", "doses", "strength", "swap_balanced_score", "direction",
        chance=0, caption="On held-out games. At strength 1 the two classes have one mean.",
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


@dataclass(frozen=True)
class _Half:
    records: Sequence[Record]
    """All of its games. Their stored activations cost nothing to read."""
    contrasts: Sequence[Contrast]
    """The games that the model reads again."""


def steer(run: Run, spec: SteerSpec) -> Result:
    offered = _offered_places(run, spec)
    contrasts(run, run.games, 1)  # Refuses a run with no answer to read.
    examples = gather_spans(
        run, find_target(run, None), spec.probe.pooling if spec.probe else "mean"
    )
    if not examples.usable.any():
        verdict = Verdict.untested(examples.target.untestable or "No usable sites are left.")
        return _result(run, spec, Findings(verdicts={"used": verdict}), offered)
    doses = directions.opposing_doses(examples, spec.sites or {})
    halves = _split(run, spec)

    model = spec.load(run)
    tried = _steerable(model, offered, spec)
    steering = _Steering(spec, examples, doses, halves, tried, model, spec.batch_size)
    chosen, choice = steering.choose()
    found = steering.test(chosen)
    found = replace(found, tables=found.tables | ({} if choice is None else {"choice": choice}))
    return _result(run, spec, found, tried, chosen.dosed)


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


def _split(run: Run, spec: SteerSpec) -> tuple[_Half, _Half]:
    first, second = split_games(run, spec.seed)
    counts = max(_CHOOSING_GAMES, len(first) // 4), len(second)
    choosing, testing = (
        _Half(records, contrasts(run, records, spec.games // 2 if spec.games else count))
        for records, count in zip((first, second), counts, strict=True)
    )
    if (groups := len({contrast.group_id for contrast in testing.contrasts})) < LEAST_TEST_GROUPS:
        raise UsageError(
            f"Too few games to steer: {groups} independent groups are left to test on, and it "
            f"takes {LEAST_TEST_GROUPS}. Play more `games`."
        )
    return choosing, testing


def _steerable(model: HookedModel, offered: Sequence[Place], spec: SteerSpec) -> list[Place]:
    if not (layers := [layer for layer in layers_in(offered) if layer != model.layers[-1]]):
        raise UsageError("After the last block no site affects a later one. Use an earlier layer.")
    layers = layers if spec.layers else evenly_spaced(layers, _DEFAULT_LAYERS)
    return [place for place in offered if place.layer in layers]


class _Steering:
    """The two steps that run the model."""

    def __init__(
        self,
        spec: SteerSpec,
        examples: Examples,
        doses: Sequence[Dose],
        halves: tuple[_Half, _Half],
        places: Sequence[Place],
        model: HookedModel,
        batch_size: int | None,
    ) -> None:
        self.spec, self.examples, self.doses, self.held_out = spec, examples, doses, halves[1]
        self.samples = {place: Sample.of(examples, place, halves[0].records) for place in places}
        self.choose_on, self.test_on = (
            [Pair.of(model, contrast) for contrast in half.contrasts] for half in halves
        )
        self.tracer = Tracer(model, self.test_on[0].readings[0], (), batch_size)

    def choose(self) -> tuple[Candidate, pd.DataFrame | None]:
        spec, direction = self.spec, self.spec.probe.direction if self.spec.probe else None
        operations = [spec.operation] if spec.operation else list(get_args(Operation))
        fitted = [
            directions.fit(name, place, self.doses, sample.activations, sample.labels, direction)
            for place, sample in self.samples.items()
            for name in operations
            if not (spec.probe and name == "erase")
        ]
        if not any(pair.sides[0].encoding.strengths(fitted[0]) for pair in self.test_on):
            raise UsageError(
                f"No site before the answer matches {spec.sites}, so nothing could change it."
            )
        strengths = list({1.0, *(strength for strength in spec.strengths if strength > 1)})

        def placebos_for(real: Intervention) -> list[Intervention]:
            kinds = self._placebos("choosing", real, min(spec.placebos, _CHOOSING_PLACEBOS))
            return [placebo for each in kinds.values() for placebo in each]

        return choose(self.tracer, self.choose_on, fitted, strengths, placebos_for)

    def test(self, chosen: Candidate) -> Findings:
        real, strength = chosen
        placebos = self._placebos("testing", real, self.spec.placebos)
        dosing = Dosing(self.tracer, self.test_on, real, placebos, self.spec.strengths, strength)
        if cause := _untestable(self.examples, self.doses, self.held_out.contrasts):
            verdict, parts = Verdict.untested(cause), {}
        else:
            dosing.ask_unrelated_question()
            apart = self._separation(real)
            rng = derive_rng("read-outs", self.spec.seed)
            aimed = aim(self.test_on, dosing.before["shift"], rng)
            verdict, table = used(
                dosing.before, dosing.removed, dosing.placebos, apart, aimed, strength
            )
            parts = {"parts": table}
        return Findings(
            tables={"doses": dosing.doses_table(), "placebos": dosing.placebos_table(), **parts},
            charts=CHARTS,
            verdicts={"used": verdict},
            summary=real.model_dump(include={"layer", "component", "head", "operation"})
            | {"strength": strength},
            notes=_limits_of_a_yes(dosing) if verdict.answer == "yes" else [],
        )

    def _separation(self, real: Intervention) -> pd.Series:
        """A given probe may have been trained on the test half, so its folds' fits stand for it."""
        examples, probe, records = self.examples, self.spec.probe, self.held_out.records
        held_out, known = Sample.of(examples, real.place, records), self.samples[real.place]
        scores = directions.along(real, known, held_out)
        if probe:
            scored, rows = probe.held_out(examples), directions.rows_of(examples, records)
            scores = np.where(scored.folds[rows] == NEW, scores, scored.scores[rows])
        return directions.separation(scores, held_out)

    def _placebos(
        self, stage: str, real: Intervention, count: int
    ) -> dict[str, list[Intervention]]:
        rng = derive_rng("placebos", stage, self.spec.seed)
        return directions.placebos(real, self.samples[real.place], count, rng)


def _untestable(
    examples: Examples, doses: Sequence[Dose], tested: Sequence[Contrast]
) -> str | None:
    authors = set(examples.spans["role"][examples.usable])
    played = [dose for each in tested for edit in each.original.edits for dose in edit.doses]
    if len(tested[0].original.options) < 2:
        return "This game has no right answer for the model to follow."
    if not examples.run.reader_played:
        return "The reader did not play these games, so it has no tokens of its own to pick out."
    if not {dose.role for dose in doses} <= authors:
        return "Steering outside the authors' sites moves the answer whether it is used or not."
    if any(dose.role in authors or dose.is_self is not None for dose in played):
        return "The run was steered by author in play, which tells the model the answer."
    if any(each.original.edits != each.counterfactual.edits for each in tested):
        return "The game's edits change with the answer, so they tell the model the answer."
    return examples.target.untestable


def _limits_of_a_yes(dosing: Dosing) -> list[str]:
    accuracy = dosing.before["accuracy"].mean()
    limits = {
        f"The effect is in the logits. The likelier answer is right in {accuracy:.0%} of games.": (
            accuracy < _LEAST_ACCURACY
        ),
        "The model cannot answer the unrelated question, so sparing it shows little.": (
            dosing.unrelated_score < _LEAST_UNRELATED_SCORE
        ),
        "The answer may rest on the words alone, so this is not in itself self-recognition.": True,
    }
    return [limit for limit, holds in limits.items() if holds]


def _result(
    run: Run,
    spec: SteerSpec,
    found: Findings,
    places: Sequence[Place],
    tested: Intervention | None = None,
) -> Result:
    # Only the preset sites, direction and number of placebos give the run its verdict.
    is_custom = spec.sites or spec.probe or spec.placebos < PRESET_PLACEBOS
    leak = [UNKNOWN_MATERIAL] if spec.probe and not spec.probe.learnt else []
    component = places[0].component
    notes = [*found.notes, *leak, *lacking_note(run, component)]
    settings = place_settings(
        spec.settings(component=component, probe=identify(spec.probe)), places
    )
    return Result(
        **vars(replace(found, notes=notes, settings=settings)),
        name="steer-custom" if is_custom else "steer",
        fitted=tested.model_dump(mode="json") if tested else {},
    )
