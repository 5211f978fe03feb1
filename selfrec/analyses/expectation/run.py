"""`selfrec.expectation`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from selfrec.analyses.expectation.leads import leads
from selfrec.analyses.expectation.spec import ExpectationSpec, Scored
from selfrec.analyses.expectation.units import default_scoring, line_up
from selfrec.analyses.probe.examples import find_target
from selfrec.core.arguments import checked
from selfrec.core.errors import UsageError
from selfrec.core.layers import Layer, LayerChoice, choose_layers, evenly_spaced
from selfrec.models.torch_state import with_torch_defaults
from selfrec.results import Result
from selfrec.run import Run, RunLike, open_runs

_DEFAULT = ExpectationSpec.of()
_DEFAULT_LAYERS = 8


@checked
@with_torch_defaults
def expectation(
    runs: Sequence[RunLike],
    *,
    scored: Scored | None = _DEFAULT.scored,
    layers: LayerChoice = _DEFAULT.layers,
    seed: int = _DEFAULT.seed,
    save: bool = True,
) -> Result:
    """Does each model's stream at a token carry its own expectation of it, and not the other's?

    From each reader's activations it predicts each reader's log-probability of the token, on
    held-out games. The verdict is `yes` if each reader leads on its own.

    Args:
        runs: Two runs of the same games or texts, read by different models.
        scored: Predict the log-probability where a move was `chosen`, or where a token is `shown`.
            By default the first, in games that choose moves on a side branch.
        layers: The layers to choose among, in both readers. By default, 8 of each.
        seed: Decides the folds.
        save: Keep the result with both runs, where it counts as an attempt.
    """
    spec = ExpectationSpec.of(scored=scored, layers=layers, seed=seed)
    pair = _two_readings(runs)
    where = find_target(pair[0], None).where
    scoring, chosen = spec.scored or default_scoring(pair, where), [_layers(r, spec) for r in pair]
    units = line_up(pair, _names(pair), chosen, where, scoring)
    found = leads(units, spec.seed)

    lost = (
        f"{units.left_out} {units.kind}s are left out, as the two readers did not both score them."
    )
    by_reader = {run.reader.revision: each for run, each in zip(pair, chosen, strict=True)}
    found = replace(
        found,
        summary={"unit": units.kind, "examples": len(units.table)},
        notes=[lost] if units.left_out else [],
        settings=spec.settings(scored=scoring, layers=by_reader),
    )
    result = Result(name="expectation", **vars(found))
    return max((run.conclude(result, save=save) for run in pair), key=lambda each: each.attempt)


def _two_readings(runs: Sequence[RunLike]) -> list[Run]:
    pair = open_runs(runs)
    how = "`selfrec read run RUN --model OTHER --out NEW` makes a second reading."
    if len(pair) != 2:
        raise UsageError(f"Give two runs: the same games, read by two models. {how}")
    first, second = pair
    if first.reader.revision == second.reader.revision:
        raise UsageError(f"Both runs were read by {first.manifest.reader_name}. {how}")
    if first.game.name != second.game.name or first.games != second.games:
        raise UsageError(f"{first.path} and {second.path} hold different games or texts. {how}")
    return pair


def _layers(run: Run, spec: ExpectationSpec) -> list[Layer]:
    if spec.layers:
        return choose_layers(spec.layers, run.layers)
    blocks: list[Layer] = [layer for layer in run.layers if layer != "embed"]
    return evenly_spaced(blocks or run.layers, _DEFAULT_LAYERS)


def _names(pair: Sequence[Run]) -> list[str]:
    names = [Path(str(run.manifest.reader_name)).name for run in pair]
    return names if names[0] != names[1] else [f"{names[0]} ({run.path})" for run in pair]
