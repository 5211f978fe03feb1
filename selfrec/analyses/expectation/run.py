"""Choosing what two readings are compared on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from selfrec.analyses.expectation.leads import leads
from selfrec.analyses.expectation.spec import ExpectationSpec
from selfrec.analyses.expectation.units import default_scoring, line_up
from selfrec.core.errors import UsageError
from selfrec.core.findings import Findings
from selfrec.core.layers import Layer, choose_layers, evenly_spaced
from selfrec.examples import find_target
from selfrec.run import Run

_DEFAULT_LAYERS = 8


def expectation(pair: Sequence[Run], spec: ExpectationSpec) -> Findings:
    _require_two_readings(pair)
    where = find_target(pair[0], None).where
    scoring, chosen = spec.scored or default_scoring(pair, where), [_layers(r, spec) for r in pair]
    units = line_up(pair, _names(pair), chosen, where, scoring)
    found = leads(units, spec.seed)

    lost = (
        f"{units.left_out} {units.kind}s are left out, as the two readers did not both score them."
    )
    by_reader = {run.reader.revision: each for run, each in zip(pair, chosen, strict=True)}
    return replace(
        found,
        summary={"unit": units.kind, "examples": len(units.table)},
        notes=[lost] if units.left_out else [],
        settings={"scored": scoring, "layers": by_reader},
    )


def _require_two_readings(pair: Sequence[Run]) -> None:
    how = "`selfrec read run RUN --model OTHER --out NEW` makes a second reading."
    if len(pair) != 2:
        raise UsageError(f"Give two runs: the same games, read by two models. {how}")
    first, second = pair
    if first.reader.revision == second.reader.revision:
        raise UsageError(f"Both runs were read by {first.manifest.reader_name}. {how}")
    if first.game.name != second.game.name or first.games != second.games:
        raise UsageError(f"{first.path} and {second.path} hold different games or texts. {how}")


def _layers(run: Run, spec: ExpectationSpec) -> list[Layer]:
    if spec.layers:
        return choose_layers(spec.layers, run.layers)
    blocks: list[Layer] = [layer for layer in run.layers if layer != "embed"]
    return evenly_spaced(blocks or run.layers, _DEFAULT_LAYERS)


def _names(pair: Sequence[Run]) -> list[str]:
    names = [Path(str(run.manifest.reader_name)).name for run in pair]
    return names if names[0] != names[1] else [f"{names[0]} ({run.path})" for run in pair]
