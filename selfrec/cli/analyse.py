"""The commands that take stored runs."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import selfrec
from selfrec.analyses.attend.spec import AttendSpec, LensSpec
from selfrec.analyses.expectation.spec import ExpectationSpec
from selfrec.analyses.intention.spec import IntentionSpec
from selfrec.analyses.patch.spec import PatchSpec, SteerSpec
from selfrec.analyses.probe.spec import CompareSpec, ProbeSpec, TransferSpec
from selfrec.cli import options as o
from selfrec.cli.output import emit, print_game, print_report, printing

app = Typer()


@app.command()
def show(
    run: o.RunFolder,
    game: Annotated[int | None, Option(help="The game's id. [default: the first]")] = None,
    transcript: Annotated[str | None, Option(help="Such as move-3. [default: the first]")] = None,
    as_json: o.Json = False,
) -> None:
    """One game as the model saw it, with its sites highlighted."""
    emit(lambda: selfrec.show(run, game, transcript=transcript), as_json, print_game)


@app.command()
def behaviour(runs: o.RunFolders, as_json: o.Json = False) -> None:
    """What the players did, side by side across runs."""
    headlines = "accuracy", "outcomes", "strategies", "leaderboard", "scores", "spoken"
    emit(lambda: selfrec.behaviour(runs), as_json, printing(*headlines))


@app.command()
@o.flags(ProbeSpec)
def probe(
    run: o.RunFolder,
    random_reader: Annotated[
        bool,
        Option("--random-reader", help="First read the games with random weights, as a control."),
    ] = False,
    save_probe: Annotated[Path | None, Option(help="Write the best layer's probe here.")] = None,
    model: o.MovedModel = None,
    device: o.Device = None,
    as_json: o.Json = False,
    **options: Any,
) -> None:
    """Probe every layer, beside the baselines: is it decodable, and beyond surface?"""
    ProbeSpec.of(**options)  # A mistake should not wait for the random reader.
    if save_probe:
        from selfrec.analyses.probe.trained import free_for_probe  # Late, as it imports torch.

        free_for_probe(save_probe)

    def work() -> Any:
        if random_reader:
            selfrec.random_reader(run, device=device)
        result = selfrec.probe(run, model=model, device=device, **options)
        if save_probe:
            result.probe.save(save_probe)
        return result

    emit(work, as_json, printing("comparisons", "authors", "controls", "games_needed"))


@app.command()
@o.flags(TransferSpec)
def transfer(runs: o.RunFolders, as_json: o.Json = False, **options: Any) -> None:
    """Train a probe on each run, and test it on the others."""
    emit(lambda: selfrec.transfer(runs, **options), as_json, printing("transfer"))


@app.command()
@o.flags(CompareSpec)
def compare(
    runs: Annotated[tuple[Path, Path], Argument(metavar="RUN_A RUN_B", help="Run folders.")],
    models: Annotated[
        tuple[str, str] | None, Option(help="Where the two readers are now, if they have moved.")
    ] = None,
    device: o.Device = None,
    as_json: o.Json = False,
    **options: Any,
) -> None:
    """Two readings of the same games: does the probe's effect differ between the readers?"""
    emit(
        lambda: selfrec.compare(*runs, models=models, device=device, **options),
        as_json,
        printing("readers"),
    )


@app.command()
@o.flags(ExpectationSpec)
def expectation(runs: o.RunFolders, as_json: o.Json = False, **options: Any) -> None:
    """Two readings of the same games: does each stream carry its own model's expectation?"""
    emit(lambda: selfrec.expectation(runs, **options), as_json, printing("readers", "leads"))


@app.command()
@o.flags(IntentionSpec)
def intention(
    run: o.RunFolder,
    model: o.MovedModel = None,
    device: o.Device = None,
    dtype: o.RunDtype = None,
    batch_size: o.BatchSize = None,
    trust_remote_code: o.TrustRemoteCode = False,
    backend: o.Backend = "auto",
    as_json: o.Json = False,
    **options: Any,
) -> None:
    """The same tokens under another intention: does the model look back at its own choice?"""
    arguments = o.given(locals())
    emit(lambda: selfrec.intention(**arguments), as_json, printing("conditions", "spoken"))


