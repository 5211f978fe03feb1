"""`selfrec.intention`."""

from collections.abc import Sequence

import pandas as pd
import torch

from selfrec.analyses.causal.pairs import split_games
from selfrec.analyses.intention.expectedness import Expectedness
from selfrec.analyses.intention.findings import SPOKEN, findings
from selfrec.analyses.intention.interactions import Bench
from selfrec.analyses.intention.pushes import Trial, trials
from selfrec.analyses.intention.spec import IntentionSpec, Push
from selfrec.core.arguments import checked
from selfrec.core.errors import UsageError
from selfrec.core.game import Record
from selfrec.core.layers import Layer, choose_layers
from selfrec.core.progress import progress
from selfrec.core.recipes import Backend
from selfrec.models.loading import Loading, ModelLike
from selfrec.models.torch_state import with_torch_defaults
from selfrec.results import Result
from selfrec.run import Run, RunLike, open_run, subject_of

_DEFAULT = IntentionSpec.of()
LEAST_GROUPS = 5


@checked
@with_torch_defaults
def intention(
    run: RunLike,
    *,
    push: Push = _DEFAULT.push,
    push_layer: int | None = _DEFAULT.push_layer,
    read_layer: int | None = _DEFAULT.read_layer,
    strength: float = _DEFAULT.strength,
    games: int | None = _DEFAULT.games,
    traced: int = _DEFAULT.traced,
    seed: int = _DEFAULT.seed,
    model: ModelLike | None = None,
    device: str | None = None,
    dtype: str | None = None,
    batch_size: int | None = None,
    trust_remote_code: bool = False,
    backend: Backend = "auto",
    save: bool = True,
) -> Result:
    """The same tokens under a different intention: does the model look back at its own choice?

    Where a word is chosen, the stream is pushed toward one of two candidates. The verdict is `yes`
    if that candidate, once shown, then seems more expected to the model.

    Args:
        run: A Prefill run, or its folder. Half its games fit the read-out, and half are tested.
        push: `intention`, or `placebo`: an exact null, in which the tested push is a placebo too.
        push_layer: The block after which the push is added. By default, a fifth of the way up.
        read_layer: The block after which the shown word is read, which the run must have kept. By
            default, just under half way up.
        strength: The push's length, as a share of the stream's.
        games: At most this many are tested.
        traced: On this many of them, heads are patched and the spoken answer is read.
        seed: Decides the halves and the candidates.
        model: The run's reader, if it is already loaded or its folder has moved.
        device: Where the model runs. By default, CUDA if there is one.
        dtype: By default, the run's.
        batch_size: Sequences in one pass. By default, as many as free memory allows.
        trust_remote_code: Run the Python code that comes with the model.
        backend: `auto`, `fast` or `plain`, as for `load_model`.
        save: Keep the result with the run, where it counts as an attempt.
    """
    run = open_run(run)
    layers = {"push_layer": push_layer, "read_layer": read_layer}
    spec = IntentionSpec.of(
        push=push, **layers, strength=strength, games=games, traced=traced, seed=seed
    )
    fitting, testing = _halves(run, spec.seed)
    choices = list(filter(None, map(run.game.choice, testing)))[: spec.games]
    _require_groups([choice.group_id for choice in choices])
    loading = Loading(device, dtype, trust_remote_code, backend=backend)
    model, caution = subject_of(run, model, loading)
    between = blocks_between(spec, len(model.layers) - 1, run.layers)
    readout = Expectedness.fit(run, between[-1], fitting)

    drawn = list(trials(model, progress("Finding pushes", choices), between.start - 1, spec))
    _require_groups([trial.choice.group_id for trial in drawn])
    bench = Bench.open(model, drawn[0], between, readout.direction, batch_size)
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
    result = Result(
        name="intention" if spec.push == "intention" else "intention-placebo",
        tables=found.tables,
        charts=found.charts,
        verdicts=found.verdicts,
        summary=layers,
        notes=[note for note, holds in notes.items() if holds],
        settings=spec.settings(**layers),
    )
    return run.conclude(result, save=save, caution=caution)


def blocks_between(spec: IntentionSpec, blocks: int, kept: Sequence[Layer]) -> range:
    """Those after the push, up to the one that is read."""
    push = blocks // 5 if spec.push_layer is None else spec.push_layer
    read = max(push + 1, blocks // 2 - 1) if spec.read_layer is None else spec.read_layer
    if not push < read < blocks:
        raise UsageError(
            f"`read_layer` must be a later block than `push_layer`, of 0 to {blocks - 1}. They are "
            f"{read} and {push}."
        )
    choose_layers([read], kept)
    return range(push + 1, read + 1)


def _halves(run: Run, seed: int) -> tuple[list[Record], list[Record]]:
    for record in run.games[:1]:
        run.game.choice(record)  # Refuses a game that has none.
    if run.intervention:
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
