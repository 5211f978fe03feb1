"""`selfrec.steer`."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd
from torch import Tensor

from selfrec import stats
from selfrec.analysis.causal import directions
from selfrec.analysis.causal.directions import Operation
from selfrec.analysis.causal.pairs import Pair, contrasts, split_games
from selfrec.analysis.causal.tracer import Tracer
from selfrec.analysis.causal.trials import UNCHANGED, steering, try_on, unrelated
from selfrec.analysis.causal.used import removal, used
from selfrec.analysis.probes.examples import find_target, gather_spans
from selfrec.analysis.probes.trained import Probe
from selfrec.core.errors import UsageError, require_range
from selfrec.core.findings import Chart, Verdict
from selfrec.core.layers import Layer, LayerChoice, choose_layers, evenly_spaced
from selfrec.core.seeds import derive_rng
from selfrec.core.selection import Selection
from selfrec.models.interventions import Intervention
from selfrec.models.model import HookedModel
from selfrec.results import Result
from selfrec.run import RunLike, open_run

_REAL = "fitted direction"
_DEFAULT_LAYERS = 6
# With fewer, no sign test can reach 0.05.
_LEAST_GROUPS = 5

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
    placebos: int = 5,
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
    if probe:
        probe.require_model(run.manifest.reader_name, run.reader.revision)
        layers = [probe.layer] if layers is None else layers
    candidates = choose_layers(layers, run.reader.layers)
    if layers is None and len(candidates) > _DEFAULT_LAYERS:
        # After the last block, no site can affect a later position.
        candidates = evenly_spaced(candidates, _DEFAULT_LAYERS + 1)[:-1]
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
    fitting = examples.usable & examples.spans["game_id"].isin([r["game_id"] for r in first]).values
    labels = examples.labels[fitting]

    def activations(layer: Layer) -> Tensor:
        return examples.activations(layer)[np.flatnonzero(fitting)]

    options: dict[Hashable, Intervention] = {}
    for layer in candidates:
        rows, given = activations(layer), probe.direction if probe else None
        for name in [operation] if operation else get_args(Operation):
            options[layer, name] = directions.fit(name, layer, doses, rows, labels, given)

    model = run.load_model(model, device=device, dtype=dtype, trust_remote_code=trust_remote_code)
    choose_on, test_on = (
        [Pair.of(model, c, run.intervention) for c in h] for h in (choosing, testing)
    )
    if not any(next(iter(options.values())).strengths(p.sides[0].encoding) for p in test_on):
        raise UsageError(f"No site before the answer matches {sites}, so nothing could change it.")
    tracer = Tracer(model, test_on[0].readings[0], (), run.intervention, batch_size)
    tables = {}
    real = next(iter(options.values()))
    if len(options) > 1:
        tried = try_on(tracer, choose_on, steering(options), "Choosing an intervention")
        tables["choice"] = pd.DataFrame(
            {"layer": str(each.layer), "operation": each.operation, **_removed(tried, key)}
            for key, each in options.items()
        )
        real = list(options.values())[int(tables["choice"]["removed"].argmax())]

    shams = directions.placebos(real, activations(real.layer), labels, placebos, derive_rng(seed))
    trials: dict[Hashable, Intervention] = {
        (kind, number, 1.0): sham
        for kind, each in shams.items()
        for number, sham in enumerate(each)
    }
    for kind, each in ((_REAL, real), ("random direction", shams["random direction"][0])):
        trials |= {(kind, 0, s): each.scaled(s) for s in sorted({1.0, *strengths} - {0})}
    found = try_on(tracer, test_on, steering(trials), "Steering")
    before, after = found[UNCHANGED], found[_REAL, 0, 1.0]
    removals = {
        kind: [removal(before, found[kind, number, 1.0]) for number in range(placebos)]
        for kind in shams
    }
    tables = {"doses": _doses(found), "placebos": _placebos(found, removals), **tables}

    if len(testing[0].original.options) < 2:
        verdict = Verdict("not_tested", "This game has no right answer for the model to follow.")
    elif not {dose.role for dose in doses} <= set(examples.spans["role"][examples.usable]):
        verdict = Verdict(
            "not_tested", "Steering outside the authors' sites proves nothing of use."
        )
    elif target.untestable:
        verdict = Verdict("not_tested", target.untestable)
    else:
        aside = [Pair.of(model, unrelated(contrast), run.intervention) for contrast in testing]
        asked = try_on(tracer, aside, steering({_REAL: real}), "An unrelated question")
        removals["unrelated question"] = [_harm(asked, before)]
        tables["placebos"] = _placebos(found, removals)
        verdict, tables["parts"] = used(before, after, removals)
    summary = {"layer": real.layer, "operation": real.operation}
    settings = {"sites": sites, "layers": candidates, "placebos": placebos, "seed": seed}
    notes = ["The probe may have been trained on the games that test it."] if probe else []
    result = SteerResult(
        # Only the preset sites and direction give the run its verdict.
        name="steer-custom" if sites or probe else "steer",
        tables=tables,
        charts=CHARTS,
        verdicts={"used": verdict},
        summary=summary,
        notes=notes,
        settings=settings | summary,
        chosen=real,
    )
    return run.conclude(result, save=save)


Found = Mapping[Hashable, pd.DataFrame]


def _removed(found: Found, key: Hashable) -> dict[str, float]:
    removed = removal(found[UNCHANGED], found[key])
    return stats.mean(removed, found[key]["group"]).interval().columns("removed")


def _harm(asked: Found, real: pd.DataFrame) -> np.ndarray:
    """What the unrelated question loses. If its score is the larger, in proportion."""
    own, other = (abs(games["score"].mean()) for games in (real, asked[UNCHANGED]))
    lost = removal(asked[UNCHANGED], asked[_REAL])
    return lost * np.sign(lost.mean()) * (own / other if other > own else 1)


def _doses(found: Found) -> pd.DataFrame:
    rows = []
    for kind in (_REAL, "random direction"):
        curve = {
            k[2]: games for k, games in found.items() if isinstance(k, tuple) and k[:2] == (kind, 0)
        }
        for strength, games in sorted({0.0: found[UNCHANGED], **curve}.items()):
            score = stats.mean(games["score"], games["group"]).interval()
            rows.append(
                {"direction": kind, "strength": float(strength)}
                | score.columns("swap_balanced_score")
                | games[["accuracy", "damage"]].mean().to_dict()
            )
    return pd.DataFrame(rows)


def _placebos(found: Found, removals: Mapping[str, Sequence[np.ndarray]]) -> pd.DataFrame:
    rows = [{"intervention": _REAL, **_removed(found, (_REAL, 0, 1.0))}]
    for kind, each in removals.items():
        strongest = stats.mean(max(each, key=np.mean), found[UNCHANGED]["group"])
        rows.append({"intervention": kind, **strongest.interval().columns("removed")})
    return pd.DataFrame(rows)