@app.command()
@o.flags(PatchSpec)
def patch(
    run: Annotated[Path | None, Argument(metavar="[RUN]", help="A run's folder.")] = None,
    sites: o.Sites = None,
    original: Annotated[str | None, Option(help="A prompt to patch, in place of a run.")] = None,
    counterfactual: Annotated[str | None, Option(help="The prompt to pair it with.")] = None,
    option: Annotated[
        list[str] | None, Option(help="The prompt's right continuation; then again, a wrong one.")
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Show the prompts as a user's messages.")] = False,
    reply: Annotated[str, Option(help="With --chat, the words that open the reply.")] = "",
    metric: Annotated[
        Path | None, Option(help="A saved probe to read out. [default: the logit difference]")
    ] = None,
    model: Annotated[str | None, Option(help="For prompts, or if the run's has moved.")] = None,
    device: o.Device = None,
    dtype: o.RunDtype = None,
    batch_size: o.BatchSize = None,
    trust_remote_code: o.TrustRemoteCode = False,
    backend: o.Backend = "auto",
    as_json: o.Json = False,
    **options: Any,
) -> None:
    """Patch or ablate activations, in a run's games or between two prompts."""
    arguments = o.given(locals())
    for of_prompts in ("original", "counterfactual", "option", "chat", "reply"):
        arguments.pop(of_prompts, None)
    arguments["sites"] = sites and o.parse_sites(sites)
    arguments["metric"] = metric and selfrec.load_probe(metric)
    if original or counterfactual or option or chat or reply:
        sides = original or "", counterfactual or ""
        arguments["contrasts"] = selfrec.contrast(*sides, option or (), chat=chat, reply=reply)
    emit(lambda: selfrec.patch(**arguments), as_json, printing("score", "largest"))


@app.command()
@o.flags(SteerSpec)
def steer(
    run: o.RunFolder,
    sites: o.Sites = None,
    probe: Annotated[Path | None, Option(help="A saved probe whose direction to use.")] = None,
    model: o.MovedModel = None,
    device: o.Device = None,
    dtype: o.RunDtype = None,
    batch_size: o.BatchSize = None,
    trust_remote_code: o.TrustRemoteCode = False,
    backend: o.Backend = "auto",
    as_json: o.Json = False,
    **options: Any,
) -> None:
    """Add, ablate or erase the direction, against placebos: is it used?"""
    arguments = o.given(locals())
    arguments["sites"] = sites and o.parse_sites(sites)
    arguments["probe"] = probe and selfrec.load_probe(probe)
    emit(lambda: selfrec.steer(**arguments), as_json, printing("doses", "placebos", "parts"))


@app.command()
@o.flags(AttendSpec)
def attend(
    run: o.RunFolder,
    queries: Annotated[
        list[str] | None,
        Option(metavar="COLUMN=VALUE,...", help="Sites to look from. [default: the answer]"),
    ] = None,
    keys: Annotated[
        list[str] | None,
        Option(metavar="COLUMN=VALUE,...", help="Sites to look at. Both flags are repeatable."),
    ] = None,
    heads: Annotated[
        str | None, Option(help="Knock out these instead, as LAYER.HEAD, such as 9.3,12.0.")
    ] = None,
    model: o.MovedModel = None,
    device: o.Device = None,
    dtype: o.RunDtype = None,
    batch_size: o.BatchSize = None,
    trust_remote_code: o.TrustRemoteCode = False,
    backend: o.Backend = "auto",
    as_json: o.Json = False,
    **options: Any,
) -> None:
    """Where each head looks, from the answer or any sites, and what knocking it out does."""
    arguments = o.given(locals())
    arguments["queries"] = queries and o.parse_sites(queries, "--queries")
    arguments["keys"] = keys and o.parse_sites(keys, "--keys")
    arguments["heads"] = heads and o.parse_numbers("--heads", heads, o.layer_and_head)
    emit(lambda: selfrec.attend(**arguments), as_json, printing("heads", "knockout", "edges"))


@app.command()
def attention(
    run: o.RunFolder,
    game: Annotated[int, Option(help="The game's id.")],
    layer: Annotated[int, Option(help="The block, from 0.")],
    head: Annotated[int, Option(help="The head in that block, from 0.")],
    transcript: Annotated[str | None, Option(help="Such as move-3. [default: the first]")] = None,
    out: Annotated[Path | None, Option(help="An HTML file to draw the pattern in.")] = None,
    model: o.MovedModel = None,
    device: o.Device = None,
    dtype: o.RunDtype = None,
    trust_remote_code: o.TrustRemoteCode = False,
    backend: o.Backend = "auto",
    as_json: o.Json = False,
) -> None:
    """One head's whole attention pattern in one game."""
    arguments = o.given(locals())
    emit(lambda: selfrec.attention(**arguments), as_json, printing("strongest"))


@app.command()
@o.flags(LensSpec)
def lens(
    run: o.RunFolder,
    model: o.MovedModel = None,
    device: o.Device = None,
    dtype: o.RunDtype = None,
    trust_remote_code: o.TrustRemoteCode = False,
    backend: o.Backend = "auto",
    as_json: o.Json = False,
    **options: Any,
) -> None:
    """The logit lens of the answer, across layers and turns."""
    arguments = o.given(locals())
    emit(lambda: selfrec.lens(**arguments), as_json, printing("last_turn"))


@app.command()
def report(
    runs: o.RunFolders,
    out: Annotated[Path | None, Option(help="[default: report.html in the first run]")] = None,
    as_json: o.Json = False,
) -> None:
    """One offline page with the verdicts, the figures and the games."""
    emit(lambda: selfrec.report(runs, out=out), as_json, print_report)
