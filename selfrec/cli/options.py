"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from selfrec.models.options import _read_fields

RunFolder = Annotated[Path, Argument(metavar="RUN", help="A run's folder.")]
RunFolders = Annotated[list[Path], Argument(metavar="RUN...", help="Run folders.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Out = Annotated[Path, Option(help="The run's folder. The same command again resumes it.")]
Player = Annotated[
    str, Option(help="A Hub NAME[@REVISION], a folder, an adapter, openai:NAME or scripted:NAME.")
]
LocalModel = Annotated[str, Option(help="A Hub NAME[@REVISION], a folder or an adapter.")]
MovedModel = Annotated[str | None, Option(help="Where the run's model is now, if it has moved.")]
Games = Annotated[int, Option(help="How many games. A larger number extends the run.")]
Seed = Annotated[int, Option(help="The same seed gives the same result.")]
Part = Annotated[str | None, Option(help="train or test: a fixed split of the material, 3 to 1.")]
ApartFrom = Annotated[
    list[Path] | None, Option(help="A run whose material these games must not use. Repeatable.")
]
Layers = Annotated[str | None, Option(help="Such as embed,0,10-12 or all.")]
KeptLayers = Annotated[str, Option(help="The layers to keep: all, none, or such as embed,0,10-12.")]
Components = Annotated[
    str | None, Option(help="What to keep beside the residual stream: attention,mlp,head or all.")
]
Shard = Annotated[str | None, Option(metavar="I/N", help="Do every Nth chunk, from chunk I.")]
Device = Annotated[
    str | None, Option(help="cpu, cuda, cuda:N, mps, or auto for all GPUs. [default: cuda if any]")
]
Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16. [default: float32]")]
RunDtype = Annotated[str | None, Option(help="float32, bfloat16 or float16. [default: the run's]")]
BatchSize = Annotated[int | None, Option(help="Sequences at once. [default: from free memory]")]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Run the Python code that comes with the model.")
]
Revision = Annotated[str | None, Option(help="A Hub branch, tag or commit of --model.")]
Adapter = Annotated[str | None, Option(help="A PEFT adapter to put on --model.")]
Tokenizer = Annotated[str | None, Option(help="A name or folder, in place of --model's own.")]
ChatTemplate = Annotated[Path | None, Option(help="A Jinja file, in place of --model's own.")]
Quantize = Annotated[str | None, Option(help="8bit or 4bit, through bitsandbytes.")]
Backend = Annotated[str, Option(help="auto, fast or plain. auto takes fast where it is exact.")]
BaseUrl = Annotated[str | None, Option(help="The endpoint of openai: players.")]
Concurrency = Annotated[int, Option(help="Remote calls at once.")]
RequestOptions = Annotated[
    list[str] | None,
    Option(
        "--request-option",
        metavar="[openai:NAME:]FIELD=VALUE",
        help="A field for hosted models' requests, such as top_k=-1. null leaves one out. "
        "Repeatable.",
    ),
]
Prompts = Annotated[Path | None, Option(help="A TOML file of prompts to use in place of ours.")]
PromptColumn = Annotated[str | None, Option(help="Of a table of texts. [default: prompt]")]
TextColumn = Annotated[str | None, Option(help="It may hold chats. [default: text, or messages]")]
AuthorColumn = Annotated[str | None, Option(help="Of a table of texts. [default: author]")]
AuthorColumns = Annotated[
    str | None, Option(help="If each author has a column: such as human,gpt.")
]
GroupColumn = Annotated[str | None, Option(help="A column that marks rows as not independent.")]


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    """A command's `locals()` as the keywords of the function that it calls."""
    flat = arguments | arguments.get("options", {}) | {"as_json": None, "options": None}
    keywords = {name: value for name, value in flat.items() if value is not None}
    if "request_options" in keywords:
        keywords["request_options"] = _read_fields(keywords["request_options"])
    return keywords
