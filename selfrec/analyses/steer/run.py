"""`selfrec.steer`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
import pandas as pd

from selfrec.analyses.causal.pairs import Pair, contrasts, split_games
from selfrec.analyses.causal.tracer import Tracer
from selfrec.analyses.patch.readouts import identify
from selfrec.analyses.patch.spec import LEAST_TEST_GROUPS, Operation, SteerSpec
from selfrec.analyses.places import choose_places, lacking_note, layers_in, place_settings
from selfrec.analyses.probe.examples import Examples, find_target, gather_spans
from selfrec.analyses.probe.learnt import NEW
from selfrec.analyses.probe.trained import UNKNOWN_MATERIAL, Probe
from selfrec.analyses.steer import directions
from selfrec.analyses.steer.aim import aim
from selfrec.analyses.steer.choosing import Candidate, choose
from selfrec.analyses.steer.directions import Sample
from selfrec.analyses.steer.dosing import Dosing
from selfrec.analyses.steer.used import used
from selfrec.core.arguments import checked
from selfrec.core.errors import UsageError
from selfrec.core.findings import Chart, Findings, Verdict
from selfrec.core.game import Record
from selfrec.core.layers import LayerChoice, evenly_spaced
from selfrec.core.messages import Contrast
from selfrec.core.places import Component, Place
from selfrec.core.recipes import Backend
from selfrec.core.seeds import derive_rng
from selfrec.core.selection import Selection
from selfrec.models.interventions import Dose, Intervention
from selfrec.models.loading import Loading, ModelLike
from selfrec.models.model import HookedModel
from selfrec.models.torch_state import with_torch_defaults
from selfrec.results import Result
from selfrec.run import Run, RunLike, open_run, subject_of

_DEFAULT = SteerSpec.of()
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

    @property
    def chosen(self) -> Intervention | None:
        return self.intervention if self.fitted else None

    def to_dict(self) -> dict[str, Any]:
        """Programs written for the first release read the choice from the printed `settings`."""
        printed = super().to_dict()
        choice = {key: printed[key] for key in ("layer", "operation") if key in printed}
        return printed | {"settings": printed["settings"] | choice}


@dataclass(frozen=True)
class _Half:
    records: Sequence[Record]
    """All of its games. Their stored activations cost nothing to read."""
    contrasts: Sequence[Contrast]
    """The games that the model reads again."""


@checked
@with_torch_defaults
def steer(
    run: RunLike,
    *,
    operation: Operation | None = _DEFAULT.operation,
    sites: Selection | None = _DEFAULT.sites,
    layers: LayerChoice = _DEFAULT.layers,
    component: Component = _DEFAULT.component,
    heads: int | Sequence[int] | None = _DEFAULT.heads,
    probe: Probe | None = _DEFAULT.probe,
    strengths: Sequence[float] = _DEFAULT.strengths,
    placebos: int = _DEFAULT.placebos,
    games: int | None = _DEFAULT.games,
    seed: int = _DEFAULT.seed,
    model: ModelLike | None = None,
    device: str | None = None,
    dtype: str | None = None,
    batch_size: int | None = None,
    trust_remote_code: bool = False,
    backend: Backend = "auto",
    save: bool = True,
) -> SteerResult:
    """Take the direction between the two authors away, and see whether the answer goes with it.

    Half the groups of games fit the direction and choose the layer, operation and strength. The
    other half test that one choice.

    Args:
        run: A run, or its folder.
        operation: `add`, `ablate` or `erase`. By default, the best on the choosing half.
        sites: Narrows or moves the intervention, by `role`, `source`, `turn` or `is_self`.
        layers: The layers to choose among. By default 6, evenly spaced, or the probe's.
        component: `residual`, or one that the run kept: `attention`, `mlp` or `head`.
        heads: With `component="head"`, the heads to choose one among. By default, all.
        probe: A trained probe, whose direction replaces the difference of the class means. It
            brings its own component and head.
        strengths: The doses to show. The one that is tested is chosen from 1 and those above it.
        placebos: How many directions of each kind of placebo.
        games: At most this many are read again, half to choose on and half to test. By default,
            every game of the test half is tested.
        seed: Decides the halves and the placebos.
        model: The run's reader, if it is already loaded or its folder has moved.
        device: Where the model runs. By default, CUDA if there is one.
        dtype: By default, the run's.
        batch_size: Sequences in one pass. By default, as many as free memory allows.
        trust_remote_code: Run the Python code that comes with the model.
        backend: `auto`, `fast` or `plain`, as for `load_model`.
        save: Keep the result with the run, where it counts as an attempt.
    """
    run = open_run(run)
    spec = SteerSpec.of(
        operation=operation,
        sites=sites,
        layers=layers,
        component=component,
        heads=heads,
        probe=probe,
        strengths=strengths,
        placebos=placebos,
        games=games,
        seed=seed,
    )
    offered = _offered_places(run, spec)
    contrasts(run, run.games, 1)  # Refuses a run with no answer to read.
    examples = gather_spans(run, find_target(run, None), probe.pooling if probe else "mean")
    if not examples.usable.any():
        verdict = Verdict.untested(examples.target.untestable or "No usable sites are left.")
        return _conclude(run, spec, Findings(verdicts={"used": verdict}), offered, save)
    doses = directions.opposing_doses(examples, spec.sites or {})
    halves = _split(run, spec)

    loading = Loading(device, dtype, trust_remote_code, backend=backend)
    model, caution = subject_of(run, model, loading)
    tried = _steerable(model, offered, spec)
    steering = _Steering(spec, examples, doses, halves, tried, model, batch_size)
    chosen, choice = steering.choose()
    found = steering.test(chosen)
    found = replace(found, tables=found.tables | ({} if choice is None else {"choice": choice}))
    return _conclude(run, spec, found, tried, save, chosen.dosed, caution)


def _offered_places(run: Run, spec: SteerSpec) -> list[Place]:
    if (probe := spec.probe) is None:
        return choose_places(run, spec.component, spec.layers, spec.heads)
    if not isinstance(probe, Probe):
        raise UsageError("`probe` takes a trained probe, such as selfrec.load_probe(path) gives.")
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
        played = examples.run.intervention
        self.choose_on, self.test_on = (
            [Pair.of(model, contrast, played) for contrast in half.contrasts] for half in halves
        )
        self.tracer = Tracer(model, self.test_on[0].readings[0], (), played, batch_size)

    def choose(self) -> tuple[Candidate, pd.DataFrame | None]:
        spec, direction = self.spec, self.spec.probe and self.spec.probe.direction
        operations = [spec.operation] if spec.operation else list(get_args(Operation))
        fitted = [
            directions.fit(name, place, self.doses, sample.activations, sample.labels, direction)
            for place, sample in self.samples.items()
            for name in operations
            if not (spec.probe and name == "erase")
        ]
        if not any(fitted[0].strengths(pair.sides[0].encoding) for pair in self.test_on):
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
        if cause := _untestable(self.examples, self.doses, self.held_out.contrasts[0]):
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


def _untestable(examples: Examples, doses: Sequence[Dose], contrast: Contrast) -> str | None:
    authors = set(examples.spans["role"][examples.usable])
    played = examples.run.intervention
    if len(contrast.original.options) < 2:
        return "This game has no right answer for the model to follow."
    if not examples.run.reader_played:
        return "The reader did not play these games, so it has no tokens of its own to pick out."
    if not {dose.role for dose in doses} <= authors:
        return "Steering outside the authors' sites moves the answer whether it is used or not."
    if played and any(dose.role in authors or dose.is_self is not None for dose in played.doses):
        return "The run was steered by author in play, which tells the model the answer."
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


def _conclude(
    run: Run,
    spec: SteerSpec,
    found: Findings,
    places: Sequence[Place],
    save: bool,
    tested: Intervention | None = None,
    caution: str | None = None,
) -> SteerResult:
    # Only the preset sites, direction and number of placebos give the run its verdict.
    is_custom = spec.sites or spec.probe or spec.placebos < _DEFAULT.placebos
    leak = [UNKNOWN_MATERIAL] if spec.probe and not spec.probe.learnt else []
    component = places[0].component
    notes = [*found.notes, *leak, *lacking_note(run, component)]
    settings = place_settings(
        spec.settings(component=component, probe=identify(spec.probe)), places
    )
    result = SteerResult(
        **vars(replace(found, notes=notes, settings=settings)),
        name="steer-custom" if is_custom else "steer",
        fitted=tested.model_dump(mode="json") if tested else {},
    )
    return run.conclude(result, save=save, caution=caution)
