"""From a plan's settings to its runs: `prepare`, with models that are found but not loaded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from selfrec.core.errors import UsageError
from selfrec.core.game import Game, find_game
from selfrec.core.layers import Layer
from selfrec.core.material import group
from selfrec.core.places import Component
from selfrec.core.requests import NOT_LOCAL
from selfrec.core.seeds import digest
from selfrec.core.spec import Spec, flag_of
from selfrec.models.loading import Loading
from selfrec.models.options import HostedOptions, LoadingOptions, ModelParts
from selfrec.models.players.request_options import deciding
from selfrec.run import open_run
from selfrec.runner.calls import secret_settings
from selfrec.runner.players import Players, UnloadedPlayer, leaves, map_leaves
from selfrec.runner.prepare import GameSize, PreparedPlay, PreparedReading, PreparedRun, prepare
from selfrec.runner.rewriters import find_rewriter
from selfrec.runner.rewriting import require_rewritable
from selfrec.runner.spec import PlaySpec, ReadSpec, RunOptions, spec_of_game
from selfrec.studies.catalogue import Catalogue, Model
from selfrec.studies.tables import Table, did_you_mean, only, require_known, without

S = TypeVar("S", bound=RunOptions)

PARTS = tuple(ModelParts.model_fields)
_LOADING = tuple(LoadingOptions.model_fields)
_OF_A_REWRITE = ("rewrite", "rewrite_prompt", *HostedOptions.model_fields)
FURTHER_READINGS = ("readers", "rewrites")
"""The keys of a plan that add runs, and are no options of `play` or `read`."""
_NOT_IN_A_PLAN = {
    "out": "The study names each run's folder.",
    "shard": "Give it to the study itself.",
    "trust_remote_code": "A plan may come from anyone, so give it to the study itself.",
}


class Arm(BaseModel):
    """A run's part in a plan that teaches."""

    name: str
    """`before`, `after`, `placebo` or `peer`; or `lessons` or `checkpoint`."""
    before: str = ""
    """The key of the base model's run in the same condition."""
    by: str = ""
    """The key of the step that taught its model."""
    step: int = 0
    """How many steps of training that model has had."""

    @property
    def is_aside(self) -> bool:
        """Nothing is tested in it, so it is in no family of verdicts."""
        return self.name in ("lessons", "checkpoint")


@dataclass(frozen=True)
class GameSetUp:
    """What runs share if they differ only in their seed, length or reader."""

    game: Game
    identity: str
    arguments: Table
    """Those of the game or the file, with a `Model` in the place of each local one."""
    tokens: Mapping[Model, float]
    """About how many each local model reads in one game."""
    size: GameSize
    groups: Sequence[int] | None = None
    """The group of each record of a file."""
    rewrites: Sequence[Any] = ()
    """All that decides the rewrite of its texts, if this run makes one."""


@dataclass(frozen=True)
class RunPlan:
    """One call of `play` or `read`."""

    function: str
    setting: GameSetUp
    options: Table
    """The function's own arguments."""
    games: int
    reader: Model | None
    layers: Sequence[Layer]
    components: Sequence[Component]
    source: "RunPlan | None" = None
    """The run that it reads again."""
    arm: Arm | None = None

    @property
    def is_aside(self) -> bool:
        return bool(self.arm and self.arm.is_aside)

    @property
    def is_rewrite(self) -> bool:
        """Whether it is its source with the texts rewritten."""
        return bool(self.source and self.setting.rewrites)

    @property
    def with_sources(self) -> list["RunPlan"]:
        """It, the run that it reads again, and so on back to the games."""
        return [self, *(self.source.with_sources if self.source else ())]

    @cached_property
    def lineage(self) -> str:
        """A digest of all that decides its games, apart from how many there are."""
        origin = self.source.key if self.source else self.setting.identity
        kept = [self.reader.identity, self.layers, self.components] if self.reader else None
        part = filter(None, [self.options.get("part")])
        return digest([origin, self.options.get("seed", 0), kept, *part, *self.setting.rewrites])

    @cached_property
    def key(self) -> str:
        return digest([self.lineage, self.games])

    @cached_property
    def groups(self) -> int:
        held = self.setting.groups
        return len(set(held)) if held else self.setting.game.independent_groups(self.games)

    @property
    def players(self) -> list[Model]:
        """The local models that play, or that rewrite."""
        return leaves(self.setting.arguments, Model)

    def arguments(self, load: Callable[[Model], Any]) -> Table:
        """Those of its call, apart from folders. `load` has applied the options of loading."""
        options = without(self.options, (*_LOADING, *PARTS))
        options |= {"model": self.reader} if self.function == "read" else {}
        return map_leaves(options | self.setting.arguments, load, Model)


