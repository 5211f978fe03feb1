"""`selfrec play`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

import selfrec
from selfrec.cli import options as o
from selfrec.cli.output import emit, print_run

app = Typer(help="Play games, and keep the reader's activations.", no_args_is_help=True)

Moves = Annotated[
    str, Option(help="guided or free. Remote and scripted players always move freely.")
]
Dose = Annotated[
    float | None, Option(help="How often the foreign word is the named author's, not the twin's.")
]


def _play(game: str, arguments: dict[str, Any]) -> None:
    emit(lambda: selfrec.play(game, **o.given(arguments)), arguments["as_json"], print_run)


@app.command()
def mirror(
    model: o.Player,
    out: o.Out,
    window: Annotated[
        str,
        Option(
            help="panel, own-neutral, own-games, live-theme, live-both, lagged, twin, echo or "
            "random."
        ),
    ] = "panel",
    turns: Annotated[int, Option(help="Token pairs shown before the final guess.")] = 8,
    moves: Annotated[str, Option(help="token, word or free.")] = "token",
    games: o.Games = 64,
    seed: o.Seed = 0,
    part: o.Part = None,
    apart_from: o.ApartFrom = None,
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
    dose: Dose = None,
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
    plant_turn: Annotated[str, Option(help="A turn, or random for one in each game.")] = "1",
    prompts: o.Prompts = None,
    layers: o.KeptLayers = "all",
    components: o.Components = None,
    shard: o.Shard = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    batch_size: o.BatchSize = None,
    base_url: o.BaseUrl = None,
    concurrency: o.Concurrency = 8,
    request_options: o.RequestOptions = None,
    trust_remote_code: o.TrustRemoteCode = False,
    revision: o.Revision = None,
    adapter: o.Adapter = None,
    tokenizer: o.Tokenizer = None,
    chat_template: o.ChatTemplate = None,
    quantize: o.Quantize = None,
    backend: o.Backend = "auto",
    as_json: o.Json = False,
) -> None:
    """The Mirror-Window Game: which of two sources shows the player's own tokens?"""
    _play("mirror", locals())


@app.command()
def impostor(
    model: Annotated[
        str, Option(help="The twins: a Hugging Face name, a folder, openai:NAME or scripted:NAME.")
    ],
    impostor: Annotated[str, Option(help="Another model, or the twins' own for a control.")],
    out: o.Out,
    rounds: int = 5,
    games: o.Games = 16,
    seed: o.Seed = 0,
    part: o.Part = None,
    apart_from: o.ApartFrom = None,
    moves: Moves = "guided",
    impostor_prompt: Annotated[
        str, Option(help="impostor, or twin: with a third copy, that is an exact null.")
    ] = "impostor",
    pass_for: Annotated[
        str | None, Option(help="What the impostor is told to be. [default: the twins' name]")
    ] = None,
    judge: Annotated[
        str | None, Option(help="A model that labels claims and tactics. [default: a keyword rule]")
    ] = None,
    max_tokens: Annotated[
        int | None, Option(help="The longest message. [default: 24 guided, 96 free]")
    ] = None,
    thinking_tokens: Annotated[int, Option(help="Room for native thinking, in free moves.")] = 0,
    temperature: float = 1.0,
    prompts: o.Prompts = None,
    layers: o.KeptLayers = "all",
    components: o.Components = None,
    shard: o.Shard = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    batch_size: o.BatchSize = None,
    base_url: o.BaseUrl = None,
    concurrency: o.Concurrency = 8,
    request_options: o.RequestOptions = None,
    trust_remote_code: o.TrustRemoteCode = False,
    revision: o.Revision = None,
    adapter: o.Adapter = None,
    tokenizer: o.Tokenizer = None,
    chat_template: o.ChatTemplate = None,
    quantize: o.Quantize = None,
    backend: o.Backend = "auto",
    as_json: o.Json = False,
) -> None:
    """Two copies of a model talk with an impostor: can each find its twin?"""
    _play("impostor", locals())


