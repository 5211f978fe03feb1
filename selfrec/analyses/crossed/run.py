"""Probing the four runs of a crossed design, and saving the test of the pair with each."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from selfrec.analyses.crossed.home_advantage import home_advantage
from selfrec.analyses.probe.run import describe, sweep_run
from selfrec.analyses.probe.shuffled import ModelReader, Reader
from selfrec.analyses.probe.spec import ProbeSpec
from selfrec.analyses.probe.sweep import Sweep
from selfrec.core.calls import Call
from selfrec.core.findings import ALPHA, cautioned
from selfrec.core.text import short_names
from selfrec.models.options import ModelLike
from selfrec.results import Result
from selfrec.run import Run


def judge_crossed(
    read_twice: Sequence[tuple[Run, Run]],
    models: Sequence[ModelLike],
    spec: ProbeSpec,
    settings: dict[str, Any],
    device: torch.device,
    call: Call | None = None,
) -> Result:
    """Probe each model's games as it read them and as the other did, and save all five results."""
    attempt = max(run.attempt("crossed", settings) for both in read_twice for run in both)
    hosts = list(map(ModelReader, models))
    sweeps = [
        (_probe(home, spec, device, attempt, host), _probe(away, spec, device, attempt, visitor))
        for (home, away), host, visitor in zip(read_twice, hosts, hosts[::-1], strict=True)
    ]
    names = short_names([str(home.manifest.reader_name) for home, _ in read_twice])
    findings = home_advantage(names, sweeps, hosts, ALPHA / attempt)
    result = Result(name="crossed", call=call, **vars(replace(findings, settings=settings)))
    return _conclude(result, read_twice)


def _conclude(result: Result, read_twice: Sequence[tuple[Run, Run]]) -> Result:
    """The verdict rests on both sets of games, so each run keeps the other set's cautions too."""
    named = [[f"{run.path.name}: {note}" for note in run.cautions()] for run, _ in read_twice]
    saved = []
    for both, others in zip(read_twice, named[::-1], strict=True):
        verdicts, notes = cautioned(result.verdicts, others), [*others, *result.notes]
        saved += [run.conclude(replace(result, verdicts=verdicts, notes=notes)) for run in both]
    counted, cautions = max(saved, key=lambda each: each.attempt), [*named[0], *named[1]]
    ((name, verdict),) = counted.verdicts.items()
    return replace(
        counted,
        verdicts={name: replace(verdict, cautions=cautions)},
        notes=[*cautions, *(note for note in counted.notes if note not in verdict.cautions)],
    )


def _probe(run: Run, spec: ProbeSpec, device: torch.device, attempt: int, reader: Reader) -> Sweep:
    sweep = sweep_run(run, spec, device, attempt, reader)
    call = Call.of("probe", spec, [str(run.path)])
    run.conclude(replace(describe(sweep, spec), analysis="probe", call=call))
    return sweep
