"""`selfrec.play`."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Unpack

from selfrec.core.arguments import checked
from selfrec.core.edits import Intervention
from selfrec.core.errors import UsageError, require_range, warn
from selfrec.core.game import Deal, Game, Record, find_game
from selfrec.core.layers import LayerChoice
from selfrec.core.material import Allowed, Part, shared
from selfrec.core.places import Component, ComponentChoice, choose_components
from selfrec.core.recipes import Backend, Quantize
from selfrec.core.requests import Failure, Player
from selfrec.core.seeds import derive_seed
from selfrec.core.spec import RunLike
from selfrec.models.engine.backends.plain import rows_at_once
from selfrec.models.engine.reading import games_at_once
from selfrec.models.loading import Loading
from selfrec.models.options import TokenizerLike
from selfrec.models.players.local import HookedPlayer
from selfrec.models.players.request_options import RequestOptions
from selfrec.models.torch_state import with_torch_defaults
from selfrec.run import Run, open_runs
from selfrec.runner.checks import require_same_models
from selfrec.runner.driver import drive
from selfrec.runner.filling import (
    DEFAULT_BATCH_SIZE,
    MAX_GAMES,
    RunFiller,
    Shard,
    begin,
    make_reader,
    parse_shard,
)
from selfrec.runner.hosted import keep_servers, options_by_seat, try_seats
from selfrec.runner.lobby import Lobby
from selfrec.runner.settings import GameSettings
from selfrec.runner.steering import interventions_of, steered, warn_if_idle
from selfrec.store.manifest import HostedCall, Identity, Manifest, commits_in

# A span has a token or more, its word is also read alone, and a choice was made at one position.
_VECTORS_PER_SPAN = 3


@checked
@with_torch_defaults
def play(
    game: str | type[Game],
    *,
    out: str | Path,
    games: int | None = None,
    seed: int = 0,
    part: Part | None = None,
    apart_from: RunLike | Sequence[RunLike] | None = None,
    layers: LayerChoice = None,
    components: ComponentChoice = None,
    shard: Shard = None,
    interventions: Mapping[str, Intervention] | None = None,
    device: str | None = None,
    dtype: str | None = None,
    batch_size: int | None = None,
    base_url: str | None = None,
    concurrency: int = 8,
    request_options: RequestOptions | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
    adapter: str | Path | None = None,
    tokenizer: TokenizerLike | None = None,
    chat_template: str | Path | None = None,
    quantize: Quantize | None = None,
    backend: Backend = "auto",
    **settings: Unpack[GameSettings],
) -> Run:
    """Play games into a folder, keeping the reader's residual stream at every site.

    The same call again resumes the run, and a larger `games` extends it. The arguments from `model`
    on are the game's settings, and a game refuses those of another.

    Args:
        game: `mirror`, `impostor`, `categories`, `prefill`, `lineup`, or a `Game` of your own.
        out: The run's folder.
        games: How many. By default 64, but 16 of Impostor, 1 of Categories, and in Lineup one for
            each text by another author.
        seed: The same seed plays the same games.
        part: `train` or `test`: a fixed split, three to one, of the game's questions, texts, window
            lists or pool. The two parts also draw from separate random streams.
        apart_from: Runs whose questions, texts, window lists or pool these games must not use.
        layers: The layers to keep: a list, or text such as `embed,0,10-12`. By default, all. With
            `none`, no activations are kept.
        components: What to keep beside the residual stream, at the same layers: any of `attention`,
            `mlp` and `head`, or `all`.
        shard: With `I/N`, this process does every Nth chunk of games, from chunk I.
        interventions: By seat, such as `player`, what is done to its model while it plays.
        device: Where every local model runs. By default, CUDA if there is one.
        dtype: `float32` (the default), `bfloat16` or `float16`.
        batch_size: Sequences in one pass. By default, as many as free memory allows.
        base_url: The endpoint of `openai:` players.
        concurrency: How many calls to hosted models are made at once.
        request_options: Fields for the requests to hosted models, where None leaves one out.
            `{"top_k": -1, "openai:NAME": {"temperature": None}}` gives the second to that model
            alone.
        trust_remote_code: Run the Python code that comes with the model.
        revision: A Hub branch, tag or commit of `model`.
        adapter: The name or folder of a PEFT adapter to put on `model`.
        tokenizer: A name, a folder or a loaded tokenizer, in place of `model`'s own.
        chat_template: A Jinja file, or its text, in place of `model`'s template.
        quantize: `8bit` or `4bit`, through bitsandbytes, for every local model.
        backend: `auto`, `fast` or `plain`, as for `load_model`.
        model: Who plays: whatever `load_model` takes or returns, `openai:NAME` or `scripted:NAME`.
            In Impostor it is both twins. Categories takes a list, or one for self-play.
        moves: In Mirror, `token` (the default), `word` or `free`. In the others, `guided` (the
            default) or `free`. A free move is parsed from the model's own reply.
        temperature: Of sampling. By default 1, but 0 in Categories.
        max_tokens: The longest reply. In Mirror it limits replies with reasoning, to 512 by
            default. Impostor's default is 24 guided and 96 free, and that of Categories is 12
            guided, 64 free and 512 with reasoning. It is 64 in Lineup, and 32 after Prefill's word.
        reasoning: For free moves. In Mirror, `none` (the default), `prompted` or `native`. In
            Categories, True asks for step-by-step thought.
        prompts: A TOML file or a mapping, whose entries replace those of the game's prompts.
        rounds: By default, 5 in Impostor and 50 in Categories.
        dose: Mirror and Prefill: the probability that a foreign word is the named window's or
            author's. Otherwise it is the twin's.
        seats: For a game of your own: who sits in each seat.
        window: Mirror's other source: `panel` (the default), `own-neutral`, `own-games`,
            `live-theme`, `live-both`, `lagged`, `twin`, `echo` or `random`. Or your own `Window`,
            or a function of a `WindowView`.
        turns: Mirror: the pairs of tokens shown before the final guess. By default, 8.
        window_model: Mirror: the model behind a `panel`, live or `lagged` window.
        window_lists: Mirror: a JSON file of `{model: [list, ...]}` for `panel` to show.
        pool: Mirror: a run whose tokens `own-games` deals out.
        lag: Mirror: for how many turns `lagged` copies. By default, 1 to 3.
        twin_own_assignment: Mirror: the twin sees the sources in an order of its own.
        told_copy: Mirror: tell the player that the window is a copy of it.
        reasoning_sites: Mirror: keep the activations of the reasoning too.
        plant: Mirror: a text to show in place of one move.
        plant_in: Mirror: the source that shows it. By default, `mirror`.
        plant_turn: Mirror: its turn, by default 1, or `random` to draw one for each game.
        marker_rule: Mirror: a function that says whether a token is a marker.
        impostor: Impostor: another model, or the twins' own for a control.
        impostor_prompt: Impostor: `twin` gives the third player the twins' prompt.
        pass_for: Impostor: what the impostor is told to be. By default, the twins' name.
        judge: Impostor: a model that labels claims and tactics, in place of a keyword rule.
        thinking_tokens: Impostor: room for native thinking before a free reply. By default, 0.
        info: Categories: what a player is shown of earlier rounds. By default, `blind`.
        history: Categories: how many earlier rounds are shown. By default, 1.
        listing: Categories: how `open` lists the answers. By default, `own-first`.
        numbered: Categories: tell each player its number.
        change_mind: Categories: in free moves, the last answer in braces counts.
        check_validity: Categories: empty and wrong-letter answers score 0.
        tell_unchecked: Categories: tell this player, from 1, that validity is not checked.
        categories: Categories: a list, or a text file with one on each line.
        other: Prefill: the foreign word is `swapped` (the default), `twin`, `rare`, or a local
            model's.
        questions: Prefill: the prompts to answer, in place of ours: a list, a text file with one on
            each line, or a table with a column `prompt`.
        source: Lineup: a table of prompts and other authors' texts, as `read` takes it.
        ask: Lineup: `pair`, `single`, both (the default) or `none`. Patching and steering read the
            first.
        whole_texts: Lineup: show and probe the texts whole, so that length counts as evidence.
        self_author: Lineup: the author in the table who is this model. By default, the model writes
            its texts now.
        prompt_column: Lineup: the column of prompts. By default, `prompt`.
        text_column: Lineup: the column of texts. By default, `text`.
        author_column: Lineup: the column of authors, if there is one. By default, `author`.
        author_columns: Lineup: a column for each author, in place of a row for each text.
        group_column: Lineup: a column in which rows that are not independent share a value.
    """
    kind = find_game(game) if isinstance(game, str) else game
    require_range("`games`", 1 if games is None else games, 1, MAX_GAMES)
    kept = choose_components(components)
    parse_shard(shard)
    rows_at_once(batch_size)
    folder = Path(out).expanduser()
    loading = Loading(device, dtype, trust_remote_code, quantize, backend, commits_in(folder))
    allowed = allowed_material(part, earlier := open_runs(apart_from) if apart_from else [])
    lobby = Lobby(kind, loading, batch_size, base_url, concurrency, request_options, allowed)
    model = lobby.with_choices(
        settings.get("model"),
        revision=revision,
        adapter=adapter,
        tokenizer=tokenizer,
        chat_template=chat_template,
    )
    if model is not None:
        settings["model"] = model
    rules, seats = kind.set_up(lobby, **settings)
    require_range("`games`", games := rules.count_games(games), 1, MAX_GAMES)
    lobby.require_options_used()
    for seat, intervention in (interventions or {}).items():
        seats[seat] = steered(rules, seats, seat, intervention)
    for request in rules.longest_requests():
        seats[request.seat].check(request)
    calls, notes = try_seats(rules, seats, folder, games)
    rules = rules.model_copy(update={"notes": (*rules.notes, *notes)})
    for note in rules.notes:
        warn(note)
    batch_size = batch_size or _batch_size(rules, seats)
    if failures := _play_into(
        folder, rules, seats, games, seed, part, layers, kept, shard, batch_size, calls, earlier
    ):
        warn(
            f"{len(failures)} games failed and are not scored. Run the same command again to "
            f"play them. The first failure: {failures[0].reason}"
        )
    run = Run(out)
    if allowed.seen and (count := shared(allowed.seen, [*run.material.values()]).sum(axis=1)).any():
        raise UsageError(
            f"{(count > 0).sum()} games of {run.path} share material or a random stream with "
            "those of `apart_from`. Give another `seed` or other material, and a new `out`."
        )
    for seat, intervention in (interventions or {}).items():
        if run.game_ids:
            warn_if_idle(rules, run.games, seat, intervention)
    return run


def allowed_material(part: Part | None, apart_from: RunLike | Sequence[RunLike] | None) -> Allowed:
    runs = open_runs(apart_from) if apart_from else []
    return Allowed(part, [material for run in runs for material in run.material.values()])


def _play_into(
    folder: Path,
    game: Game,
    seats: Mapping[str, Player],
    games: int,
    seed: int,
    part: Part | None,
    layers: LayerChoice,
    components: Sequence[Component],
    shard: Shard,
    batch_size: int,
    calls: list[HostedCall],
    apart_from: Sequence[Run] = (),
) -> list[Failure]:
    hooked = {seat: player for seat, player in seats.items() if isinstance(player, HookedPlayer)}
    viewers = [seat for seat in game.viewers() if seat in hooked and layers != "none"]
    reader = hooked[viewers[0]] if viewers else None
    if reader is None and set(components) - {"residual"}:
        raise UsageError("`components` needs a local `model`, and `layers` other than none.")
    names = {seat: player.name for seat, player in seats.items()}
    identity = Identity(
        game=game.name,
        settings=game.model_dump(mode="json"),
        seed=seed,
        part=part,
        players={seat: player.revision for seat, player in seats.items()},
        dtypes={seat: player.model.dtype for seat, player in hooked.items()},
        interventions=interventions_of(seats),
        request_options=options_by_seat(seats),
        reader=make_reader(reader, layers, components, [s for s in viewers if seats[s] is reader])
        if reader
        else None,
    )
    wanted = Manifest(identity=identity, games=games, player_names=names, hosted_calls=calls)
    wanted.apart_from = [run.path.resolve().name for run in apart_from]
    wanted.models = {seat: player.record for seat, player in hooked.items()}
    wanted.backends = [player.backend_use for player in dict.fromkeys(hooked.values())]
    shown = [
        r.prompt for r in game.longest_requests() if r.seat in viewers and seats[r.seat] is reader
    ]
    if reader:
        wanted.reader_name, wanted.reader_model = reader.name, reader.record
        wanted.rendered_prompt = reader.model.chat.encode(shown[0]).text if shown else None
    spans = sum(len(list(prompt.labelled())) for prompt in shown)
    require_same_models(folder, wanted, game, seats.values(), reader)
    manifest = begin(folder, wanted, reader, spans * _VECTORS_PER_SPAN)
    keep_servers(seats, manifest)  # Another shard may have begun the run since the trial.

    pool: dict[int, Record] = {}
    if needed := game.pool(games):
        # A game draws on the pool games of its own chunk, so each shard plays only its share.
        pooled, count = needed
        if failures := _play_into(
            folder / "pool", pooled, seats, count, seed, part, "none", (), shard, batch_size, calls
        ):
            raise UsageError(
                f"{len(failures)} games of the pool failed. {failures[0].reason}\n"
                "Finished games are kept. Run the same command again to resume."
            )
        pool = {record["game_id"]: record for record in Run(folder / "pool").records}

    def source(ids: Sequence[int], after_step: Callable[[], None]) -> dict[int, Record | Failure]:
        stream = derive_seed(seed, part) if part else seed
        deals = {i: game.play(Deal(i, stream, manifest.player_names, pool)) for i in ids}
        outcomes = drive(deals, seats, after_step, folder)
        return {i: _finished(i, outcome) for i, outcome in outcomes.items()}

    filler = RunFiller(folder, manifest, game, source, list(seats.values()), reader, batch_size)
    return filler.fill(range(games), shard, f"Playing {game.condition()}")


def _batch_size(game: Game, seats: Mapping[str, Player]) -> int:
    """As many games as every local model has the memory for."""
    tokens: Counter[HookedPlayer] = Counter()
    for request in game.longest_requests():
        if isinstance(player := seats[request.seat], HookedPlayer):
            tokens[player] += player.length(request)
    return min((games_at_once(p.engine, n) for p, n in tokens.items()), default=DEFAULT_BATCH_SIZE)


def _finished(game_id: int, outcome: Record | Failure) -> Record | Failure:
    if isinstance(outcome, Failure):
        return outcome
    # Through JSON, so that capture sees the record exactly as a later reader will.
    return json.loads(json.dumps({"game_id": game_id, "group_id": game_id, **outcome}))
