"""A run's five verdicts, from its games and its saved analyses."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from selfrec.core.findings import QUESTIONS, Verdict
from selfrec.core.game import Game, Record
from selfrec.results import Result

SOURCES = {
    "decodable": "probe",
    "beyond_surface": "probe",
    "self_specific": "crossed",
    "used": "steer",
}
"""The analysis whose saved result gives each verdict."""
_CROSSED = "selfrec crossed --model A --model B --other C --out DIR"


def gather_verdicts(
    folder: Path,
    game: Game,
    records: Sequence[Record],
    saved: Mapping[str, Result],
    has_activations: bool,
) -> dict[str, Verdict]:
    """A stale result gives no verdict."""
    if not records:
        empty = "The run holds no finished game. Run the command that made it again."
        return dict.fromkeys(QUESTIONS, Verdict.untested(empty))
    found = {"available": _available(game, records)}
    for name, analysis in SOURCES.items():
        result = saved.get(analysis)
        if result and not result.stale and name in result.verdicts:
            found[name] = result.verdicts[name]
        else:
            found[name] = _untested(folder, game, analysis, result, has_activations)
    return found


def given_once(
    found: Mapping[str, Verdict], saved: Mapping[str, Result], host: str | None
) -> dict[str, Verdict]:
    """`self_specific` is one test of two models, so of its four runs only the first gives it.

    `host` is the run's reader, if it played the games.
    """
    if found["self_specific"].answer == "not_tested" or "advantages" not in saved["crossed"].tables:
        return dict(found)
    first, second = saved["crossed"].tables["advantages"]["games_of"]
    if host and first in (host, Path(host).name):
        return dict(found)
    reason = (
        f"It is one test of the pair {first} and {second}, and no verdict of this run. It is given "
        f"once, with the games that {first} played and read."
    )
    return {**found, "self_specific": Verdict.untested(reason)}


def _available(game: Game, records: Sequence[Record]) -> Verdict:
    available = game.verdicts(records).get("available")
    if available is None:
        return Verdict.untested("This game has no ideal observer, so no command tests it.")
    if available.answer == "not_tested":
        return replace(available, reason=f"{available.reason} More games may settle it.")
    return available


def _untested(
    folder: Path, game: Game, analysis: str, result: Result | None, has_activations: bool
) -> Verdict:
    run, cause = shlex.quote(str(folder)), "The analysis was not run."
    if result:
        cause = (
            "The run has changed since it was analysed."
            if result.stale
            else f"The saved {analysis} result gives no verdict."
        )
    if analysis == "crossed":
        cause = cause if result else "This needs two models that read each other's games."
        return Verdict.untested(cause, _CROSSED)
    if analysis == "steer" and type(game).contrast is Game.contrast:
        return Verdict.untested("This game has no answer to intervene on, so no command tests it.")
    if not game.targets():
        cause = "This game gives a probe nothing to tell apart, so no command tests it."
        return Verdict.untested(cause)
    if analysis == "probe" and (untestable := game.targets()[0].untestable):
        return Verdict.untested(untestable)
    if not has_activations:
        reading = f"selfrec read run {run} --model M --out NEW"
        return Verdict.untested("The run holds no activations.", reading)
    return Verdict.untested(cause, f"selfrec {analysis} {run}")
