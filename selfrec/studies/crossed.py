"""`selfrec.crossed`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from typing import Any, Literal

import torch

from selfrec.analyses.crossed.home_advantage import home_advantage
from selfrec.analyses.probe.run import describe, sweep_run
from selfrec.analyses.probe.shuffled import ModelReader, Reader
from selfrec.analyses.probe.spec import ProbeSpec
from selfrec.analyses.probe.splits import MIN_GROUPS
from selfrec.analyses.probe.sweep import Sweep
from selfrec.core.arguments import checked
from selfrec.core.errors import UsageError, require_range
from selfrec.core.findings import ALPHA, cautioned
from selfrec.core.game import find_game
from selfrec.core.layers import LayerChoice
from selfrec.core.recipes import Backend, Quantize
from selfrec.models.loading import Loading, ModelLike
from selfrec.models.players.request_options import RequestOptions
from selfrec.models.torch_state import with_torch_defaults
from selfrec.reporting.report import free_for_report, report
from selfrec.results import Result
from selfrec.run import Run
from selfrec.runner.filling import MAX_GAMES
from selfrec.runner.lobby import Lobby
from selfrec.runner.play import play
from selfrec.runner.read import read
from selfrec.runner.settings import PlayerLike
from selfrec.store.manifest import commits_in
from selfrec.studies.pair import load_pair, short_names

_MIRROR: dict[str, Any] = {"window": "panel", "turns": 8, "moves": "token"}


@checked
@with_torch_defaults
def crossed(
    models: Sequence[ModelLike],
    *,
    other: PlayerLike,
    out: str | Path,
    game: Literal["mirror", "prefill"] = "mirror",
    window: str = _MIRROR["window"],
    turns: int = _MIRROR["turns"],
    moves: str = _MIRROR["moves"],
    games: int = 128,
    seed: int = 0,
    layers: LayerChoice = None,
    device: str | None = None,
    dtype: str | None = None,
    batch_size: int | None = None,
    base_url: str | None = None,
    request_options: RequestOptions | None = None,
    trust_remote_code: bool = False,
    quantize: Quantize | None = None,
    backend: Backend = "auto",
) -> Result:
    """Two models each play against `other`, and both read both sets of games.

    Args:
        models: Two local models.
        other: The third author, who writes the foreign words for both. Prefill also takes `swapped`
            and `rare`.
        out: A folder for four runs, each with its probe result, and for their report. The first run
            gives the pair's verdict `self_specific`. The same call again resumes.
        game: `mirror` or `prefill`.
        window: Mirror: `panel`, `live-theme`, `live-both` or `lagged`.
        turns: Mirror: the pairs of tokens shown before the final guess.
        moves: Mirror: `token` or `word`.
        games: How many each model plays. A larger number extends the runs.
        seed: The same seed gives the same result.
        layers: The layers to keep: a list, or text such as `embed,0,10-12`. By default, all.
        device: Where the models run. By default, CUDA if there is one.
        dtype: `float32` (the default), `bfloat16` or `float16`.
        batch_size: Sequences in one pass. By default, as many as free memory allows.
        base_url: The endpoint, if `other` is `openai:NAME`.
        request_options: Fields for the requests to it, as for `play`.
        trust_remote_code: Run the Python code that comes with the models.
        quantize: `8bit` or `4bit`, through bitsandbytes.
        backend: `auto`, `fast` or `plain`, as for `load_model`.
    """
    require_range("`games`", games, MIN_GROUPS, MAX_GAMES)
    kind = find_game(game)
    rules: dict[str, Any] = {"window": window, "turns": turns, "moves": moves}
    if game != "mirror":  # So that another game refuses only what was really asked of it.
        rules = {name: value for name, value in rules.items() if value != _MIRROR[name]}
    kind.against(other, kind.configure(**rules).model_dump())
    free_for_report(Path(out, "report.html"))
    commits = commits_in(Path(out).expanduser())
    loading = Loading(device, dtype, trust_remote_code, quantize, backend, commits)
    lobby = Lobby(kind, loading, batch_size, base_url, request_options=request_options)
    pair, name = load_pair(models, lobby, layers), other
    if other not in kind.rules_as_other:
        other = lobby.player(other)
        name, players = other.name, [model.revision for model in pair.values()]
        require_third_author(name, other.revision, players)
    lobby.require_options_used()

    folder, read_twice = Path(out).expanduser(), []
    keeping: dict[str, Any] = {"layers": layers, "batch_size": batch_size}
    for stream, (host, visitor) in enumerate(permutations(pair)):
        dealt = {"games": games, "seed": seed_of(seed, stream), **kind.against(other, rules)}
        at_home = folder / f"{host}-games"
        home = play(game, model=pair[host], out=at_home, **rules, **dealt, **keeping)
        visiting = folder / f"{host}-games-read-by-{visitor}"
        away = read("run", home, model=pair[visitor], out=visiting, **keeping)
        read_twice.append((home, away))

    settings = {**rules, "seed": seed, "other": name} | ({} if game == "mirror" else {"game": game})
    spec, device_in_use = ProbeSpec.of(seed=seed), pair["a"].device
    result = judge_crossed(read_twice, list(pair.values()), spec, settings, device_in_use)
    runs = [run for both in read_twice for run in both]
    page = report(runs, out=folder / "report.html").summary["report"]
    paths = [run.path for run in runs]
    return replace(result, summary={**result.summary, "runs": paths, "report": page})


def seed_of(seed: int, host: int) -> int:
    """With one seed, the third author would write the same tokens in both sets of games."""
    return 2 * seed + host


def require_third_author(name: str, revision: str, players: Sequence[str]) -> None:
    if revision in players:
        raise UsageError(
            f"`other` must be a third author, not {name} again: between two authors, each "
            "one's own tokens are the same label with its sign flipped."
        )


def judge_crossed(
    read_twice: Sequence[tuple[Run, Run]],
    models: Sequence[ModelLike],
    spec: ProbeSpec,
    settings: dict[str, Any],
    device: torch.device,
) -> Result:
    """Probe each model's games as it read them and as the other did, and save all five results."""
    attempt = max(run.attempt("crossed", settings) for both in read_twice for run in both)
    hosts = list(map(ModelReader, models))
    sweeps = [
        (_probe(home, spec, device, attempt, host), _probe(away, spec, device, attempt, visitor))
        for (home, away), host, visitor in zip(read_twice, hosts, hosts[::-1], strict=True)
    ]
    names = short_names([str(home.manifest.reader_name) for home, _ in read_twice])
    findings = home_advantage(names, sweeps, hosts, ALPHA / attempt)
    result = Result(name="crossed", **vars(replace(findings, settings=settings)))
    return _conclude(result, read_twice)


def _conclude(result: Result, read_twice: Sequence[tuple[Run, Run]]) -> Result:
    """The verdict rests on both sets of games, so each run keeps the other set's cautions too."""
    named = [[f"{run.path.name}: {note}" for note in run.cautions()] for run, _ in read_twice]
    saved = []
    for both, others in zip(read_twice, named[::-1], strict=True):
        verdicts, notes = cautioned(result.verdicts, others), [*others, *result.notes]
        saved += [run.conclude(replace(result, verdicts=verdicts, notes=notes)) for run in both]
    counted, cautions = max(saved, key=lambda each: each.attempt), [*named[0], *named[1]]
    verdict = counted.verdicts["self_specific"]
    return replace(
        counted,
        verdicts={"self_specific": replace(verdict, cautions=cautions)},
        notes=[*cautions, *(note for note in counted.notes if note not in verdict.cautions)],
    )


def _probe(run: Run, spec: ProbeSpec, device: torch.device, attempt: int, reader: Reader) -> Sweep:
    sweep = sweep_run(run, spec, device, attempt, reader)
    run.conclude(describe(sweep, spec))
    return sweep
