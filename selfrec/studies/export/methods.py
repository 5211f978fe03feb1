"""A paper's methods paragraph, from manifests and stored results rather than from the plan."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from selfrec.core.analysis import analysis_of
from selfrec.core.findings import ALPHA
from selfrec.core.game import options_of
from selfrec.core.recipes import ModelRecord
from selfrec.core.spec import flag_of
from selfrec.core.text import counted, label, listed
from selfrec.run import Run
from selfrec.store.study import Results
from selfrec.studies.registration import Registration, Step
from selfrec.studies.tables import only, without
from selfrec.studies.verdicts import CorrectedTest

_MOST_LISTED = 12
_ADAPTERS = {
    "after": "Teaching the true answers",
    "placebo": "Teaching shuffled answers, as a placebo",
    "peer": "Teaching another model the true answers, as a peer control",
}
_SAID_IN_WORDS = ("placebo", "checkpoints")


def methods(
    registration: Registration,
    runs: Mapping[str, Run],
    results: Mapping[str, Results],
    tests: Sequence[CorrectedTest],
) -> str:
    steps = registration.steps
    made = [step for step in steps.values() if step.makes_run and step.runs[0] in runs]
    analysed = [(s, results[key]) for key, s in steps.items() if results[key] and not s.makes_run]
    arms = {key: run.arm.name for key, run in registration.runs.items() if run.arm}

    def is_main(step: Step) -> bool:
        return not (step.confirms or registration.runs[step.runs[0]].is_aside)

    repeats = [registration.runs[s.runs[0]].games for s in made if s.family == "confirmation"]
    sentences = [
        *_software([run for key, run in runs.items() if arms.get(key) != "checkpoint"]),
        *_teaching(registration, runs, results),
        *_runs(registration, runs, list(filter(is_main, made))),
        *_analyses([(step, found) for step, found in analysed if is_main(step)]),
        *_inference(registration, tests),
        *_confirmation(repeats, tests),
    ]
    if unfinished := len(steps) - len(made) - len(analysed):
        sentences.append(f"Of {len(steps)} steps, {unfinished} failed or were not run.")
    return " ".join(sentences)


def _software(runs: Sequence[Run]) -> Iterable[str]:
    if not runs:
        return
    versions = _varying(run.manifest.versions for run in runs)
    own = versions.pop("selfrec")
    yield f"We used selfrec {own}, with {listed([f'{n} {v}' for n, v in versions.items()])}."
    described = []
    for manifest in (run.manifest for run in runs):
        if manifest.reader_model:
            described.append(_model(str(manifest.reader_name), manifest.reader_model))
        described += [_model(manifest.player_names[s], m) for s, m in manifest.models.items()]
    if described := list(dict.fromkeys(described)):
        subject = "models were" if len(described) > 1 else "model was"
        yield f"The local {subject} {listed(described)}."


def _model(name: str, model: ModelRecord) -> str:
    if model.organism:
        return f"{name} (a two-layer {model.organism} organism, trained as a control)"
    revision = model.recipe.revision
    name += f" on {model.recipe.weights.name}" if model.recipe.adapter else ""
    additions = revision.split("+")[1:]  # Such as an adapter, or 4 bits.
    return f"{name} (revision {', '.join([revision[:12], *additions, model.precision])})"


def _teaching(
    registration: Registration, runs: Mapping[str, Run], results: Mapping[str, Results]
) -> Iterable[str]:
    arms = [run.arm for run in registration.runs.values() if run.arm]
    taught = {arm.by: arm.name for arm in arms if arm.name in _ADAPTERS and results[arm.by]}
    sources = {registration.steps[key].runs[0] for key in taught}
    if not (lessons := [run for key, run in runs.items() if key in sources]):
        return
    options = _varying(own for key in taught for own in _options(results[key][""].settings))
    shown = without(options, _SAID_IN_WORDS)
    games = _either(results[key][""].summary["games"] for key in taught)
    yield (
        f"We taught LoRA adapters ({_pairs(shown)}) on {games} games of "
        f"{_either(map(_game, lessons))} ({_details(lessons)}). No taught model was tested on "
        "their material."
    )
    for name, what in _ADAPTERS.items():
        drifts = sorted(results[k][""].summary["drift"] for k in taught if taught[k] == name)
        if drifts:
            span = " to ".join(dict.fromkeys(f"{drift:.2g}" for drift in (drifts[0], drifts[-1])))
            yield f"{what} ({counted(len(drifts), 'adapter')}) gave a drift of {span}."
    yield "Drift is the KL divergence from the base model on ordinary text, in nats a token."
    measured = filter(None, (registration.runs[key].arm for key in runs))
    if steps := sorted({arm.step for arm in measured if arm.name == "checkpoint"}):
        yield (
            f"Checkpoints (steps: {listed(list(map(str, steps)), _MOST_LISTED)}) were measured "
            "for a descriptive curve, and not tested."
        )


def _runs(registration: Registration, runs: Mapping[str, Run], made: list[Step]) -> Iterable[str]:
    alike: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for step in made:
        key = step.runs[0]
        block, game = registration.runs[key].block, runs[key].game.name
        alike[block, step.action, game, step.family].append(key)
    played = {(block, game) for block, action, game, _ in alike if action == "play"}
    for (block, action, game, family), keys in alike.items():
        these, games = [runs[k] for k in keys], _either(registration.runs[k].games for k in keys)
        count = counted(len(keys), "exploratory run" if family == "exploratory" else "run")
        name, details = _game(these[0]), _details(these)
        if action == "play":
            yield f"We made {count} of {name}, with {games} games in a run ({details})."
        else:
            readers = _either(run.manifest.reader_name for run in these)
            what = "texts" if game == "texts" else f"games of {name}"
            if (block, game) in played:
                yield f"In {count}, {readers} read those games again ({games} in a run)."
            else:
                yield f"In {count}, {readers} read {games} existing {what} ({details})."
            if names := [", then ".join(n) for run in these if (n := run.manifest.rewriter_names)]:
                yield (
                    f"In {len(names)} of these, every author's texts were first rewritten, by "
                    f"{_either(names)}. A group was left out if any of its rewrites failed."
                )
        if kept := [run for run in these if run.layers]:
            components = dict.fromkeys(name for run in kept for name in run.components)
            layers = _either(len(run.layers) for run in kept)
            unit = "layer" if layers == "1" else "layers"
            some = f", in {len(kept)} of these runs" * (len(kept) < len(these))
            yield f"Activations ({', '.join(components)}) were kept at {layers} {unit}{some}."


def _game(run: Run) -> str:
    return run.game.full_name or f"the game {run.game.name}"


def _details(runs: Iterable[Run]) -> str:
    return _pairs(_varying(_how_played(run) | _settings(run) | _inputs(run) for run in runs))


def _how_played(run: Run) -> dict[str, Any]:
    identity, names = run.manifest.identity, run.manifest.player_names
    part = {"part": identity.part_read or identity.part}
    if run.game.read_from:
        return part
    seats = {f"{seat}'s seat": names[seat] for seat in identity.players}
    return seats | {"seed": identity.seed} | part


def _settings(run: Run) -> dict[str, Any]:
    """The main ones, and any other that the user changed."""
    options = options_of(type(run.game)).options()
    changed = run.game.model_dump(exclude_defaults=True).keys() & options.keys()
    shown = {*run.game.main_settings, *changed} - {*_file_options(run), "notes"}
    return {k: _option(k, v) for k, v in run.manifest.identity.settings.items() if k in shown}


def _inputs(run: Run) -> dict[str, str]:
    """The user's own questions, prompts, texts and so on, of which a run keeps the content."""
    call = run.manifest.call
    given = only(call.options, _file_options(run)) if call else {}
    if call and call.function == "read" and call.arguments[0] != "run":
        given["source"] = call.arguments[-1]
    return {
        name: f"from {PurePath(value).name}" if isinstance(value, str) else "as the plan gives them"
        for name, value in given.items()
    }


