"""`selfrec.steer`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import get_args

import pandas as pd

from selfrec import stats
from selfrec.analysis.causal import directions
from selfrec.analysis.causal.directions import SHUFFLED, Operation, Sample
from selfrec.analysis.causal.dosing import Dosing, removal
from selfrec.analysis.causal.pairs import Pair, contrasts, split_games
from selfrec.analysis.causal.tracer import Tracer
from selfrec.analysis.causal.trials import steering, try_on
from selfrec.analysis.causal.used import used
from selfrec.analysis.probes.examples import Examples, find_target, gather_spans
from selfrec.analysis.probes.trained import Probe
from selfrec.core.errors import UsageError, require_range
from selfrec.core.findings import Chart, Verdict
from selfrec.core.layers import LayerChoice, choose_layers, evenly_spaced
from selfrec.core.messages import Contrast
from selfrec.core.seeds import derive_rng
from selfrec.core.selection import Selection
from selfrec.models.interventions import Dose, Intervention
from selfrec.models.model import HookedModel
from selfrec.results import Result
from selfrec.run import RunLike, open_run

_DEFAULT_LAYERS = 6
_PLACEBOS = 5
# With fewer, no sign test can reach 0.05.
_LEAST_GROUPS = 5
_LEAST_UNRELATED_SCORE = 0.2

CHARTS = [
    Chart(
        "Dose and response", "line", "doses", "strength", "swap_balanced_score", "direction",
        chance=0, caption="On held-out games. At strength 1 the two classes have one mean.",
    ),
    Chart(
        "Score removed, against placebos", "bar", "placebos", "intervention", "removed", chance=0,
        caption="At strength 1. Of each kind of placebo, the one that removed most.",
    ),
]  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class SteerResult(Result):
    chosen: Intervention | None = field(default=None, repr=False)

    @property
    def intervention(self) -> Intervention:
        """The one that was tested, at strength 1, for `selfrec.play(interventions=...)`."""
        if self.chosen is None:
            raise UsageError(f"Nothing was fitted. {self.verdicts['used'].reason}")
        return self.chosen


def steer(
    run: RunLike,
    *,
    operation: Operation | None = None,
    sites: Selection | None = None,
    layers: LayerChoice = None,
    probe: Probe | None = None,
    strengths: Sequence[float] = (-1, 0.5, 1, 2),
    placebos: int = _PLACEBOS,
    games: int = 32,
    seed: int = 0,
    model: HookedModel | str | Path | None = None,
    device: str | None = None,
    dtype: str | None = None,
    batch_size: int | None = None,
    trust_remote_code: bool = False,
    save: bool = True,
) -> SteerResult:
    """Take the direction between the two authors away, and see whether the answer goes with it.

    The direction is fitted, and the layer and operation are chosen, on half the groups. The rest
    test that one choice. `sites` narrows or moves it by `role`, `source`, `turn` or `is_self`.
    """
    run = open_run(run)
    if operation not in (None, *get_args(Operation)):
        raise UsageError(f"There is no operation {operation!r}. Choose from: add, ablate, erase.")
    require_range("--placebos", placebos, 1, 100)
    require_range("--games", games, 2 * _LEAST_GROUPS, math.inf)
    if not all(map(math.isfinite, strengths)):
        raise UsageError("--strengths must be finite numbers.")
    operations = [operation] if operation else list(get_args(Operation))
    if probe:
        probe.require_model(run.manifest.reader_name, run.reader.revision)
        layers = [probe.layer] if layers is None else layers
        if not (operations := [name for name in operations if name != "erase"]):
            raise UsageError("Erasing fits a direction of its own, so it takes no --probe.")
    candidates = choose_layers(layers, run.reader.layers)
    contrasts(run, run.games, 1)  # Refuses a run with no answer to read.
    target = find_target(run, None)
    examples = gather_spans(run, target, probe.pooling if probe else "mean")
    if not examples.usable.any():
        verdict = Verdict("not_tested", target.untestable or "No usable sites are left.")
        return run.conclude(SteerResult(name="steer", verdicts={"used": verdict}), save=save)
    doses = directions.opposing_doses(examples, sites or {})
    first, second = split_games(run, seed)
    choosing, testing = (contrasts(run, half, games // 2) for half in (first, second))
    if (groups := len({contrast.group_id for contrast in testing})) < _LEAST_GROUPS:
        raise UsageError(
            f"Too few games to steer: {groups} independent groups are left to test on, and it "
            f"takes {_LEAST_GROUPS}. Play more --games."
        )

    model = run.load_model(model, device=device, dtype=dtype, trust_remote_code=trust_remote_code)
    if not (candidates := [layer for layer in candidates if layer != model.layers[-1]]):
        raise UsageError("After the last block no site affects a later one. Use an earlier layer.")
    if layers is None:
        candidates = evenly_spaced(candidates, _DEFAULT_LAYERS)
    fitting = {layer: Sample.of(examples, layer, first) for layer in candidates}
    options = [
        directions.fit(name, layer, doses, *sample[:2], probe.direction if probe else None)
        for layer, sample in fitting.items()
        for name in operations
    ]

    def shams(stage: str, real: Intervention) -> dict[str, list[Intervention]]:
        rng = derive_rng("placebos", stage, seed)
        return directions.placebos(real, fitting[real.layer], placebos, rng)

    choose_on, test_on = (
        [Pair.of(model, c, run.intervention) for c in h] for h in (choosing, testing)
    )
    if not any(options[0].strengths(p.sides[0].encoding) for p in test_on):
        raise UsageError(f"No site before the answer matches {sites}, so nothing could change it.")
    tracer = Tracer(model, test_on[0].readings[0], (), run.intervention, batch_size)
    real, choice = _choose(tracer, choose_on, options, partial(shams, "choosing"))
    dosing = Dosing(tracer, test_on, real, shams("testing", real), strengths)
    if cause := _untestable(examples, doses, testing[0]):
        verdict, parts = Verdict("not_tested", cause), {}
    else:
        dosing.ask_unrelated_question()
        held_out = Sample.of(examples, real.layer, second)
        apart = directions.separation(real, fitting[real.layer], held_out)
        verdict, table = used(dosing.before, dosing.removed, dosing.placebos, apart)
        parts = {"parts": table}
    cautions = {
        "The model cannot answer the unrelated question, so sparing it shows little.": (
            verdict.answer == "yes" and dosing.unrelated_score < _LEAST_UNRELATED_SCORE
        ),
        "The answer may rest on the words alone, so this is not in itself self-recognition.": (
            verdict.answer == "yes"
        ),
        "The probe may have been trained on the games that test it.": probe,
        "The answer may follow the planted text, which the model did not write.": (
            "planted" in run.sites and run.sites["planted"].any()
        ),
    }
    summary = {"layer": real.layer, "operation": real.operation}
    result = SteerResult(
        # Only the preset sites, direction and number of placebos give the run its verdict.
        name="steer-custom" if sites or probe or placebos < _PLACEBOS else "steer",
        tables={
            "doses": dosing.doses_table(),
            "placebos": dosing.placebos_table(),
            **parts,
            **choice,
        },
        charts=CHARTS,
        verdicts={"used": verdict},
        summary=summary,
        notes=[note for note, holds in cautions.items() if holds],
        settings={"sites": sites, "layers": candidates, "placebos": placebos, "seed": seed}
        | summary,
        chosen=real,
    )
    return run.conclude(result, save=save)


def _choose(
    tracer: Tracer,
    pairs: Sequence[Pair],
    options: Sequence[Intervention],
    shams: Callable[[Intervention], Mapping[str, Sequence[Intervention]]],
) -> tuple[Intervention, dict[str, pd.DataFrame]]:
    """Each operation at the layer where it removes most, then the one that leads its placebos most.

    Removal alone would mislead. Where the authors differ along the stream's main axis, shuffled
    labels find that axis too, and ablating it does as much.
    """
    if len(options) == 1:
        return options[0], {}
    tried = try_on(tracer, pairs, steering(dict(enumerate(options))), "Choosing a layer")
    table = pd.DataFrame(
        {"layer": str(each.layer), "operation": each.operation}
        | stats.mean(removal(tried, i), tried[i]["group"]).interval().columns("removed")
        for i, each in enumerate(options)
    )
    leads = table["removed"][table.groupby("operation")["removed"].idxmax()]
    if len(leads) > 1:
        rivals = {(i, n): x for i in leads.index for n, x in enumerate(shams(options[i])[SHUFFLED])}
        tried = try_on(tracer, pairs, steering(rivals), "Choosing an operation")
        leads -= (
            pd.Series({key: removal(tried, key).mean() for key in rivals}).groupby(level=0).max()
        )
    return options[leads.idxmax()], {"choice": table}


def _untestable(examples: Examples, doses: Sequence[Dose], contrast: Contrast) -> str | None:
    authors = set(examples.spans["role"][examples.usable])
    played = examples.run.intervention
    if len(contrast.original.options) < 2:
        return "This game has no right answer for the model to follow."
    if not {dose.role for dose in doses} <= authors:
        return "Steering outside the authors' sites moves the answer whether it is used or not."
    if played and any(dose.role in authors or dose.is_self is not None for dose in played.doses):
        return "The run was steered by author in play, which tells the model the answer."
    return examples.target.untestable
