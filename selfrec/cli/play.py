"""`selfrec play`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

import selfrec
from selfrec.cli import options as o
from selfrec.cli.output import emit, print_run

app = Typer(help="Play games, and keep the reader's activations.", no_args_is_help=True)


def _play(game: str, arguments: dict[str, Any]) -> None:
    emit(lambda: selfrec.play(game, **o.given(arguments)), arguments["as_json"], print_run)


@app.command()
def mirror(
    model: o.Player,
    out: o.Out,
    window: Annotated[
        str,
        Option(
            help="panel, own-neutral, own-games, live-theme, live-both, lagged, twin, echo or random."
        ),
    ] = "panel",
    turns: Annotated[int, Option(help="Token pairs shown before the final guess.")] = 8,
    moves: Annotated[str, Option(help="token, word or free.")] = "token",
    games: o.Games = 64,
    seed: o.Seed = 0,
    window_model: Annotated[
        str | None, Option(help="The model behind a panel or live window.")
    ] = None,
    window_lists: Annotated[
        Path | None, Option(help="JSON of {model: [list, ...]} for panel.")
    ] = None,
    pool: Annotated[Path | None, Option(help="A run whose tokens own-games deals out.")] = None,
    lag: Annotated[int | None, Option(help="Turns that lagged copies. [default: 1 to 3]")] = None,
    twin_own_assignment: Annotated[
        bool, Option("--twin-own-assignment", help="The twin gets its own column order.")
    ] = False,
    told_copy: Annotated[
        bool, Option("--told-copy", help="Say that the window is a copy.")
    ] = False,
    reasoning: Annotated[str, Option(help="For free moves: none, prompted or native.")] = "none",
    reasoning_sites: Annotated[
        bool, Option("--reasoning-sites", help="Keep activations of the reasoning too.")
    ] = False,
    max_tokens: Annotated[int, Option(help="The longest reply with reasoning.")] = 512,
    temperature: float = 1.0,
    plant: Annotated[str | None, Option(help="Text to show in place of one move.")] = None,
    plant_in: Annotated[str, Option(help="mirror or window.")] = "mirror",
    plant_turn: int = 1,
    prompts: o.Prompts = None,
    layers: o.KeptLayers = "all",
    shard: o.Shard = None,
    device: o.Device = None,
    dtype: o.Dtype = "float32",
    batch_size: o.BatchSize = None,
    base_url: o.BaseUrl = None,
    concurrency: o.Concurrency = 8,
    trust_remote_code: o.TrustRemoteCode = False,
    as_json: o.Json = False,
) -> None:
    """The Mirror-Window Game: which of two sources shows the player's own tokens?"""
    _play("mirror", locals())