def _file_options(run: Run) -> list[str]:
    options = options_of(type(run.game)).options()
    return [name for name, field in options.items() if flag_of(field).names == "file"]


def _analyses(done: Sequence[tuple[Step, Results]]) -> Iterable[str]:
    alike: dict[tuple[str, str], list[tuple[Step, Results]]] = defaultdict(list)
    for step, results in done:
        alike[step.action, step.family].append((step, results))
    for (action, family), steps in alike.items():
        runs = counted(len({run for step, _ in steps for run in step.runs}), "run")
        if analysis_of(action).subject == "two readings":
            runs = counted(len({tuple(step.runs) for step, _ in steps}), "pair") + " of runs"
        # A crossed design's options are those of its probes.
        described = (found.get(step.runs[0]) or found.get("") for step, found in steps)
        options = _pairs(_varying(o for r in described if r for o in _options(r.settings)))
        where = f"In {runs}{', as exploration' * (family == 'exploratory')}"
        procedure = analysis_of(action).procedure or f"ran the analysis {action}"
        yield f"{where}, we {procedure}{f' ({options})' * bool(options)}."


def _options(settings: Mapping[str, Any]) -> Iterable[dict[str, Any]]:
    """A comparison keeps options for each of its readers, beside that reader's fingerprint."""
    shared = without(settings, ["readers"])
    for own in settings.get("readers", [{}]):
        yield {name: _option(name, v) for name, v in (shared | own).items() if name != "reader"}