class RunPlanner:
    """Checks and sizes runs. `overrides`, such as the device, replace what the plan says."""

    def __init__(self, catalogue: Catalogue, overrides: Table) -> None:
        self.catalogue, self.overrides = catalogue, overrides
        self._prepared: dict[str, tuple[Any, GameSetUp]] = {}

    def play(self, settings: Table) -> RunPlan:
        kind = game_of(settings)
        spec = self._spec(spec_of_game(kind), without(settings, ["game"]))
        first, setting = self._prepare(spec, ignoring=("games", "seed", "layers", "components"))
        run = replace(first, spec=spec)
        options = _given(spec, PlaySpec) | {"game": kind.name, "games": run.games}
        return _planned("play", run, setting, options, run.games)

    def read(self, settings: Table, offered: Table) -> RunPlan:
        """`offered` is the table [play], which may describe the reader."""
        inherited = only(offered, ("model", *RunOptions.model_fields))
        spec = self._spec(ReadSpec, {"kind": "texts", **inherited, **settings})
        first, setting = self._prepare(spec, ignoring=("model", "layers", "components"))
        options = _given(spec, RunOptions) | _given(spec, HostedOptions)
        options |= {"kind": spec.kind, "source": spec.source}
        if spec.rewrite is not None:
            setting = self._with_rewrite(setting, spec, options)
        return self._reading("model", spec.model, setting, options, first.games)

    def read_again(self, run: RunPlan, key: str, reader: Any) -> RunPlan:
        """The games of `run`, read by the model that the plan names under `key`."""
        setting, options = replace(run.setting, arguments={}, rewrites=()), _for_reading(run)
        return replace(self._reading(key, reader, setting, options, run.games), source=run)

    def rewritten(self, run: RunPlan, rewrite: Any) -> RunPlan:
        """The games of `run` as its own reader reads them, after one of a plan's `rewrites`."""
        own = rewrite if isinstance(rewrite, dict) else {"rewrite": rewrite}
        require_known(own, _OF_A_REWRITE)
        if not (run.reader and isinstance(own.get("rewrite"), str)):
            raise UsageError(
                "Each of `rewrites` is normalise, a model, or a table with a `rewrite`. They need "
                "a local `model`, and `layers` other than none."
            )
        require_rewritable(run.setting.game)
        server = only(run.options, ("base_url", "concurrency"))
        unused = {"kind": "run", "source": Path(), "model": run.reader.name}
        spec = self._spec(ReadSpec, server | own | unused)
        options = _for_reading(run) | _given(spec, HostedOptions)
        setting = self._with_rewrite(replace(run.setting, arguments={}), spec, options)
        return replace(run, function="read", setting=setting, options=options, source=run, arm=None)

    def _with_rewrite(self, setting: GameSetUp, spec: ReadSpec, options: Table) -> GameSetUp:
        def find_model(name: Any) -> UnloadedPlayer:
            self.local("rewrites", name, options)  # The bundle rewrites the plan's paths by key.
            return UnloadedPlayer(self.local("rewrite", name, options))

        players = Players(type(setting.game), find_model, spec)
        rewriter: Any = find_rewriter(spec.rewrite, spec.rewrite_prompt, players)
        players.require_options_used()
        given = {"rewrite": players.resolve(spec.rewrite), "rewrite_prompt": spec.rewrite_prompt}
        given = map_leaves(given, lambda player: player.model, UnloadedPlayer)
        rewrites = [rewriter.identity, *(model.identity for model in leaves(given, Model))]
        return replace(setting, arguments=setting.arguments | given, rewrites=rewrites)

    def options(self, settings: Table) -> Table:
        """Those that `play` takes for any game, checked."""
        return _given(self._spec(PlaySpec, only(settings, PlaySpec.model_fields)), PlaySpec)

    def local(self, key: str, name: Any, options: Table) -> Model:
        if not isinstance(name, str) or name.startswith(NOT_LOCAL):
            raise UsageError(f"`{key}` must name one local model, not {name!r:.80}.")
        parts = {k: options[k] for k in PARTS if k in options and key == "model"}
        return self.catalogue.model(key, name, Loading(**only(options, _LOADING)), parts)

    def _reading(
        self, key: str, name: Any, setting: GameSetUp, options: Table, games: int
    ) -> RunPlan:
        reader = UnloadedPlayer(self.local(key, name, options))
        spec = RunOptions.model_construct(**options)
        run = PreparedRun(spec, setting.game, dict.fromkeys(setting.game.viewers(), reader), {})
        return _planned("read", run, setting, options, games)

    def _spec(self, kind: type[S], settings: Table) -> S:
        """The settings checked, with each file found beside the plan."""
        fields, given = kind.model_fields, dict(settings)
        for key, value in settings.items():
            if key in _NOT_IN_A_PLAN:
                raise UsageError(f"A plan cannot set `{key}`. {_NOT_IN_A_PLAN[key]}")
            if key not in fields:
                hint = did_you_mean(key, [*fields, "game", *FURTHER_READINGS])
                if hint and kind.model_config["extra"] == "forbid":
                    raise UsageError(f"There is no key {key!r}.{hint}")
            elif (flag := flag_of(fields[key])).python_only:
                raise UsageError(f"A plan cannot set `{key}`, which takes a Python object.")
            elif flag.names == "file" and isinstance(value, str):
                is_template = key == "chat_template" and "{" in value
                given[key] = value if is_template else self.catalogue.file(key, value)
        given |= only(self.overrides, fields)
        try:
            return kind.of(**given, out="")
        except UsageError as error:
            listed = (key for key, value in settings.items() if isinstance(value, list))
            hint = " To vary it, use [grid]." * any(f"`{key}`" in str(error) for key in listed)
            raise UsageError(f"{error}{hint}") from None

    def _prepare(self, spec: PlaySpec | ReadSpec, ignoring: Sequence[str]) -> tuple[Any, GameSetUp]:
        """Once for all the cells that differ only in these options, as a set-up may read files."""
        given = spec.given()

        def find_model(name: Any, **parts: Any) -> UnloadedPlayer:
            # Under each key that names it, since the bundle rewrites the plan's paths by key.
            keys = [key for key in spec.player_options(given) if name in leaves(given[key], str)]
            keys, loading = keys or ["model"], Loading.of(spec)
            found = [self.catalogue.model(key, name, loading, parts) for key in keys]
            return UnloadedPlayer(found[0])

        known = repr([type(spec), without(given, ignoring)])
        if known not in self._prepared:
            run = prepare(spec, find_model)
            if secrets := secret_settings(run.game) & given.keys():
                raise UsageError(
                    f"A study shares its plan in its bundle, so `{min(secrets)}` cannot stand "
                    "there. Have the game read that secret from the environment."
                )
            setting = _played(run) if isinstance(run, PreparedPlay) else _read(run)
            self._prepared[known] = run, setting
        return self._prepared[known]


