"""Setting a run up with stand-ins for its local models, to check it and size it before any game."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property, partial
from typing import Any, cast

from selfrec.core.arguments import conform
from selfrec.core.errors import UsageError, require_range
from selfrec.core.game import Game, find_game
from selfrec.core.layers import Layer, choose_layers
from selfrec.core.material import Part, group
from selfrec.core.messages import Prompt, plain_text
from selfrec.core.places import Component, choose_components
from selfrec.core.requests import NOT_LOCAL, Player, Reply, Request
from selfrec.core.seeds import digest
from selfrec.models.engine.backends.plain import rows_at_once
from selfrec.models.loading import Loading
from selfrec.models.players.request_options import deciding
from selfrec.runner.filling import MAX_GAMES
from selfrec.runner.lobby import Lobby
from selfrec.runner.play import allowed_material, play
from selfrec.runner.read import open_source, read
from selfrec.runner.settings import FileOptions, GameSettings
from selfrec.studies.catalogue import Catalogue, Model
from selfrec.studies.plan import Table, did_you_mean

CHOICES = ("revision", "adapter", "tokenizer", "chat_template")
"""They are for `model` alone."""
LOADING = {each.name for each in fields(Loading)}
_FILES = (
    "source",
    "prompts",
    "window_lists",
    "pool",
    "categories",
    "questions",
    "chat_template",
    "apart_from",
)
_OF_GAMES = GameSettings.__annotations__ | FileOptions.__annotations__
_NOT_IN_A_PLAN = {
    "out": "The study names each run's folder.",
    "shard": "Give it to the study itself.",
    "trust_remote_code": "A plan may come from anyone, so give it to the study itself.",
    "interventions": "It takes Python objects.",
    "marker_rule": "It takes a Python function.",
}
_CHARS_PER_TOKEN, _SAMPLE = 3.5, 50


@dataclass(frozen=True)
class Setting:
    """A game as it would be set up, whatever the seed and the number of games."""

    game: Game
    identity: str
    arguments: Table
    """Those of the game, with a `Model` in the place of each local one."""
    reader: Model | None
    tokens: Mapping[Model, float]
    """About how many each local model reads in one game."""
    length: float
    """About how many a reader reads."""
    spans: float
    """About how many examples one game gives a probe."""
    vectors: float
    """About how many one game keeps at each place."""
    groups: Sequence[int] | None = None
    """Of each record of a file."""


@dataclass(frozen=True)
class RunPlan:
    """One call of `play` or `read`."""

    function: str
    setting: Setting
    options: Table
    """The function's own arguments."""
    games: int
    reader: Model | None
    layers: Sequence[Layer]
    components: Sequence[Component]
    source: "RunPlan | None" = None
    """The run that it reads again."""

    @cached_property
    def lineage(self) -> str:
        """All that decides its games but how many there are."""
        origin = self.source.key if self.source else self.setting.identity
        kept = [self.reader.identity, self.layers, self.components] if self.reader else None
        part = filter(None, [self.options.get("part")])
        return digest([origin, self.options.get("seed", 0), kept, *part])

    @cached_property
    def key(self) -> str:
        return digest([self.lineage, self.games])

    @cached_property
    def groups(self) -> int:
        held = self.setting.groups
        return len(set(held)) if held else self.setting.game.independent_groups(self.games)