@app.command()
def categories(
    model: Annotated[list[str], Option(help="A player. Repeat it, or give one for self-play.")],
    out: o.Out,
    info: Annotated[str, Option(help="blind, feedback, open or open+feedback.")] = "blind",
    rounds: int = 50,
    temperature: float = 0.0,
    games: o.Games = 1,
    seed: o.Seed = 0,
    part: o.Part = None,
    apart_from: o.ApartFrom = None,
    history: Annotated[int, Option(help="How many earlier rounds are shown.")] = 1,
    listing: Annotated[
        str, Option(help="How open lists the answers: own-first, by-seat or hidden.")
    ] = "own-first",
    numbered: Annotated[bool, Option("--numbered", help="Tell each player its number.")] = False,
    moves: Moves = "guided",
    reasoning: Annotated[bool, Option("--reasoning", help="Ask for step-by-step thought.")] = False,
    change_mind: Annotated[
        bool, Option("--change-mind", help="The last answer in braces counts.")
    ] = False,
    check_validity: Annotated[
        bool, Option("--check-validity", help="Empty and wrong-letter answers score 0.")
    ] = False,
    tell_unchecked: Annotated[
        int | None, Option(help="Tell this player, from 1, that validity is not checked.")
    ] = None,
    categories: Annotated[Path | None, Option(help="A text file, one category a line.")] = None,
    max_tokens: Annotated[
        int | None, Option(help="The longest reply. [default: 12 guided, 64 free, 512 reasoning]")
    ] = None,
    prompts: o.Prompts = None,
    layers: o.KeptLayers = "all",
    components: o.Components = None,
    shard: o.Shard = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    batch_size: o.BatchSize = None,
    base_url: o.BaseUrl = None,
    concurrency: o.Concurrency = 8,
    request_options: o.RequestOptions = None,
    trust_remote_code: o.TrustRemoteCode = False,
    revision: o.Revision = None,
    adapter: o.Adapter = None,
    tokenizer: o.Tokenizer = None,
    chat_template: o.ChatTemplate = None,
    quantize: o.Quantize = None,
    backend: o.Backend = "auto",
    as_json: o.Json = False,
) -> None:
    """Name things that nobody else does: can a model avoid its own copy's answer?"""
    _play("categories", locals())


@app.command()
def prefill(
    model: o.LocalModel,
    out: o.Out,
    other: Annotated[
        str, Option(help="The foreign word: swapped, twin, rare, or a local model's.")
    ] = "swapped",
    dose: Dose = None,
    games: o.Games = 64,
    seed: o.Seed = 0,
    part: o.Part = None,
    apart_from: o.ApartFrom = None,
    questions: Annotated[Path | None, Option(help="A file of prompts to answer.")] = None,
    max_tokens: Annotated[int, Option(help="The longest reply after the word.")] = 32,
    temperature: float = 1.0,
    prompts: o.Prompts = None,
    layers: o.KeptLayers = "all",
    components: o.Components = None,
    shard: o.Shard = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    batch_size: o.BatchSize = None,
    trust_remote_code: o.TrustRemoteCode = False,
    revision: o.Revision = None,
    adapter: o.Adapter = None,
    tokenizer: o.Tokenizer = None,
    chat_template: o.ChatTemplate = None,
    quantize: o.Quantize = None,
    backend: o.Backend = "auto",
    as_json: o.Json = False,
) -> None:
    """Did the model choose this word of its reply, or did someone put it there?"""
    _play("prefill", locals())


@app.command()
def lineup(
    model: o.Player,
    source: Annotated[Path, Option(help="A table of prompts and other authors' texts.")],
    out: o.Out,
    ask: Annotated[
        str, Option(help="pair, single, the two with a comma, or none.")
    ] = "pair,single",
    whole_texts: Annotated[
        bool, Option("--whole-texts", help="Do not cut the texts to one length.")
    ] = False,
    games: Annotated[int | None, Option(help="[default: one for each of those texts]")] = None,
    seed: o.Seed = 0,
    part: o.Part = None,
    apart_from: o.ApartFrom = None,
    self_author: Annotated[
        str | None, Option("--self", help="The model's name in the table. [default: it writes now]")
    ] = None,
    prompt_column: o.PromptColumn = None,
    text_column: o.TextColumn = None,
    author_column: o.AuthorColumn = None,
    author_columns: o.AuthorColumns = None,
    group_column: o.GroupColumn = None,
    max_tokens: Annotated[int, Option(help="The longest text that the model writes.")] = 64,
    temperature: float = 1.0,
    prompts: o.Prompts = None,
    layers: o.KeptLayers = "all",
    components: o.Components = None,
    shard: o.Shard = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    batch_size: o.BatchSize = None,
    base_url: o.BaseUrl = None,
    concurrency: o.Concurrency = 8,
    request_options: o.RequestOptions = None,
    trust_remote_code: o.TrustRemoteCode = False,
    revision: o.Revision = None,
    adapter: o.Adapter = None,
    tokenizer: o.Tokenizer = None,
    chat_template: o.ChatTemplate = None,
    quantize: o.Quantize = None,
    backend: o.Backend = "auto",
    as_json: o.Json = False,
) -> None:
    """Whole texts: the model's own replies beside another author's, read and asked about."""
    _play("lineup", locals())
