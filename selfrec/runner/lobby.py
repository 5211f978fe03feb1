"""From the names that a user gives to players."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from selfrec.core.errors import UsageError, require_range
from selfrec.core.game import Game, Record
from selfrec.core.material import Allowed
from selfrec.core.requests import NOT_LOCAL, Player
from selfrec.models.loading import Loading, is_model
from selfrec.models.options import ModelLike
from selfrec.models.players.local import HookedPlayer
from selfrec.models.players.remote import RemotePlayer
from selfrec.models.players.request_options import RequestOptions, checked, options_of, require_used
from selfrec.run import open_run


@dataclass
class Lobby:
    game: type[Game]
    loading: Loading = field(default_factory=Loading)
    batch_size: int | None = None
    base_url: str | None = None
    concurrency: int = 8
    request_options: RequestOptions | None = None
    allowed: Allowed = field(default_factory=Allowed)
    _players: dict[Any, Player] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_range("`concurrency`", self.concurrency, 1, 256)
        self._options = checked(self.request_options)

    def player(self, model: "Player | ModelLike | partial[Any]") -> Player:
        if isinstance(model, Player):
            return model
        key = str(model) if isinstance(model, Path) else model
        if not (is_model(key) or isinstance(key, partial)):
            raise UsageError(f"A model is a name, a folder or a loaded model, not {model!r:.60}.")
        if key not in self._players:
            self._players[key] = self._make(key)
        return self._players[key]

    def with_choices(self, model: Any, **choices: Any) -> Any:
        """The model with an adapter, say, to be loaded when it is seated."""
        if not (given := [name for name, value in choices.items() if value is not None]):
            return model
        if isinstance(model, list | tuple) and len(model) == 1:
            (model,) = model
        if not is_model(model) or str(model).startswith(NOT_LOCAL):
            raise UsageError(
                f"`{given[0]}` is for one local `model`. With several, name each "
                "as NAME@REVISION or by its adapter, or load it with selfrec.load_model."
            )
        return partial(self.loading.load, model, **choices)

    def games_of(self, run: str | Path) -> tuple[Game, list[Record]]:
        opened = open_run(run)
        return opened.game, opened.records

    def require_options_used(self) -> None:
        """Once everyone is seated: an option that reaches no model is a mistake."""
        hosted = [p.name for p in self._players.values() if isinstance(p, RemotePlayer)]
        require_used(self._options, hosted)

    def _make(self, model: ModelLike | partial[Any]) -> Player:
        if isinstance(model, str):
            kind, _, name = model.partition(":")
            if kind == "openai":
                options = options_of(model, self._options)
                return RemotePlayer(name, self.base_url, self.concurrency, options)
            if kind == "scripted":
                if name not in self.game.scripted:
                    known = ", ".join(self.game.scripted)
                    raise UsageError(f"There is no scripted player {name!r}. Choose from: {known}.")
                return self.game.scripted[name]()
        loaded = model() if isinstance(model, partial) else self.loading.load(model)
        player = HookedPlayer(loaded, loaded.engine(batch_size=self.batch_size))
        # One set of files can be two players, if the weights or hooks of one were changed.
        for other in self._players.values():
            if other.revision == player.revision and isinstance(other, HookedPlayer):
                player.revision += "+changed" if other.record.difference(player.record) else ""
        return player