class Rehearsal:
    """`overrides` say how the study is run here, in the place of what the plan says."""

    def __init__(self, catalogue: Catalogue, overrides: Table) -> None:
        self.catalogue, self.overrides = catalogue, overrides
        self._settings: dict[str, Setting] = {}
        self._find_game = cache(find_game)  # It searches every installed package.

    def play(self, settings: Table) -> RunPlan:
        options, rules = self._split(play, {"game": "mirror", **settings})
        kind = self._find_game(conform("game", options["game"], str))
        require_range("`games`", options.get("games", 1), 1, MAX_GAMES)
        varying = ("games", "seed", "layers", "components")
        known = repr([rules, {key: value for key, value in options.items() if key not in varying}])
        if known not in self._settings:
            self._settings[known] = self._set_up(kind, rules, options)
        setting = self._settings[known]
        games = options["games"] = setting.game.count_games(options.get("games"))
        reader = None if options.get("layers") == "none" else setting.reader
        return _keeping(RunPlan("play", setting, options, games, reader, (), ()))

    def read(self, settings: Table, offered: Table) -> RunPlan:
        taken = {key: value for key, value in offered.items() if key in parameters_of(read)}
        options, rest = self._split(read, {"kind": "texts", **taken, **settings})
        if not isinstance(options.get("source"), str):
            raise UsageError(f"Name the file to read, with `source`.{_misspelt(rest)}")
        opening = options["kind"], options["source"], rest, options.get("part")
        if (known := repr(opening)) not in self._settings:
            self._settings[known] = _open(*opening)
        setting = self._settings[known]
        reader = self.local("model", options.pop("model", None), options)
        return _keeping(
            RunPlan("read", setting, options, len(setting.groups or ()), reader, (), ())
        )

    def read_again(self, run: RunPlan, key: str, reader: Any) -> RunPlan:
        options = {k: v for k, v in run.options.items() if k in parameters_of(read)}
        options = {k: v for k, v in options.items() if k not in (*CHOICES, "part")} | {
            "kind": "run"
        }
        if options.get("layers") == "none":  # That was for the players.
            del options["layers"]
        model = self.local(key, reader, options)
        setting = replace(run.setting, arguments={})
        return _keeping(RunPlan("read", setting, options, run.games, model, (), (), run))

    def options(self, settings: Table) -> Table:
        """Those that are `play`'s own."""
        return self._split(play, settings)[0]

    def local(self, key: str, name: Any, options: Table) -> Model:
        if not isinstance(name, str) or name.startswith(NOT_LOCAL):
            raise UsageError(f"`{key}` must name one local model, not {name!r:.80}.")
        choices = {k: conform(k, options[k], str) for k in CHOICES if k in options}
        loading = Loading(**{k: v for k, v in options.items() if k in LOADING})
        return self.catalogue.model(key, str(name), loading, choices if key == "model" else {})

    def _split(self, function: Callable[..., Any], settings: Table) -> tuple[Table, Table]:
        """The function's own arguments, checked, and the rest."""
        own, options, rest = parameters_of(function), {}, {}
        for key, value in settings.items():
            if key in _NOT_IN_A_PLAN:
                raise UsageError(f"A plan cannot set `{key}`. {_NOT_IN_A_PLAN[key]}")
            is_template = key == "chat_template" and "{" in str(value)
            if key in _FILES and isinstance(value, str) and not is_template:
                value = self.catalogue.file(key, value)
            if key in own:
                options[key] = _conform(key, value, own[key])
            else:
                rest[key] = _conform(key, value, _OF_GAMES.get(key, Any))
        options |= {key: value for key, value in self.overrides.items() if key in own}
        rows_at_once(options.get("batch_size"))
        return options, rest

    def _set_up(self, kind: type[Game], rules: Table, options: Table) -> Setting:
        hosting = {
            k: options[k] for k in ("base_url", "concurrency", "request_options") if k in options
        }
        allowed = allowed_material(options.get("part"), options.get("apart_from"))
        lobby = _StandInLobby(
            kind, find=lambda name: self.local(name.key, name, options), allowed=allowed, **hosting
        )
        named = {key: with_each(value, partial(_Named, key=key)) for key, value in rules.items()}
        try:
            game, seats = kind.set_up(lobby, **named)
        except UsageError as error:
            unknown = [key for key in rules if key not in kind.model_fields]
            raise UsageError(_misspelt(unknown, kind.model_fields).strip() or str(error)) from None
        except KeyError as error:
            raise UsageError(f"The game {kind.name} needs `{error.args[0]}`.") from None
        lobby.require_options_used()
        if (choice := next((key for key in CHOICES if key in options), None)) and (
            sum(key == "model" for key, _ in lobby.found) != 1
        ):
            raise UsageError(f"`{choice}` is for one local `model`.")

        local = {
            seat: player.model for seat, player in seats.items() if isinstance(player, _StandIn)
        }
        reader = next((local[seat] for seat in game.viewers() if seat in local), None)
        tokens: Counter[Model] = Counter()
        for request in game.longest_requests():
            if request.seat in local:
                tokens[local[request.seat]] += _tokens(request.prompt)
        shown = [r.prompt for r in game.longest_requests() if r.seat in game.viewers()]
        players = {s: local[s].identity if s in local else p.revision for s, p in seats.items()}
        identity = digest([_rules(game), players, deciding(options.get("request_options", {}))])
        arguments = with_each(named, lambda text: lobby.found.get((text.key, text), str(text)))
        sizes = _measure(shown, game.kept_prompts())
        return Setting(game, identity, arguments, reader, tokens, *sizes)


