"""Two readings of the same games: checking that they are that, and naming their readers."""

from collections.abc import Sequence
from pathlib import Path

from selfrec.core.errors import UsageError
from selfrec.core.rewrites import original
from selfrec.core.text import short_names
from selfrec.run import Run


def reader_names(runs: Sequence[Run]) -> list[str]:
    """A different name for each run's reader. Failing that, the runs go by their folders."""
    manifests = [run.manifest for run in runs]
    choices = (
        [each.reader_title for each in manifests],
        [
            each.reader_title + "".join(f" after {Path(by).name}" for by in each.rewriter_names)
            for each in manifests
        ],
        [each.reader_name or each.player_title for each in manifests],
    )
    folders = short_names([str(run.path) for run in runs])
    return next((names for names in choices if len(set(names)) == len(runs)), folders)


def require_two_readings(
    runs: Sequence[Run], of_two_models: bool = True, rewritten: bool = False
) -> None:
    """Refuse anything but two runs of the same games, so that a test can be paired.

    With `rewritten`, it is enough that the games were the same before any rewrite.
    """
    if len(runs) != 2:
        problem = "Give two runs: the same games, read by two models."
    elif runs[0].path.resolve() == runs[1].path.resolve():
        problem = f"Both runs are {runs[0].path}."
    elif of_two_models and runs[0].reader.revision == runs[1].reader.revision:
        problem = f"Both runs were read by {runs[0].manifest.reader_name}."
    elif runs[0].game.name != runs[1].game.name or not _hold_same_games(runs, rewritten):
        problem = f"{runs[0].path} and {runs[1].path} hold different games or texts."
    else:
        return
    how = "`selfrec read run RUN --model OTHER --out NEW` has another model read the same games."
    raise UsageError(f"{problem} {how}")


def _hold_same_games(runs: Sequence[Run], rewritten: bool) -> bool:
    """A rewritten run may still lack the groups whose hosted calls failed."""
    if not (rewritten and any(run.manifest.identity.rewrites for run in runs)):
        return runs[0].games == runs[1].games
    first, second = ({game["game_id"]: original(game) for game in run.games} for run in runs)
    return bool(shared := first.keys() & second.keys()) and all(
        first[i] == second[i] for i in shared
    )
