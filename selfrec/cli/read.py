"""`selfrec read`."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

import selfrec
from selfrec.cli import options as o
from selfrec.cli.output import emit, plain, print_run, say

if TYPE_CHECKING:
    from selfrec import Run

app = Typer()


@app.command()
def read(
    kind: Annotated[str, Argument(metavar="run|games|texts")],
    source: Annotated[
        Path,
        Argument(help="A run, Mirror games, or texts: a table, an Inspect log or a folder."),
    ],
    model: o.LocalModel,
    out: o.Out,
    part: o.Part = None,
    self_author: Annotated[
        str | None, Option("--self", help="For texts: the author that counts as self.")
    ] = None,
    prompt_column: o.PromptColumn = None,
    text_column: o.TextColumn = None,
    author_column: o.AuthorColumn = None,
    author_columns: o.AuthorColumns = None,
    group_column: o.GroupColumn = None,
    with_prompt: Annotated[
        bool | None, Option("--with-prompt/--without-prompt", help="For texts. [default: with]")
    ] = None,
    prompts: o.Prompts = None,
    layers: o.Layers = None,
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
    """Have a local model read what others wrote, and keep its activations."""
    arguments = o.given(locals())
    emit(lambda: _Reading(selfrec.read(**arguments)), as_json, _Reading.show)


@dataclass(frozen=True)
class _Reading:
    """A run with the number of texts by each author, in which a misread file shows at once."""

    run: "Run"

    @property
    def authors(self) -> dict[str, int]:
        games = self.run.games if self.run.game.name == "texts" else ()
        return dict(Counter(game["author"] for game in games).most_common())

    def to_dict(self) -> dict[str, Any]:
        return self.run.to_dict() | ({"authors": self.authors} if self.authors else {})

    def show(self) -> None:
        print_run(self.run)
        say(*(plain(f"Texts by {author}: {n}") for author, n in self.authors.items()))