class _Named(str):
    """A setting's text that knows its key. Only a game knows which of its settings are models."""

    key: str

    def __new__(cls, text: str, key: str) -> "_Named":
        named = super().__new__(cls, text)
        named.key = key
        return named


class _StandIn(Player):
    knows_probabilities = True

    def __init__(self, model: Model) -> None:
        self.model, self.name, self.revision = model, model.name, model.revision

    def answer(self, requests: Sequence[Request]) -> Sequence[Reply]:
        raise UsageError("This game asks its models while it is set up, so no plan can hold it.")


@dataclass(kw_only=True)
class _StandInLobby(Lobby):
    find: Callable[[_Named], Model]
    found: dict[tuple[str, str], Model] = field(default_factory=dict)

    def player(self, model: Any) -> Player:
        if not isinstance(model, str):
            raise UsageError(f"A model is one name, not {model!r:.80}. To vary it, use [grid].")
        if not isinstance(model, _Named) or model.startswith(NOT_LOCAL):
            return super().player(str(model))
        local = self.found[model.key, str(model)] = self.find(model)
        return self._players.setdefault(local, _StandIn(local))


def with_each(value: Any, change: Callable[[Any], Any], kind: type = str) -> Any:
    """With each thing of that kind in it changed."""
    if isinstance(value, dict):
        return {key: with_each(item, change, kind) for key, item in value.items()}
    if isinstance(value, list):
        return [with_each(item, change, kind) for item in value]
    return change(value) if isinstance(value, kind) else value


def _open(kind: str, source: str, options: Table, part: Part | None) -> Setting:
    game, records, manifest = open_source(kind, source, cast(FileOptions, options), part)
    sample = records[:: max(1, len(records) // _SAMPLE)]
    whole = [t.prompt for _, t in game.readings(sample, game.viewers()) if t.parent is None]
    length, spans, vectors = (total / len(sample) for total in _measure(whole, whole))
    held = manifest.identity
    identity = digest([_rules(game), held.seed, held.players, len(records)])
    groups = group(game.material(records), [record["group_id"] for record in records]).ids.tolist()
    return Setting(game, identity, options, None, {}, length, spans, vectors, groups)


def _rules(game: Game) -> list[Any]:
    """Without defaults, so that neither writing one out nor a later setting makes another run."""
    return [game.name, game.model_dump(mode="json", exclude_defaults=True, exclude={"notes"})]


def _keeping(run: RunPlan) -> RunPlan:
    components = choose_components(run.options.get("components"))
    if run.reader is None:
        return run
    layers = choose_layers(run.options.get("layers"), run.reader.size.layers)
    return replace(run, layers=layers, components=sorted({"residual", *components}))


def _tokens_in(text: str) -> int:
    return max(len(text.split()), round(len(text) / _CHARS_PER_TOKEN))


def _tokens(prompt: Prompt) -> int:
    texts = [*(message.text for message in prompt.messages), plain_text(prompt.reply)]
    return sum(map(_tokens_in, texts))


def _measure(shown: Sequence[Prompt], kept: Sequence[Prompt]) -> tuple[float, float, float]:
    """Tokens, spans and vectors: a span is also read alone, and was chosen somewhere."""
    spans = sum(len(list(prompt.labelled())) for prompt in shown)
    vectors = sum(_tokens_in(text) + 2 for prompt in kept for text, _ in prompt.labelled())
    return sum(map(_tokens, shown)), spans, vectors


def _conform(key: str, value: Any, annotation: Any) -> Any:
    if key == "layers":
        return ",".join(map(str, value)) if isinstance(value, list) else str(value)
    try:
        return conform(key, value, annotation)
    except UsageError as error:
        hint = " To vary it, use [grid]." if isinstance(value, list) else ""
        raise UsageError(f"{error}{hint}") from None


def _misspelt(keys: Iterable[str], also: Iterable[str] = ()) -> str:
    """A missing setting is often a misspelt one."""
    known = {*parameters_of(play), *parameters_of(read), *_OF_GAMES, "readers", *also}
    for key in keys:
        if key not in known and (hint := did_you_mean(key, known)):
            return f" There is no key {key!r}.{hint}"
    return ""


@cache
def parameters_of(function: Callable[..., Any]) -> dict[str, Any]:
    described = inspect.signature(inspect.unwrap(function)).parameters.values()
    return {each.name: each.annotation for each in described if each.kind != each.VAR_KEYWORD}
