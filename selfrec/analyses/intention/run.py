"""Fitting the read-out on half the games, and pushing the choices of the other half."""

from collections.abc import Sequence

import pandas as pd
import torch

from selfrec.analyses.causal.pairs import split_games
from selfrec.analyses.intention.expectedness import Expectedness
from selfrec.analyses.intention.findings import SPOKEN, findings
from selfrec.analyses.intention.interactions import Bench
from selfrec.analyses.intention.pushes import Trial, trials
from selfrec.analyses.intention.spec import IntentionSpec
from selfrec.core.errors import UsageError
from selfrec.core.game import Record
from selfrec.core.progress import progress
from selfrec.results import Result
from selfrec.run import Run

LEAST_GROUPS = 5


def intention(run: Run, spec: IntentionSpec) -> Result:
    fitting, testing = _halves(run, spec.seed)
    choices = list(filter(None, map(run.game.choice, testing)))[: spec.games]
    _require_groups([choice.group_id for choice in choices])
    model = spec.load(run)
    between = spec.blocks_between(len(model.layers) - 1, run.layers)
    readout = Expectedness.fit(run, between[-1], fitting)

    drawn = list(trials(model, progress("Finding pushes", choices), between.start - 1, spec))
    _require_groups([trial.choice.group_id for trial in drawn])
    bench = Bench.open(model, drawn[0], between, readout.direction, spec.batch_size)
    table, heads = _measure(bench, drawn, spec.traced)
    found = findings(table, heads, readout.held_out)
    layers = {"push_layer": bench.push_layer, "read_layer": bench.read_layer}
    notes = {
        f"Only {len(drawn)} of {len(choices)} games were tested, since no word is shown twice.": (
            len(drawn) < len(choices)
        ),
        "The spoken answer was not read where the chat template shows a finished reply otherwise "
        "than it was written.": table[SPOKEN][: spec.traced].isna().any(),
    }
    return Result(
        name="intention" if spec.push == "intention" else "intention-placebo",
        tables=found.tables,
        charts=found.charts,
        verdicts=found.verdicts,
        summary=layers,
        notes=[note for note, holds in notes.items() if holds],
        settings=spec.settings(**layers),
    )


def _halves(run: Run, seed: int) -> tuple[list[Record], list[Record]]:
    for record in run.games[:1]:
        run.game.choice(record)  # Refuses a game that has none.
    if any(transcript.edits for _, transcript in run.readings(run.games)):
        raise UsageError("This run was steered in play. `intention` needs an unsteered one.")
    return split_games(run, seed)


def _require_groups(groups: Sequence[int]) -> None:
    if len(set(groups)) < LEAST_GROUPS:
        raise UsageError(
            f"Too few games: {len(set(groups))} independent groups are left to test on, and it "
            f"takes {LEAST_GROUPS}. Play more `games`."
        )


@torch.no_grad()
def _measure(
    bench: Bench, drawn: Sequence[Trial], traced: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each trial, and one for each head of the traced trials."""
    rows, heads, texts = [], [], bench.model.vocabulary.texts
    for number, trial in enumerate(progress("Pushing", drawn)):
        read, ids = bench.read(trial, number < traced), {"group_id": trial.choice.group_id}
        words = " / ".join(texts[word].strip() for word in trial.shown)
        spoken = bench.spoken(trial) if number < traced else None
        conditions = {name: value for name, value in read.items() if isinstance(name, str)}
        rows.append({"game_id": trial.choice.game_id, **ids, "words": words, **conditions})
        rows[-1][SPOKEN] = float("nan") if spoken is None else spoken
        heads += [
            {**ids, "layer": key[0], "head": key[1], "interaction": value}
            for key, value in read.items()
            if isinstance(key, tuple)
        ]
    return pd.DataFrame(rows), pd.DataFrame(heads)