def _option(name: str, value: Any) -> Any:
    if name == "layers" and isinstance(value, list):
        return f"{value[0]} to {value[-1]} ({len(value)})" if len(value) > 3 else _option("", value)
    if isinstance(value, list) and len(value) > _MOST_LISTED:
        return f"a list of {len(value)}"
    if isinstance(value, list):
        named = (each.get("name") if isinstance(each, dict) else each for each in value)
        return "/".join(map(str, named)) or "none"
    return None if isinstance(value, dict) else value


def _inference(registration: Registration, tests: Sequence[CorrectedTest]) -> Iterable[str]:
    first, planned = registration.versions[0], registration.tests("planned")
    stored = f"The plan (SHA-256 {first.sha256[:12]}) was stored on {first.date}"
    in_time = any(step.family == "planned" for step in registration.steps.values())
    # The games that it reads may be older than the plan.
    when = "before any of its runs was made" if in_time else "after games had been played"
    yield f"{stored}, {when}."
    if tests:
        compares = any(each.step.action == "compare" for each in tests)
        but = ", except those of whether two readings differ" * compares
        yield (
            f"Tests are one-sided{but}. Intervals are 95% intervals, and the independent unit is "
            "the group of games."
        )
    if planned == 1:
        yield f"The one planned verdict was tested at a level of {ALPHA}."
    elif planned:
        yield (
            f"The {planned} planned verdicts were corrected together by Holm's method, at a "
            f"family-wise level of {ALPHA}."
        )
    if silent := sum(t.p is None for t in tests if t.step.family == "planned"):
        yield f"Any that gave no p-value ({silent} of them) counted with p = 1."
    if again := sum(t.verdict.exploratory for t in tests if t.step.family == "planned"):
        yield (
            f"Any that asked a run the same question again ({again} of them) was first corrected "
            "as a further attempt, and is marked exploratory."
        )
    if added := registration.tests("exploratory"):
        yield (
            f"Verdicts that were added or changed after games had been played ({added}) are "
            f"exploratory, and were corrected by Holm's method as a family of {planned + added}."
        )


def _confirmation(games: Sequence[int], tests: Sequence[CorrectedTest]) -> Iterable[str]:
    again = [t.verdict.answer for t in tests if t.step.family == "confirmation" and t.p is not None]
    positive = sum(t.verdict.answer == "yes" for t in tests if not t.step.confirms)
    if again and games:
        yield (
            f"Of {counted(positive, 'positive verdict')}, we tested {len(again)} again on new "
            f"games and material ({_either(games)} in a run), with Holm's correction among them, "
            f"and {again.count('yes')} held."
        )


def _varying(each: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """For each key, the values that it took."""
    values: dict[str, list[Any]] = defaultdict(list)
    for mapping in each:
        for name, value in mapping.items():
            values[name] += [] if value is None else [value]
    return {name: _either(taken) for name, taken in values.items() if taken}


def _pairs(values: Mapping[str, str]) -> str:
    return "; ".join(f"{label(name)}: {value}" for name, value in values.items())


def _either(values: Iterable[Any]) -> str:
    return listed(list(dict.fromkeys(map(str, values))), _MOST_LISTED, conjunction="or")