def game_of(settings: Table) -> type[Game]:
    return find_game(str(settings.get("game", "mirror")))


def _given(spec: RunOptions, kind: type[Spec]) -> Table:
    return only(spec.given(), kind.model_fields.keys() - {"out"})


def _for_reading(run: RunPlan) -> Table:
    """The options with which a run's games are read again."""
    inherited = RunOptions.model_fields.keys() - {*PARTS, "part"}
    options = only(run.options, inherited) | {"kind": "run"}
    if options.get("layers") == "none":  # That was for the players.
        del options["layers"]
    return options


def _planned(
    function: str, run: PreparedRun, setting: GameSetUp, options: Table, games: int
) -> RunPlan:
    if not (run.layers and isinstance(run.reader, UnloadedPlayer)):
        return RunPlan(function, setting, options, games, None, (), ())
    components = sorted({"residual", *run.components})
    return RunPlan(function, setting, options, games, run.reader.model, run.layers, components)


def _played(run: PreparedPlay) -> GameSetUp:
    players = {
        seat: player.model.identity if isinstance(player, UnloadedPlayer) else player.revision
        for seat, player in run.seats.items()
    }
    identity = digest([_rules(run.game), players, deciding(run.spec.request_options or {})])
    arguments = map_leaves(run.arguments, lambda player: player.model, UnloadedPlayer)
    tokens: dict[Any, float] = {player.model: count for player, count in run.tokens.items()}
    return GameSetUp(run.game, identity, arguments, tokens, run.size)


def _read(run: PreparedReading) -> GameSetUp:
    held, records = run.manifest.identity, run.records
    described = [_rules(run.game), held.seed, held.players, run.games]
    identity = digest([*described, *_games_of_source(run.spec)])
    groups = group(run.game.material(records), [record["group_id"] for record in records])
    return GameSetUp(run.game, identity, dict(run.arguments), {}, run.size, groups.ids.tolist())


def _games_of_source(spec: ReadSpec) -> list[str]:
    """A checksum of a stored run's games, unless its rules, seed and players decide them."""
    if spec.kind != "run":
        return []
    run = open_run(spec.source)
    held = run.manifest.identity
    is_altered = held.part or held.part_read or held.interventions or held.rewrites
    is_unrepeatable = run.manifest.hosted_calls or set(held.dtypes.values()) - {"float32"}
    return [run.games_checksum] if is_altered or is_unrepeatable else []


def _rules(game: Game) -> list[Any]:
    """Without defaults, so that neither writing one out nor a later setting makes another run."""
    return [game.name, game.model_dump(mode="json", exclude_defaults=True, exclude={"notes"})]
