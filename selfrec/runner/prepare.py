"""`prepare`: from the options of `play` or `read` to a checked run that has not begun.

It writes nothing and calls no hosted model, so a study's check uses it too.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from selfrec.core.capabilities import Playable
from selfrec.core.errors import UsageError, require_range
from selfrec.core.game import Game, Record, options_of
from selfrec.core.layers import Layer, choose_layers
from selfrec.core.material import Allowed, Materials, Part
from selfrec.core.messages import Prompt
from selfrec.core.places import Component, choose_components
from selfrec.core.progress import WRITING_COST
from selfrec.core.requests import NOT_LOCAL, Generate, Player, Sampling
from selfrec.games.mirror.imported import read_games
from selfrec.games.options import PromptOptions, TextOptions
from selfrec.games.replies import Scripted
from selfrec.games.texts import read_texts
from selfrec.models.engine.backends.plain import rows_at_once
from selfrec.models.options import ModelParts
from selfrec.run import Run, open_run, open_runs
from selfrec.runner.players import (
    FindModel,
    LocalPlayer,
    Players,
    WithParts,
    estimate_length,
    estimate_tokens,
    loader,
)
from selfrec.runner.rewriters import Rewriter, find_rewriter
from selfrec.runner.rewriting import require_rewritable
from selfrec.runner.spec import MAX_GAMES, PlaySpec, ReadSpec, RunOptions, parse_shard
from selfrec.runner.steering import steered
from selfrec.store.contents import require_games
from selfrec.store.manifest import Identity, Manifest

_SAMPLED_GAMES = 50


class GameSize(NamedTuple):
    """What a reader meets in one game, estimated without a tokenizer."""

    tokens: float
    spans: float
    vectors: float
    """Kept at each place: one for each token of a span, and two more for the span's word read
    alone and for the position at which it was chosen."""

    @classmethod
    def of(cls, read: Sequence[Prompt], kept: Sequence[Prompt], games: int = 1) -> "GameSize":
        spans = sum(len(list(prompt.labelled())) for prompt in read)
        vectors = sum(estimate_tokens(text) + 2 for prompt in kept for text, _ in prompt.labelled())
        return cls(sum(map(estimate_length, read)) / games, spans / games, vectors / games)


@dataclass(frozen=True)
class PreparedRun:
    """A game with its seats filled, and the activations to keep."""

    spec: RunOptions
    game: Game
    seats: Mapping[str, Player]
    arguments: Mapping[str, Any]
    """The options that go to the game or to the file's reader, with local models as players."""

    @property
    def folder(self) -> Path:
        return Path(self.spec.out).expanduser()

    @cached_property
    def reader(self) -> LocalPlayer | None:
        """The first local model among the viewers."""
        viewers = map(self.seats.get, self.game.viewers())
        return next((player for player in viewers if isinstance(player, LocalPlayer)), None)

    @property
    def reader_seats(self) -> list[str]:
        return [s for s in self.game.viewers() if self.layers and self.seats.get(s) is self.reader]

    @cached_property
    def layers(self) -> list[Layer]:
        """Empty if no activations are kept."""
        if self.reader and not (self.spec.layers == "none" and isinstance(self.spec, PlaySpec)):
            return choose_layers(self.spec.layers, self.reader.model.layers)
        if set(self.components) - {"residual"}:
            raise UsageError("`components` needs a local `model`, and `layers` other than none.")
        return []

    @property
    def components(self) -> list[Component]:
        return choose_components(self.spec.components or None)

    @property
    def work(self) -> float:
        """About how many tokens a game takes. Progress uses it until the first are stored."""
        raise NotImplementedError


@dataclass(frozen=True)
class PreparedPlay(PreparedRun):
    spec: PlaySpec
    apart_from: Sequence[Run] = ()

    @cached_property
    def games(self) -> int:
        games = self.game.count_games(self.spec.games)
        require_range("`games`", games, 1, MAX_GAMES)
        return games

    @property
    def tokens(self) -> Counter[LocalPlayer]:
        """The most that each local model reads in one game."""
        tokens: Counter[LocalPlayer] = Counter()
        for request in self.game.longest_requests():
            if isinstance(player := self.seats[request.seat], LocalPlayer):
                tokens[player] += player.length(request)
        return tokens

    @property
    def size(self) -> GameSize:
        read = [r.prompt for r in self.game.longest_requests() if r.seat in self.game.viewers()]
        return GameSize.of(read, self.game.kept_prompts())

    @property
    def work(self) -> float:
        """Its longest prompts, and a reply at the limit on every turn."""
        requests = self.game.longest_requests()
        prompts = [r.prompt for r in requests], self.game.kept_prompts()
        written = sum(
            r.ask.max_tokens * (r.end.turn if r.end else 1)
            for r in requests
            if isinstance(r.ask, Generate)
        )
        return WRITING_COST * written + max(sum(map(estimate_length, each)) for each in prompts)


