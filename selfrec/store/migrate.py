"""Opening what older releases stored, and marking the verdicts that their faults could change."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from selfrec.core.analysis import analysis_of
from selfrec.core.calls import Call
from selfrec.core.errors import UsageError
from selfrec.core.findings import IDEAL_OBSERVER, Verdict
from selfrec.results import Result
from selfrec.store.contents import RunContents

MENDED_IN = 3
"""The first format version whose runs and results have none of these faults."""
_SYSTEM_AS_USER = "System messages that were read as the start of the user's"


def result(saved: dict[str, Any], run_version: int, origin: dict[str, Any]) -> dict[str, Any]:
    """A result's file, with the fields that its format lacked."""
    # Format 1 kept one result of each name, and did not record whose it was.
    first: dict[str, Any] = {
        "attempt": 1,
        "version": None,
        "fitted": {},
        "file": f"{saved['name']}.json",
    }
    first["origin"] = origin if run_version == 1 else None
    second = {"format_version": 2, "analysis": saved["name"].partition("-")[0], "call": None}
    return first | second | saved


def verdict(name: str, saved: dict[str, Any]) -> dict[str, Any]:
    """A study's verdict, with the fields that its format lacked."""
    return {"lower_bound": name == "available" and saved["metric"] != IDEAL_OBSERVER} | saved


def remedy(run: RunContents, result: Result | None, fault: "Fault") -> str | None:
    """The command that makes an out-of-date result again, if its settings are enough for one."""
    if fault.is_in_games or result is None or "where" in result.settings:
        return None
    kind = analysis_of(result.analysis)
    given = {name: value for name, value in result.settings.items() if value is not None}
    if not kind.takes_one_run() or not set(given) <= set(kind.planned_options()):
        return None
    try:
        return Call.of(kind.name, kind.on([run.path], **given), [str(run.path)]).text
    except UsageError:
        return None


class Fault(NamedTuple):
    cause: str
    """Completes "Out of date: ..."."""
    is_in_games: bool = False
    """The run itself must be made again, and not only its analysis."""


def fault_of_run(run: RunContents) -> Fault | None:
    """It bears on every verdict, whenever that was made."""
    manifest, is_old = run.manifest, run.manifest.format_version < MENDED_IN
    records = (*manifest.models.values(), manifest.reader_model) if is_old else ()
    recipes = [record.recipe for record in records if record]
    causes = {
        "a system message was read as the user's": _SYSTEM_AS_USER in " ".join(run.game.notes),
        "8-bit activations then depended on later tokens and on the batch": any(
            recipe.quantize == "8bit" for recipe in recipes
        ),
        "Lineup's questions then showed texts of unequal length": _shows_uncut_texts(run),
        "an adapter that was switched or merged after loading was then not followed": any(
            recipe.adapter and recipe.adapter.in_memory for recipe in recipes
        ),
        "merged weights then got the adapter beside them a second time": any(
            not recipe.adapter and Path(recipe.weights.name, "adapter_config.json").is_file()
            for recipe in recipes
        ),
        "a hosted player's filtered or shortened calls were then scored as replies": is_old
        and any(player.startswith("openai:") for player in manifest.identity.players.values()),
    }
    return next((Fault(cause, True) for cause, holds in causes.items() if holds), None)


def _shows_uncut_texts(run: RunContents) -> bool:
    identity = run.manifest.identity
    if identity.game != "lineup" or identity.settings.get("whole_texts"):
        return False
    return any(record["leanings"] and "cut" not in record for record in run.records)


def fault_of_verdict(run: RunContents, result: Result, name: str) -> Fault | None:
    if (fault := fault_of_run(run)) or result.format_version >= MENDED_IN:
        return fault
    if run.game.asked(run.games):
        return Fault(
            "lengths were not always equalised, and some near copies were missed. Its file may "
            "also have been misread: if so, the command that read it now refuses this folder"
        )
    if run.games != run.records:
        return Fault("games on the same material counted as independent")
    over_words = name in ("beyond_surface", "self_specific") or "beyond_surface" in (
        result.settings.values()
    )
    if over_words and result.verdicts[name].answer == "yes":
        return Fault("its baseline did not see the prompt, or the words in context")
    return None


def marked(
    verdicts: Mapping[str, Verdict],
    fault_of: Callable[[str], Fault | None],
    command_for: Callable[[Fault], str | None] = lambda _: None,
) -> dict[str, Verdict]:
    found = dict(verdicts)
    for name, verdict in verdicts.items():
        if verdict.p is not None and not verdict.out_of_date and (fault := fault_of(name)):
            command = command_for(fault)
            where = ", into a new folder" * fault.is_in_games
            remedy = f"Next: {command}" if command else f"Repeat the command that made it{where}."
            reason = f"{verdict.sentence} Out of date: {fault.cause}. {remedy}"
            found[name] = replace(verdict, reason=reason, command=command, out_of_date=True)
    return found
