"""`execute`: claim a prepared run's folder, and play or read the games that it lacks."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from selfrec.core.calls import Call
from selfrec.core.capabilities import HasPool, Playable
from selfrec.core.errors import UsageError, warn
from selfrec.core.game import GAMES, GameContext, Record
from selfrec.core.material import shared
from selfrec.core.messages import Prompt, Span, user
from selfrec.core.progress import progress
from selfrec.core.requests import Failure, Generate, Player, Request
from selfrec.core.seeds import derive_seed
from selfrec.models.engine.reading import games_at_once
from selfrec.models.model import HookedModel
from selfrec.models.players.completions import ServedBy
from selfrec.models.players.local import HookedPlayer
from selfrec.models.players.remote import RemotePlayer
from selfrec.models.players.request_options import deciding, names_secret
from selfrec.run import Run
from selfrec.runner.calls import describe_call, secret_settings
from selfrec.runner.checks import require_same_models
from selfrec.runner.filling import RunFiller, Source, drive
from selfrec.runner.measuring import measure_model
from selfrec.runner.prepare import PreparedPlay, PreparedReading, PreparedRun
from selfrec.runner.rewriters import Paraphraser
from selfrec.runner.rewriting import Rewriting
from selfrec.runner.steering import interventions_of, warn_if_idle
from selfrec.store.chunks import ChunkStore
from selfrec.store.manifest import (
    FILE_NAME,
    HostedCall,
    Identity,
    Manifest,
    Reader,
    claim,
    read_manifest,
)
from selfrec.store.space import require_room

_GAMES_AT_ONCE_WITHOUT_A_MODEL = 32
# The fewest that a span can need, so that no run is refused for a disk that would hold it.
_VECTORS_PER_SPAN = 3
# The trial call of a seat whose game declares no longest request.
_GREETING = Prompt((user("Say hello."),))
_TRIAL_TEXT = "The shop opens at nine."


def execute(run: PreparedPlay | PreparedReading) -> Run:
    """Its models must be loaded."""
    return _play(run) if isinstance(run, PreparedPlay) else _read(run)


def _play(run: PreparedPlay) -> Run:
    longest = {request.seat: request for request in run.game.longest_requests()}
    calls, notes = _try_hosted_seats(run, longest, range(run.games))
    run = replace(run, game=run.game.model_copy(update={"notes": (*run.game.notes, *notes)}))
    for note in run.game.notes:
        warn(note)
    wanted = _manifest_of(run, calls).model_copy(update={"call": _call_of(run)})
    if failures := _play_games(run, wanted, _games_at_once(run, wanted.chunk_size)):
        warn(
            f"{len(failures)} games failed and are not scored. Run the same command again to "
            f"play them. The first failure: {failures[0].reason}"
        )
    played = Run(run.folder)
    seen = [material for earlier in run.apart_from for material in earlier.material.values()]
    if seen and (count := shared(seen, [*played.material.values()]).sum(axis=1)).any():
        raise UsageError(
            f"{(count > 0).sum()} games of {played.path} share material or a random stream with "
            "those of `apart_from`. Give another `seed` or other material, and a new `out`."
        )
    for seat, intervention in (run.spec.interventions or {}).items() if played.game_ids else ():
        warn_if_idle(run.game, played.games, seat, intervention)
    return played


def _play_games(run: PreparedPlay, wanted: Manifest, batch_size: int) -> list[Failure]:
    spec, game, seats = run.spec, run.game, run.seats
    shown = [r.prompt for r in game.longest_requests() if r.seat in run.reader_seats]
    if shown and (reader := _reader_of(run)):
        wanted.rendered_prompt = reader.model.chat.encode(shown[0]).text
    wanted.measured = measure_model(run)
    manifest = _claim(run, wanted, run.size.spans * _VECTORS_PER_SPAN)
    run = replace(run, game=(game := manifest.given_to(game)))
    _pin_servers(seats, manifest)  # Another shard may have begun the run since the trial call.
    pool = _play_pool(run, wanted.hosted_calls, batch_size)
    seed = derive_seed(spec.seed, spec.part) if spec.part else spec.seed

    def source(ids: Sequence[int]) -> dict[int, Record | Failure]:
        games = {
            i: cast(Playable, game).play(GameContext(i, seed, manifest.player_names, pool))
            for i in ids
        }
        outcomes = drive(games, seats, run.folder)
        return {i: _as_stored(i, outcome) for i, outcome in outcomes.items()}

    filler = RunFiller(run, manifest, source, _reader_of(run), batch_size)
    return filler.fill(range(run.games), f"Playing {game.condition()}")


def _play_pool(run: PreparedPlay, calls: list[HostedCall], batch_size: int) -> dict[int, Record]:
    """A game draws only on the pool games of its own chunk, so each shard plays just its share."""
    if not (isinstance(run.game, HasPool) and (needed := run.game.pool(run.games))):
        return {}
    game, count = needed
    changes = {"out": run.folder / "pool", "games": count, "layers": "none", "components": None}
    pool = PreparedPlay(run.spec.model_copy(update=changes), game, run.seats, {})
    if failures := _play_games(pool, _manifest_of(pool, calls), batch_size):
        raise UsageError(
            f"{len(failures)} games of the pool failed. {failures[0].reason}\n"
            "Finished games are kept. Run the same command again to resume."
        )
    return {record["game_id"]: record for record in Run(pool.folder).records}


def _manifest_of(run: PreparedPlay, calls: list[HostedCall]) -> Manifest:
    hooked = {seat: p for seat, p in run.seats.items() if isinstance(p, HookedPlayer)}
    sent = {seat: deciding(player.options) for seat, player in _hosted(run.seats).items()}
    identity = Identity(
        game=run.game.name,
        settings=run.game.model_dump(mode="json"),
        seed=run.spec.seed,
        part=run.spec.part,
        players={seat: player.revision for seat, player in run.seats.items()},
        dtypes={seat: player.model.dtype for seat, player in hooked.items()},
        interventions=interventions_of(run.seats),
        request_options={seat: options for seat, options in sent.items() if options},
    )
    return Manifest(
        identity=identity,
        games=run.games,
        player_names={seat: player.name for seat, player in run.seats.items()},
        models={seat: player.record for seat, player in hooked.items()},
        hosted_calls=calls,
        apart_from=[earlier.path.resolve().name for earlier in run.apart_from],
    )


def _call_of(run: PreparedPlay) -> Call:
    name, options = run.game.name, _options(run)
    call = Call(function="play", arguments=[name])
    if not GAMES.is_installed(name):
        call = call.model_copy(update={"flags": None, "notes": [f"Import the game {name} first."]})
    # A hosted player that was passed as an object brings its own.
    sent = {player.name: player.options for player in _hosted(run.seats).values() if player.options}
    options.setdefault("request_options", sent or None)
    # A game may take a key that it never stores. The call then asks for it by name.
    hidden = {name for name, field in type(run.game).model_fields.items() if field.exclude}
    hidden |= secret_settings(run.game)
    hidden |= {name for name, value in run.arguments.items() if _may_be_secret(name, value)}
    return describe_call(call, run.spec, options | {n: object() for n in options if n in hidden})


def _may_be_secret(name: str, value: Any) -> bool:
    return name.endswith(("key", "token", "auth")) or names_secret({name: value})


def _options(run: PreparedRun) -> dict[str, Any]:
    """Those that were given, less what `Manifest.call_to_repeat` adds."""
    given = run.spec.given() | dict(run.arguments)
    return {k: v for k, v in given.items() if k not in ("games", "out", "interventions")}


def _games_at_once(run: PreparedPlay, chunk_size: int) -> int:
    """As many as every local model has the memory for.

    With a smaller `batch_size` a whole chunk still plays, so that replies wait to fill each pass.
    """
    fitting = [games_at_once(cast(HookedPlayer, p).engine, n) for p, n in run.tokens.items()]
    if batch_size := run.spec.batch_size:
        return max(batch_size, min(chunk_size, *fitting) if fitting else 1)
    return min(fitting, default=_GAMES_AT_ONCE_WITHOUT_A_MODEL)


def _as_stored(game_id: int, outcome: Record | Failure) -> Record | Failure:
    if isinstance(outcome, Failure):
        return outcome
    # Through JSON, so that capture sees the record exactly as a later reader will.
    return json.loads(json.dumps({"game_id": game_id, "group_id": game_id, **outcome}))


def _try_hosted_seats(
    run: PreparedRun, trials: Mapping[str, Request], game_ids: Iterable[int]
) -> tuple[list[HostedCall], list[str]]:
    """One trial call for each, before any game is paid for. A finished run needs no server."""
    if (hosted := _hosted(run.seats)) and (run.folder / FILE_NAME).is_file():
        held = read_manifest(run.folder)
        if not held.chunks(run.folder).missing(game_ids):
            return [], []
        _pin_servers(hosted, held)
    calls, notes = [], []
    for seat, player in hosted.items():
        trial = player.try_out(trials.get(seat, Request(seat, _GREETING, Generate())))
        model, provider = trial.served_by
        calls.append(HostedCall(seat=seat, sent=trial.sent, served_by=model, provider=provider))
        notes += trial.notes
    return calls, list(dict.fromkeys(notes))


def _pin_servers(seats: Mapping[str, Player], manifest: Manifest) -> None:
    """Hold each hosted seat to the model and the provider that the run began with."""
    for call in reversed(manifest.hosted_calls):
        if player := _hosted(seats).get(call.seat):
            first = ServedBy(call.served_by, call.provider)
            player.served_by = first.completed_by(player.served_by)


def _hosted(seats: Mapping[str, Player]) -> dict[str, RemotePlayer]:
    return {seat: player for seat, player in seats.items() if isinstance(player, RemotePlayer)}


def _read(run: PreparedReading) -> Run:
    wanted, reader, seat = run.manifest, cast(HookedPlayer, run.reader), run.reader_seats[0]
    if run.spec.kind == "texts" and wanted.player_names[seat] == reader.name:
        wanted.identity.players[seat] = reader.revision
    wanted.call = describe_call(Call(function="read"), run.spec, _options(run) | {"model": reader})
    vectors = _check_lengths(run, reader.model)
    shown = (
        t for record in run.records for _, t in run.game.transcripts_of([record], run.reader_seats)
    )
    if first := next(shown, None):
        wanted.rendered_prompt = reader.model.chat.encode_transcript(first).text
    by_id: dict[int, Any] = {record["game_id"]: record for record in run.records}
    source = _rewriting(run, reader) or (lambda ids: {i: by_id[i] for i in ids})
    manifest = _claim(run, wanted, vectors)
    _pin_servers(run.seats, manifest)
    is_new_to_it = bool(wanted.identity.rewrites) or not wanted.reader_played
    failures = RunFiller(
        run,
        manifest,
        source,
        reader,
        run.spec.batch_size or manifest.chunk_size,
        asks_reader=run.spec.kind == "run" and bool(run.game.spoken_measures) and is_new_to_it,
    ).fill(by_id, "Rewriting and reading" if run.rewriter else "Reading")
    if failures:
        warn(
            f"{len(failures)} games could not be rewritten now, and are not scored. Run the same "
            f"command again to add them. The first failure: {failures[0].reason}"
        )
    read = Run(run.folder)
    for note in read.rewrite_cautions[1:] if run.rewriter else ():
        warn(note)
    return read


def _rewriting(run: PreparedReading, reader: HookedPlayer) -> Source | None:
    """Try the run's rewriter, if it has one, and add it to the manifest."""
    if (rewriter := run.rewriter) is None:
        return None
    wanted, fits = run.manifest, partial(_fits, run, reader.model)
    rewriting = Rewriting(run.game, run.records, rewriter, run.folder, fits)
    if not (run.folder / FILE_NAME).is_file():
        rewriting.try_out()
    if isinstance(rewriter, Paraphraser):
        *_, seat = run.seats
        wanted.player_names[seat] = rewriter.player.name
        if isinstance(rewriter.player, HookedPlayer):
            wanted.models[seat] = rewriter.player.record
        trial, ids = {seat: rewriter.request(_TRIAL_TEXT)}, [r["game_id"] for r in run.records]
        wanted.hosted_calls, notes = _try_hosted_seats(run, trial, ids)
        for note in notes:
            warn(note)
    return rewriting


