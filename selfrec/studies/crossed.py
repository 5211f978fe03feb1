"""`selfrec.crossed`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from typing import Any

from selfrec.analyses.crossed import CrossedAnalysis
from selfrec.core.analysis import MIN_GROUPS
from selfrec.core.calls import Call
from selfrec.core.errors import UsageError, require_range
from selfrec.core.game import find_game
from selfrec.core.spec import takes
from selfrec.models.torch_state import with_torch_defaults
from selfrec.reporting.report import free_for_report, report
from selfrec.results import Result
from selfrec.runner.calls import describe_call
from selfrec.runner.play import play, read
from selfrec.runner.players import Players, loader
from selfrec.runner.spec import MAX_GAMES
from selfrec.studies.pair import load_pair
from selfrec.studies.spec import CrossedSpec


@takes(CrossedSpec)
@with_torch_defaults
def crossed(spec: CrossedSpec) -> Result:
    require_range("`games`", spec.games, MIN_GROUPS, MAX_GAMES)
    game, other, folder = spec.game, spec.other, Path(spec.out).expanduser()
    kind, usual = find_game(game), CrossedSpec.model_fields
    rules: dict[str, Any] = {"window": spec.window, "turns": spec.turns, "moves": spec.moves}
    if game != "mirror":  # So that another game refuses only what was really asked of it.
        rules = {name: value for name, value in rules.items() if value != usual[name].default}
    kind.against(other, kind.configure(**rules).model_dump())
    free_for_report(folder / "report.html")
    players = Players(kind, loader(spec, folder), spec)
    pair, name = load_pair(spec.models, players, spec.layers), other
    if other not in kind.rules_as_other:
        other = players.player(other)
        name = other.name
        require_third_author(name, other.revision, [model.revision for model in pair.values()])
    players.require_options_used()

    seed, read_twice = spec.seed, []
    keeping: dict[str, Any] = {"layers": spec.layers, "batch_size": spec.batch_size}
    for stream, (host, visitor) in enumerate(permutations(pair)):
        dealt = {"games": spec.games, "seed": seed_of(seed, stream), **kind.against(other, rules)}
        at_home = folder / f"{host}-games"
        home = play(kind, model=pair[host], out=at_home, **rules, **dealt, **keeping)
        visiting = folder / f"{host}-games-read-by-{visitor}"
        away = read("run", home, model=pair[visitor], out=visiting, **keeping)
        read_twice.append((home, away))

    settings = {**rules, "seed": seed, "other": name} | ({} if game == "mirror" else {"game": game})
    seated = {"models": players.resolve(spec.models), "other": other}
    call = describe_call(Call(function="crossed"), spec, spec.given() | seated)
    runs = [run for both in read_twice for run in both]
    loaded = {"models": tuple(pair.values()), "device": pair["a"].device}
    result = CrossedAnalysis.on(runs, seed=seed, design=settings, call=call, **loaded).result()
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
