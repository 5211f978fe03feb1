"""Bringing a run folder up to the games asked for, chunk by chunk."""

import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import torch
from tqdm import tqdm

from selfrec.core.errors import UsageError, warn
from selfrec.core.game import Game, Record
from selfrec.core.layers import LayerChoice, choose_layers
from selfrec.core.places import Component
from selfrec.core.progress import progress, step_counter
from selfrec.core.requests import Failure, Player
from selfrec.models.audit import StoredChunk
from selfrec.models.capture import capture
from selfrec.models.players.local import HookedPlayer
from selfrec.reader import transcripts_read
from selfrec.runner.checks import Auditor
from selfrec.runner.driver import calls_of, drive
from selfrec.runner.steering import warn_if_unmatched
from selfrec.store.chunks import ChunkStore, tensor_name
from selfrec.store.manifest import Manifest, Reader, claim
from selfrec.store.space import require_room

DEFAULT_BATCH_SIZE = 32
MAX_GAMES = 1_000_000

Shard = str | tuple[int, int] | None
Source = Callable[[Sequence[int], Callable[[], None]], Mapping[int, Record | Failure]]
"""Gives the records of these game ids, by looking them up, or by playing them with a call after
each step."""


def parse_shard(shard: Shard) -> tuple[int, int]:
    text = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else shard or "0/1"
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip())
    if not match or int(match[1]) >= int(match[2]):
        raise UsageError(f"`shard` takes I/N with I from 0 to N-1, such as 0/4, not {text!r}.")
    return int(match[1]), int(match[2])


def make_reader(
    player: HookedPlayer, layers: LayerChoice, components: Sequence[Component], seats: Iterable[str]
) -> Reader:
    """Have a player keep these components beside its stream, and describe it for the manifest."""
    model = player.model
    chosen = choose_layers(layers, model.layers)
    reader = Reader(revision=model.revision, dtype=model.dtype, layers=chosen, seats=list(seats))
    blocks = [layer for layer in chosen if layer != "embed"]
    for component in (name for name in components if name != "residual"):
        if not blocks:
            raise UsageError(f"The layer embed has no {component}. Add a block to `layers`.")
        having, notes = model.support.choose(blocks, component)
        reader.components[component] = [int(layer) for layer in having]
        for note in notes:
            warn(note)
    reader.heads = model.bridge.cfg.n_heads if "head" in components else None
    player.engine.places = reader.places
    return reader


def begin(folder: Path, wanted: Manifest, reader: HookedPlayer | None, vectors: float) -> Manifest:
    """Claim the folder, if its disk has room for about this many vectors a game at each place."""
    each = 0
    if reader:
        model = reader.model
        each = sum(map(model.support.width, reader.engine.places))
        each *= getattr(torch, model.dtype).itemsize
    require_room(ChunkStore(folder, wanted.chunk_size), wanted.games, vectors * each)
    return claim(folder, wanted)


@dataclass(frozen=True)
class RunFiller:
    folder: Path
    manifest: Manifest
    game: Game
    source: Source
    players: Sequence[Player]
    reader: HookedPlayer | None
    batch_size: int
    questions_reader: bool = False
    """Whether the games' spoken answers are another model's, so that the reader gives its own."""
    auditor: Auditor = field(default_factory=Auditor)

    def fill(self, game_ids: Iterable[int], shard: Shard, description: str) -> list[Failure]:
        size = self.manifest.chunk_size
        store = self.manifest.chunks(self.folder)
        index, count = parse_shard(shard)
        chunks = store.missing(i for i in game_ids if i // size % count == index)
        # Whole chunks first, so that a few games that always fail cannot hold up the rest.
        chunks.sort(key=len, reverse=True)
        at_once = max(1, self.batch_size // size)
        failures: list[Failure] = []
        with progress(description, total=sum(map(len, chunks))) as bar:
            for start in range(0, len(chunks), at_once):
                if start == at_once:  # The size of a game can now be measured.
                    require_room(store, self.manifest.games)
                group = chunks[start : start + at_once]
                failed = self._store(store, group, bar)
                failures += failed
                if len(failed) == sum(map(len, group)):
                    raise UsageError(
                        f"Every game of a batch failed, so we stopped. {failed[0].reason}\n"
                        "Finished games are kept. Run the same command again to resume."
                    )
        return failures

    def _store(self, store: ChunkStore, chunks: list[list[int]], bar: tqdm) -> list[Failure]:
        for player in self.players:
            player.forget()
        ids = [i for chunk in chunks for i in chunk]
        outcomes: dict[int, Record | Failure] = {}
        for start in range(0, len(ids), self.batch_size):
            batch = ids[start : start + self.batch_size]
            outcomes |= self.source(batch, step_counter(bar))
            bar.update(len(batch))
        for chunk in chunks:
            done = {i: r for i in chunk if not isinstance(r := outcomes[i], Failure)}
            while done and not self._commit(store, list(done.values())):
                # Another process got there first, but perhaps with only some of these games.
                done = {i: done[i] for ids in store.missing(done) for i in ids}
            for i in (i for i in chunk if not isinstance(outcomes[i], Failure)):
                shutil.rmtree(calls_of(self.folder, i), ignore_errors=True)
        return [outcome for outcome in outcomes.values() if isinstance(outcome, Failure)]

    def _commit(self, store: ChunkStore, records: list[Record]) -> bool:
        if self.reader is None:
            return store.commit(records, self.auditor.check(self.players, None, None), {})
        answers = self._answers(self.reader, records) if self.questions_reader else []
        readings = transcripts_read(self.manifest, self.game, records)
        if not self.manifest.identity.interventions:  # `play` warns of those itself.
            warn_if_unmatched(transcript for _, transcript in readings)
        kept = capture(self.reader, readings)
        stored = StoredChunk(readings, kept.transcripts, kept.sites, kept.activations)
        audit = self.auditor.check(self.players, self.reader, stored)
        tensors = {tensor_name("sites", place): rows for place, rows in kept.activations.items()}
        tensors |= {tensor_name("isolated", place): rows for place, rows in kept.isolated.items()}
        tables = {"sites": kept.sites, "transcripts": kept.transcripts, **audit}
        return store.commit(records, tables, tensors, answers)

    def _answers(self, reader: HookedPlayer, records: list[Record]) -> list[Record]:
        asking = {record["game_id"]: self.game.question(record) for record in records}
        given = drive(asking, dict.fromkeys(self.game.viewers(), reader))
        return [cast(Record, given[game_id]) for game_id in asking]  # A local call cannot fail.