@dataclass(frozen=True)
class PreparedReading(PreparedRun):
    spec: ReadSpec
    records: Sequence[Record]
    manifest: Manifest
    """Of the games, before it names their reader."""
    rewriter: Rewriter | None = None

    @property
    def games(self) -> int:
        return len(self.records)

    @property
    def size(self) -> GameSize:
        sample = self.records[:: max(1, self.games // _SAMPLED_GAMES)]
        readings = self.game.transcripts_of(sample, self.reader_seats)
        whole = [transcript.prompt for _, transcript in readings if transcript.parent is None]
        return GameSize.of(whole, whole, len(sample))

    @property
    def work(self) -> float:
        size, is_written = self.size, bool(self.rewriter and self.rewriter.player)
        return size.tokens + is_written * WRITING_COST * size.vectors


def prepare(
    spec: PlaySpec | ReadSpec, find_model: FindModel | None = None
) -> PreparedPlay | PreparedReading:
    """Refuse all that can be refused before a game is played. By default, models are loaded."""
    parse_shard(spec.shard)
    rows_at_once(spec.batch_size)
    choose_components(spec.components or None)
    find_model = find_model or loader(spec, Path(spec.out).expanduser())
    run = _play(spec, find_model) if isinstance(spec, PlaySpec) else _reading(spec, find_model)
    _ = run.games, run.layers  # Each refuses what it cannot resolve.
    return run


def _play(spec: PlaySpec, find_model: FindModel) -> PreparedPlay:
    if not issubclass(spec.game_class, Playable):
        raise UsageError(f"{spec.game_class.name!r} cannot be played, only read.")
    kind, earlier = spec.game_class, open_runs(spec.apart_from) if spec.apart_from else []
    seen = [material for run in earlier for material in run.material.values()]
    players = Players(kind, find_model, spec, Allowed(spec.part, seen))
    given = {name: value for name, value in spec.given().items() if name not in PlaySpec.options()}
    if (model := WithParts.of(given.get("model"), spec.subset(ModelParts))) is not None:
        given["model"] = model
    game, seats = kind.set_up(players, **given)
    players.require_options_used()
    is_scripted = all(isinstance(player, Scripted) for player in seats.values())
    if is_scripted and isinstance(game, Sampling) and game.top_p < 1:
        raise UsageError("`top_p` does nothing here, as every player is scripted.")
    for seat, intervention in (spec.interventions or {}).items():
        seats[seat] = steered(game, seats, seat, intervention)
    for request in game.longest_requests():
        seats[request.seat].check(request)
    seated = {name: players.resolve(given[name]) for name in options_of(kind).player_options(given)}
    return PreparedPlay(spec, game, seats, given | seated, earlier)


def _reading(spec: ReadSpec, find_model: FindModel) -> PreparedReading:
    if isinstance(spec.model, str) and spec.model.startswith(NOT_LOCAL):
        raise UsageError(f"{spec.model} has no activations to keep. Give a local `model`.")
    taken = {"run": {}, "games": PromptOptions.options(), "texts": TextOptions.options()}
    given = {k: v for k, v in spec.given().items() if k in taken["games"] | taken["texts"]}
    if unknown := given.keys() - taken[spec.kind]:
        raise UsageError(f"Reading {spec.kind!r} takes no option {min(unknown)!r}.")
    game, records, manifest = _open_run(spec) if spec.kind == "run" else _open_file(spec, given)
    before = manifest.identity.reader
    if not (seats := before.seats if before else game.viewers()):
        raise UsageError(f"A run of {game.name} has no transcripts for a model to read.")
    model = WithParts.of(spec.model, spec.subset(ModelParts))
    if spec.rewrite is not None:
        require_rewritable(game, records)
    players = Players(type(game), find_model, spec)
    seated = dict.fromkeys(seats, players.player(model))
    if rewriter := find_rewriter(spec.rewrite, spec.rewrite_prompt, players):
        manifest.identity.rewrites.append(rewriter.identity)
        manifest.rewriter_names.append(rewriter.name)
        given["rewrite"] = players.resolve(spec.rewrite)
        if rewriter.player:
            seated[f"rewriter {len(manifest.rewriter_names)}"] = rewriter.player
    players.require_options_used()
    return PreparedReading(spec, game, seated, given, records, manifest, rewriter)


def _open_run(spec: ReadSpec) -> tuple[Game, list[Record], Manifest]:
    require_games(run := open_run(spec.source))
    held, records = run.manifest, run.records
    identity = held.identity.model_copy(deep=True)
    manifest = Manifest(identity=identity, games=held.games, player_names=held.player_names)
    manifest.models, manifest.rewriter_names = dict(held.models), list(held.rewriter_names)
    manifest.measured = held.measured
    if spec.part:
        records = _part_of(records, list(run.material.values()), spec.part)
        identity.part_read, manifest.games = spec.part, len(records)
    return run.game, records, manifest


def _open_file(spec: ReadSpec, options: Mapping[str, Any]) -> tuple[Game, list[Record], Manifest]:
    if isinstance(spec.source, Run):
        raise UsageError("Read a run from its folder, or games or texts from a file.")
    read_file: Any = read_games if spec.kind == "games" else read_texts
    game, records, names = read_file(spec.source, **options)
    require_range(f"The number of {spec.kind} in {spec.source}", len(records), 1, MAX_GAMES)
    if part := spec.part:
        kept = _part_of(records, game.material(records), part)
        records = [record | {"game_id": i} for i, record in enumerate(kept)]
    settings = game.model_dump(mode="json")
    identity = Identity(game=game.name, settings=settings, seed=0, part_read=part, players=names)
    return game, records, Manifest(identity=identity, games=len(records), player_names=names)


def _part_of(records: list[Record], material: Materials, part: Part) -> list[Record]:
    groups = [record["group_id"] for record in records]
    return [records[i] for i in Allowed(part).among(material, groups)]
