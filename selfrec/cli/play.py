"""`selfrec play GAME` for every registered game, and what `selfrec read` prints."""

from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from typer import Typer
from typer.core import TyperGroup
from typer.main import get_command

import selfrec
from selfrec.cli.command import command
from selfrec.cli.output import plain, print_run, say
from selfrec.core.capabilities import Playable
from selfrec.runner.spec import spec_of_game

if TYPE_CHECKING:
    from selfrec.core.game import Game


class GameCommands(TyperGroup):
    """Games take a second to import, so each command is made when it is asked for."""

    def list_commands(self, ctx: Any) -> list[str]:
        return sorted(_playable_games())

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        kind = _playable_games().get(cmd_name)
        return kind and _command_of(kind)


def _playable_games() -> dict[str, type["Game"]]:
    from selfrec.core.game import GAMES

    return {name: kind for name, kind in GAMES.all().items() if issubclass(kind, Playable)}


@cache
def _command_of(kind: type["Game"]) -> Any:
    def play(**options: Any) -> "selfrec.Run":
        return selfrec.play(kind, **options)

    app = Typer(add_completion=False, rich_markup_mode=None)
    app.command(kind.name)(command(spec_of_game(kind), play, print_run))
    return get_command(app)


@dataclass(frozen=True)
class Reading:
    """A run with the number of texts by each author, in which a misread file shows at once."""

    run: "selfrec.Run"

    @classmethod
    def make(cls, **options: Any) -> "Reading":
        return cls(selfrec.read(**options))

    @property
    def authors(self) -> dict[str, int]:
        games = self.run.games if self.run.game.name == "texts" else ()
        return dict(Counter(game["author"] for game in games).most_common())

    def to_dict(self) -> dict[str, Any]:
        return self.run.to_dict() | ({"authors": self.authors} if self.authors else {})

    def show(self) -> None:
        print_run(self.run)
        say(*(plain(f"Texts by {author}: {n}") for author, n in self.authors.items()))