def _fits(run: PreparedReading, model: HookedModel, record: Record) -> bool:
    try:
        for _, transcript in run.game.transcripts_of([record], run.reader_seats):
            model.require_fit(len(model.chat.encode_transcript(transcript).ids))
    except UsageError:
        return False
    return True


def _check_lengths(run: PreparedReading, model: HookedModel) -> float:
    """Refuse a transcript that is too long, and count about how many vectors a game keeps."""
    vectors, seats = 0, run.reader_seats
    for record in progress("Checking lengths", run.records):
        for _, transcript in run.game.transcripts_of([record], seats):
            written = (*transcript.prompt.thought, *transcript.prompt.reply)
            if transcript.parent is not None and not any(isinstance(p, Span) for p in written):
                vectors += 1  # A side branch that only adds a reply prefix.
                continue
            encoding = model.chat.encode_transcript(transcript)
            spans = encoding.spans if transcript.parent is None else encoding.spans[-1:]
            vectors += sum(len(span.positions) + 1 for span in spans)
            try:
                model.require_fit(len(encoding.ids))
            except UsageError as error:
                key, name = ("line", "Line") if "line" in record else ("game_id", "Game")
                file = f" of {record['file']}" if "file" in record else ""
                raise UsageError(f"{name} {record[key]}{file} is too long. {error}") from None
    return vectors / run.games


