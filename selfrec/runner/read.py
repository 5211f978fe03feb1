"""`selfrec.read`: a hooked model reads what others wrote, into an ordinary run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Unpack

from selfrec.core.arguments import checked
from selfrec.core.errors import UsageError, require_range
from selfrec.core.game import Game, Record
from selfrec.core.layers import LayerChoice
from selfrec.core.material import Allowed, Materials, Part
from selfrec.core.messages import Span
from selfrec.core.places import ComponentChoice, choose_components
from selfrec.core.progress import progress
from selfrec.core.recipes import Backend, Quantize
from selfrec.core.requests import NOT_LOCAL
from selfrec.core.spec import RunLike
from selfrec.games.mirror.imported import read_games
from selfrec.games.texts import read_texts
from selfrec.models.engine.backends.plain import rows_at_once
from selfrec.models.loading import Loading
from selfrec.models.model import HookedModel
from selfrec.models.options import ModelLike, TokenizerLike
from selfrec.models.players.local import HookedPlayer
from selfrec.models.torch_state import with_torch_defaults
from selfrec.run import Run, open_run
from selfrec.runner.checks import require_same_models
from selfrec.runner.filling import MAX_GAMES, RunFiller, Shard, begin, make_reader, parse_shard
from selfrec.runner.lobby import Lobby
from selfrec.runner.settings import FileOptions
from selfrec.store.manifest import Identity, Manifest, commits_in


@checked
@with_torch_defaults
def read(
    kind: Literal["run", "games", "texts"],
    source: RunLike,
    *,
    model: ModelLike,
    out: str | Path,
    part: Part | None = None,
    layers: LayerChoice = None,
    components: ComponentChoice = None,
    shard: Shard = None,
    device: str | None = None,
    dtype: str | None = None,
    batch_size: int | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
    adapter: str | Path | None = None,
    tokenizer: TokenizerLike | None = None,
    chat_template: str | Path | None = None,
    quantize: Quantize | None = None,
    backend: Backend = "auto",
    **options: Unpack[FileOptions],
) -> Run:
    """Have a local model read what others wrote, and keep its activations as a run.

    The reader of another model's `run` also answers the game's questions itself.

    Args:
        kind: What `source` is: a stored `run`, a file of Mirror `games`, or a table of `texts`.
        source: The run or the file. Games and texts are CSV, JSON or Parquet. Texts may also be
            Inspect's logs, or a folder.
        model: The reader: whatever `load_model` takes or returns.
        out: The new run's folder. The same call again resumes it.
        part: `train` or `test`: a fixed split, three to one, of the prompts or the games.
        layers: The layers to keep: a list, or text such as `embed,0,10-12`. By default, all.
        components: What to keep beside the residual stream, at the same layers: any of `attention`,
            `mlp` and `head`, or `all`.
        shard: With `I/N`, this process does every Nth chunk of games, from chunk I.
        device: Where the model runs. By default, CUDA if there is one.
        dtype: `float32` (the default), `bfloat16` or `float16`.
        batch_size: Sequences in one pass. By default, as many as free memory allows.
        trust_remote_code: Run the Python code that comes with the model.
        revision: A Hub branch, tag or commit of `model`.
        adapter: The name or folder of a PEFT adapter to put on `model`.
        tokenizer: A name, a folder or a loaded tokenizer, in place of `model`'s own.
        chat_template: A Jinja file, or its text, in place of `model`'s template.
        quantize: `8bit` or `4bit`, through bitsandbytes.
        backend: `auto`, `fast` or `plain`, as for `load_model`.
        self_author: For texts: the author that counts as self.
        prompt_column: For texts: the column of prompts. By default, `prompt`.
        text_column: For texts: the column of replies, or of whole chats. By default, `text`, or
            else `messages`.
        author_column: For texts: the column of authors. By default, `author`.
        author_columns: For texts: a column for each author, in place of a row for each text.
        with_prompt: For texts: with False, each is read as the reply to one neutral prompt.
        group_column: For texts: a column in which rows that are not independent share a value.
        prompts: For games: a TOML file or a mapping, whose entries replace Mirror's prompts.
    """
    kept = choose_components(components)
    parse_shard(shard)
    rows_at_once(batch_size)
    if isinstance(model, str) and model.startswith(NOT_LOCAL):
        raise UsageError(f"{model} has no activations to keep. The reader must be a local model.")
    game, records, manifest = open_source(kind, source, options, part)
    folder = Path(out).expanduser()
    loading = Loading(device, dtype, trust_remote_code, quantize, backend, commits_in(folder))
    lobby = Lobby(type(game), loading, batch_size)
    reader = lobby.player(
        lobby.with_choices(
            model,
            revision=revision,
            adapter=adapter,
            tokenizer=tokenizer,
            chat_template=chat_template,
        )
    )
    if not isinstance(reader, HookedPlayer):
        raise UsageError("The reader must be a local model.")

    before = manifest.identity.reader
    seats = before.seats if before else game.viewers()
    manifest.identity.reader = make_reader(reader, layers, kept, seats)
    manifest.reader_name, manifest.reader_model = reader.name, reader.record
    manifest.backends = [reader.backend_use]
    if kind == "texts" and manifest.player_names[seats[0]] == reader.name:
        manifest.identity.players[seats[0]] = reader.revision
    vectors = _measure(reader.model, game, records, seats)
    shown = (t for record in records for t in game.transcripts(record) if t.seat in seats)
    if first := next(shown, None):
        manifest.rendered_prompt = reader.model.chat.encode_transcript(first).text

    require_same_models(folder, manifest, game, [reader], reader)
    by_id = {record["game_id"]: record for record in records}
    filler = RunFiller(
        folder,
        begin(folder, manifest, reader, vectors),
        game,
        lambda ids, _: {i: by_id[i] for i in ids},
        [reader],
        reader,
        batch_size or manifest.chunk_size,
        questions_reader=kind == "run"
        and bool(game.spoken_measures)
        and not manifest.reader_played,
    )
    filler.fill(by_id, shard, "Reading")
    return Run(folder)


def open_source(
    kind: str, source: RunLike, options: FileOptions, part: Part | None = None
) -> tuple[Game, list[Record], Manifest]:
    if kind == "run":
        if options:
            raise UsageError(f"Reading a run takes no option {min(options)!r}.")
        run = open_run(source)
        if not run.game_ids:
            raise UsageError(f"{run.path} holds no finished game yet. Run its command again.")
        held = run.manifest
        identity = held.identity.model_copy(deep=True)
        manifest = Manifest(identity=identity, games=held.games, player_names=held.player_names)
        manifest.models = held.models
        if part is None:
            return run.game, run.records, manifest
        records = _part_of(run.records, list(run.material.values()), part)
        identity.part_read, manifest.games = part, len(records)
        return run.game, records, manifest
    if kind not in ("games", "texts") or isinstance(source, Run):
        raise UsageError("Read a run from its folder, or games or texts from a file.")
    reader: Any = read_games if kind == "games" else read_texts
    if unknown := [name for name in options if (name == "prompts") != (kind == "games")]:
        raise UsageError(f"Reading {kind} takes no option {min(unknown)!r}.")
    game, records, names = reader(source, **options)
    require_range(f"The number of {kind} in {source}", len(records), 1, MAX_GAMES)
    if part:
        kept = _part_of(records, game.material(records), part)
        records = [record | {"game_id": i} for i, record in enumerate(kept)]
    settings = game.model_dump(mode="json")
    identity = Identity(game=game.name, settings=settings, seed=0, part_read=part, players=names)
    return game, records, Manifest(identity=identity, games=len(records), player_names=names)


def _part_of(records: list[Record], material: Materials, part: Part) -> list[Record]:
    groups = [record["group_id"] for record in records]
    return [records[i] for i in Allowed(part).among(material, groups)]


def _measure(model: HookedModel, game: Game, records: list[Record], seats: Sequence[str]) -> float:
    """Refuse what is too long before any work, and count about how many vectors a game keeps."""
    vectors = 0
    for record in progress("Checking lengths", records):
        for transcript in game.transcripts(record):
            if transcript.seat not in seats:
                continue
            has_text = any(
                isinstance(part, Span)
                for part in (*transcript.prompt.thought, *transcript.prompt.reply)
            )
            if transcript.parent is not None and not has_text:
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
    return vectors / len(records)
