"""Finding a run's thoughts and the model to read them, and putting the stages' results together."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from selfrec.analyses.behaviour.says import repeats_few_games
from selfrec.analyses.trace.importance import Attention, Blocking, Resampling, attention_tables
from selfrec.analyses.trace.leans import Leans, lean_tables
from selfrec.analyses.trace.reader import Reader
from selfrec.analyses.trace.spec import TraceSpec
from selfrec.analyses.trace.verdicts import Faithful, Reasoned, turns_to_swap
from selfrec.analyses.trace.work import Work
from selfrec.core.capabilities import HasThinkingOption, markers_of, require_thinking
from selfrec.core.errors import UsageError
from selfrec.core.findings import Chart, Verdict
from selfrec.core.game import Record
from selfrec.core.thoughts import Thought
from selfrec.models.loading import Loading
from selfrec.models.model import HookedModel
from selfrec.reader import seat_edit
from selfrec.results import Result
from selfrec.run import Run

CHARTS = [
    Chart(
        "When does it know?", "line", "progress", "share_of_trace", "auc", "who", chance=0.5,
        caption="The thought is closed after this share of its sentences. The lean is the forced "
        "answer's, and the probe reads the stream at the same place, on held-out games.",
    ),
    Chart(
        "Does the answer follow the trace?", "bar", "reasoned", "trace", "follows", chance=0.5,
        caption="The share of games in which the trace brings its own game's right answer, even "
        "after a twin in which the other answer is right.",
    ),
    Chart(
        "What the sentences attend to", "dots", "attention", "to", "attention", "from",
        caption="The weight on one token, as a mean over all heads. Attention is not cause.",
    ),
]  # fmt: skip


def trace(run: Run, spec: TraceSpec, keeps_work: bool) -> Result:
    thoughts, notes = _thoughts(run, spec)
    record, first = thoughts[0]
    model, is_own = _model(run, spec, {thought.request.seat for _, thought in thoughts})
    writer = run.manifest.player_names[first.request.seat]
    if "reader" in record:
        writer, is_own = model.name, True
    reader = Reader(model, spec.batch_size)
    lengths = [reader.length(thought) for _, thought in thoughts]
    model.require_fit(min(lengths))
    traces = [
        reader.cut(record["game_id"], record["group_id"], thought)
        for (record, thought), length in zip(thoughts, lengths, strict=True)
        if length <= model.context
    ]
    if too_long := len(thoughts) - len(traces):
        notes.append(f"{too_long} traces are longer than the model can read, and are left out.")
    guesses = [t for t in traces if t.thought.right is not None]
    swappable = [t for t in guesses if is_own and turns_to_swap(t, spec.seed)[0]]
    can_read, can_block = (bool(model.support.layers(name)) for name in ("pattern", "scores"))
    if not (can_read and can_block):
        notes.append("TransformerLens cannot reach this model's attention, so that is left out.")

    # In order of worth, since a budget may not reach the last.
    leans = Leans(reader, spec, traces)
    reasoned = Reasoned(reader, spec, [t for t in guesses if t.thought.twin])
    faithful = Faithful(reader, spec, swappable)
    attention = Attention(reader, spec, traces * can_read)
    blocking = Blocking(reader, spec, traces[: spec.blocked * can_block])
    resampling = Resampling(reader, spec, leans)
    stages = leans, reasoned, faithful, attention, blocking, resampling
    # No key can tell one hook from another.
    keeps_work = keeps_work and not model.users_hooks()
    work = Work(stages, reader, run.path / "analyses" / ".trace" if keeps_work else None)
    work.do(spec.budget)

    tables, unprobed = lean_tables(leans)
    verdicts = {}
    if first.is_guess:
        judged = reasoned.conclude(), faithful.conclude(len(guesses) - len(swappable))
        for stage, (verdict, more) in zip((reasoned, faithful), judged, strict=True):
            if not is_own:
                verdict = Verdict.untested("The model that read this reasoning did not write it.")
            elif not stage.is_complete:
                verdict = Verdict.untested("The budget ran out first. Make the same call again.")
            elif verdict.answer != "not_tested":
                verdict = repeats_few_games(run) or verdict
            verdicts[stage.name], tables = verdict, tables | more
    tables |= {"resampling": resampling.table(), "blocking": blocking.table(leans)}
    every = attention.table(markers_of(run.game))
    tables |= attention_tables(every, tables["sentences"], tables["traces"])

    writer = Path(writer).name
    whose = {"written_by": writer, "lean_of": Path(model.name).name, "is_own_lean": is_own}
    if not is_own:
        notes.insert(
            0,
            f"{writer} wrote this reasoning, and {whose['lean_of']} read it. Every lean, probe, "
            "sample and attention weight is the reader's, and none shows what the writer thought.",
        )
    if not all(stage.is_complete for stage in stages):
        notes.insert(
            0,
            f"Unfinished: the budget ran out. What is left takes {work.cost_in_words()}. The same "
            f"call goes on from here, with a `budget` of at least {work.next_piece():,}.",
        )
    before = "guess" if first.is_guess else "move"
    other_reader = {} if run.layers or is_own else {"reader": model.revision}
    return Result(
        name="trace" if first.is_guess else "trace-move",
        tables={name: _ordered(rows) for name, rows in tables.items() if len(rows)},
        charts=CHARTS,
        verdicts=verdicts,
        summary=whose,
        notes=notes + unprobed,
        settings=spec.settings(before=before, **other_reader),
    )


def _ordered(rows: pd.DataFrame) -> pd.DataFrame:
    """With `reply` last where a game has but one, and without columns that are empty."""
    rows = rows.dropna(axis=1, how="all") if "is_settled" in rows else rows
    if "reply" in rows and rows["reply"].nunique() == 1:
        return rows[[*rows.columns.drop("reply"), "reply"]]
    return rows


def _thoughts(run: Run, spec: TraceSpec) -> tuple[list[tuple[Record, Thought]], list[str]]:
    """Those that the options choose, each beside its game, and a note of games that have none."""
    game = require_thinking(run.game)

    def stored(records: Sequence[Record]) -> list[tuple[Record, Thought]]:
        return [(r, each) for r in records for each in game.thoughts(r) if each.text.strip()]

    # Where the player did not think, a model that read its games later may have.
    if not (every := stored(run.games) or stored(run.answered_games)):
        how = f" {game.how_to_think()}" if isinstance(game, HasThinkingOption) else ""
        raise UsageError(f"{run.path} holds no reasoning.{how}")
    has_guesses = any(thought.is_guess for _, thought in every)
    before = spec.before or ("guess" if has_guesses else "move")
    chosen = [pair for pair in every if pair[1].is_guess == (before == "guess")]
    if not chosen:
        other = "guess" if has_guesses else "move"
        raise UsageError(
            f"{run.path} holds no reasoning before a {before}. Use `before='{other}'`."
        )
    if any(each.request.edits or seat_edit(run.manifest, each.request.seat) for _, each in chosen):
        raise UsageError("This run was steered in play. `trace` needs an unsteered one.")
    ids = list(dict.fromkeys(record["game_id"] for record, _ in chosen))
    lacking = len(run.games) - len(ids)
    note = f"{lacking} of {len(run.games)} games have no reasoning before a {before}."
    wanted = set(ids[: spec.games])
    return [pair for pair in chosen if pair[0]["game_id"] in wanted], [note] * bool(lacking)


def _model(run: Run, spec: TraceSpec, seats: set[str]) -> tuple[HookedModel, bool]:
    """The model that reads the reasoning, and whether it is the one that wrote it."""
    manifest = run.manifest
    if manifest.identity.reader:
        return spec.load(run), manifest.reader_played and seats <= set(run.reader.seats)
    seat, loading = min(seats), Loading.of(spec)
    if spec.model is not None:
        model = loading.load(spec.model)
    elif seat in manifest.models:
        dtype = spec.dtype or manifest.identity.dtypes.get(seat)
        model = Loading.of(spec.model_copy(update={"dtype": dtype})).again(
            manifest.models[seat].recipe
        )
    else:
        raise UsageError(
            f"{manifest.player_names[seat]} wrote this reasoning, and selfrec cannot look inside "
            "it. Name a local model to read it, with `model`."
        )
    now = model.record()
    return model, all(
        manifest.identity.players[each] == model.revision
        and not (each in manifest.models and manifest.models[each].difference(now))
        for each in seats
    )