def _claim(run: PreparedRun, wanted: Manifest, vectors: float) -> Manifest:
    """Add the reader to the manifest, and start the run or join the stored one.

    The disk must have room for about `vectors` a game at each place that is kept.
    """
    players, vector_bytes = list(dict.fromkeys(run.seats.values())), 0
    wanted.backends = [each.backend_use for each in players if isinstance(each, HookedPlayer)]
    if reader := _reader_of(run):
        wanted.identity.reader = kept = _describe_reader(run, reader.model)
        wanted.reader_name, wanted.reader_model = reader.name, reader.record
        reader.engine.places = kept.places
        width = sum(map(reader.model.support.width, kept.places))
        vector_bytes = width * getattr(torch, kept.dtype).itemsize
    require_same_models(run.folder, wanted, run.game, players, reader)
    require_room(ChunkStore(run.folder, wanted.chunk_size), wanted.games, vectors * vector_bytes)
    return claim(run.folder, wanted)


def _reader_of(run: PreparedRun) -> HookedPlayer | None:
    return cast(HookedPlayer, run.reader) if run.layers else None


def _describe_reader(run: PreparedRun, model: HookedModel) -> Reader:
    """Each component is kept at those of the run's blocks that have it."""
    reader = Reader(
        revision=model.revision, dtype=model.dtype, layers=run.layers, seats=run.reader_seats
    )
    blocks = [layer for layer in run.layers if layer != "embed"]
    for component in (name for name in run.components if name != "residual"):
        if not blocks:
            raise UsageError(f"The layer embed has no {component}. Add a block to `layers`.")
        having, notes = model.support.choose(blocks, component)
        reader.components[component] = [int(layer) for layer in having]
        for note in notes:
            warn(note)
    reader.heads = model.bridge.cfg.n_heads if "head" in run.components else None
    return reader
