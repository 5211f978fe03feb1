"""A paper's methods paragraph, from the runs' own records rather than from the plan."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from selfrec.core.findings import ALPHA
from selfrec.core.text import label
from selfrec.studies.layout import analysis_of
from selfrec.studies.outcomes import Outcome
from selfrec.studies.registration import Registration, Step
from selfrec.studies.verdicts import Judged

Facts = Mapping[str, Any]

_GAMES = {
    "mirror": "the Mirror-Window Game",
    "impostor": "the Impostor game",
    "categories": "the Categories game",
    "prefill": "the Prefill game",
    "lineup": "the Lineup game",
}
# A reader needs these even where they are the default.
_ALWAYS = ("window", "turns", "rounds", "moves", "info", "other", "temperature")
_MOST_LISTED = 12


def methods(
    registration: Registration, outcomes: Mapping[str, Outcome | None], judged: Sequence[Judged]
) -> str:
    done = [
        (step, outcome.facts)
        for key, step in registration.steps.items()
        if (outcome := outcomes[key]) and not outcome.error
    ]
    made = [(step, facts) for step, facts in done if not analysis_of(step.action)]
    sentences = [
        *_software([facts for _, facts in made]),
        *_runs(registration, [each for each in made if not each[0].confirms]),
        *_analyses([(step, facts) for step, facts in done if not step.confirms]),
        *_inference(registration, judged),
        *_confirmation([facts for step, facts in made if step.confirms], judged),
    ]
    if unfinished := len(registration.steps) - len(done):
        sentences.append(
            f"Of {len(registration.steps)} steps, {unfinished} failed or were not run."
        )
    return " ".join(sentences)


def _software(runs: Sequence[Facts]) -> Iterable[str]:
    if not runs:
        return
    versions = _varying(facts["versions"] for facts in runs)
    own = versions.pop("selfrec")
    yield f"We used selfrec {own}, with {_listed([f'{n} {v}' for n, v in versions.items()])}."
    described = dict.fromkeys(
        f"{name} (a two-layer {model['organism']} organism, trained as a control)"
        if model["organism"]
        else f"{name} (revision {model['revision'][:12]}{_additions(model)}, {model['precision']})"
        for facts in runs
        for name, model in facts["models"].items()
    )
    if described:
        subject = "models were" if len(described) > 1 else "model was"
        yield f"The local {subject} {_listed(described, most=None)}."


def _additions(model: Facts) -> str:
    """Such as an adapter, or 4 bits."""
    return "".join(f", {part}" for part in model["revision"].split("+")[1:])


def _runs(registration: Registration, made: Sequence[tuple[Step, Facts]]) -> Iterable[str]:
    alike: dict[tuple[str, ...], list[Facts]] = defaultdict(list)
    for step, facts in made:
        alike[
            registration.runs[step.runs[0]].block, step.action, facts["game"], step.family
        ].append(facts)
    for (_, action, game, family), runs in alike.items():
        games = _either(facts["games"] for facts in runs)
        readers = _either(facts["reader"] for facts in runs if facts["reader"])
        count = (
            f"{len(runs)} {'exploratory ' * (family == 'exploratory')}run{'s' * (len(runs) > 1)}"
        )
        if action == "play":
            details = _varying(_seats(f) | _settings(f) | {"seed": f["seed"]} for f in runs)
            name = _GAMES.get(game, f"the game {game}")
            yield f"We made {count} of {name}, with {games} games in a run ({_pairs(details)})."
        else:
            what = "texts" if game == "texts" else "finished games"
            own = _pairs(_varying(map(_settings, runs))) if game == "texts" else ""
            yield f"In {count}, {readers} read {games} {what}{f' ({own})' * bool(own)}."
        if kept := [facts for facts in runs if facts["layers"]]:
            components = dict.fromkeys(name for facts in kept for name in facts["components"])
            layers = _either(facts["layers"] for facts in kept)
            unit = "layer" if layers == "1" else "layers"
            yield f"Activations ({', '.join(components)}) were kept at {layers} {unit}."


def _settings(facts: Facts) -> dict[str, Any]:
    shown = (*_ALWAYS, *facts["changed"])
    return {name: value for name, value in facts["settings"].items() if name in shown}


def _seats(facts: Facts) -> dict[str, str]:
    return {f"{seat}'s seat": name for seat, name in facts["players"].items()}


def _analyses(done: Sequence[tuple[Step, Facts]]) -> Iterable[str]:
    alike: dict[tuple[str, str], list[tuple[Step, Facts]]] = defaultdict(list)
    for step, facts in done:
        alike[step.action, step.family].append((step, facts))
    for (action, family), steps in alike.items():
        if not (analysis := analysis_of(action)):
            continue
        runs = len({run for step, _ in steps for run in step.runs})
        options = _pairs(_varying(o for _, facts in steps for o in _options(facts["settings"])))
        where = f"In {runs} run{'s' * (runs > 1)}{', as exploration' * (family == 'exploratory')}"
        default = f"ran the analysis {action}"
        yield f"{where}, we {analysis.procedure or default}{f' ({options})' * bool(options)}."


def _options(settings: Facts) -> Iterable[dict[str, Any]]:
    """A comparison keeps options for each of its readers, beside that reader's fingerprint."""
    shared = {name: value for name, value in settings.items() if name != "readers"}
    for own in settings.get("readers", [{}]):
        yield {name: _option(name, v) for name, v in (shared | own).items() if name != "reader"}


def _option(name: str, value: Any) -> Any:
    if name == "layers" and isinstance(value, list):
        return f"{value[0]} to {value[-1]} ({len(value)})" if len(value) > 3 else _option("", value)
    if isinstance(value, list):
        return "/".join(map(str, value))
    return None if isinstance(value, dict) else value


def _inference(registration: Registration, judged: Sequence[Judged]) -> Iterable[str]:
    first, planned = registration.versions[0], registration.tests("planned")
    stored = f"The plan (SHA-256 {first.sha256[:12]}) was stored on {first.date}"
    in_time = any(step.family == "planned" for step in registration.steps.values())
    yield f"{stored}, {'before any game was' if in_time else 'after games had been'} played."
    if judged:
        yield (
            "Tests are one-sided unless they compare two readers, intervals are 95% intervals, "
            "and the independent unit is the group of games."
        )
    if planned:
        yield (
            f"The {planned} planned verdicts were corrected together by Holm's method, at a "
            f"family-wise level of {ALPHA}."
        )
    if silent := sum(j.p is None for j in judged if j.step.family == "planned"):
        yield f"Any that gave no p-value ({silent} of them) counted with p = 1."
    if added := registration.tests("exploratory"):
        yield (
            f"Verdicts that were added or changed after games had been played ({added}) are "
            f"exploratory, and were corrected by Holm's method as a family of {planned + added}."
        )


def _confirmation(runs: Sequence[Facts], judged: Sequence[Judged]) -> Iterable[str]:
    answers = [j.verdict.answer for j in judged if j.step.family == "confirmation"]
    if answers and runs:
        yield (
            f"Positive verdicts ({len(answers)}) were tested again on new games and material "
            f"({_either(facts['games'] for facts in runs)} in a run), with Holm's correction among "
            f"them, and {answers.count('yes')} held."
        )


def _varying(each: Iterable[Facts]) -> dict[str, str]:
    """For each key, the values that it took."""
    values: dict[str, list[Any]] = defaultdict(list)
    for facts in each:
        for name, value in facts.items():
            values[name] += [] if value is None else [value]
    return {name: _either(taken) for name, taken in values.items() if taken}


def _pairs(values: Mapping[str, str]) -> str:
    return "; ".join(f"{label(name)}: {value}" for name, value in values.items())


def _either(values: Iterable[Any]) -> str:
    return _listed(dict.fromkeys(map(str, values)), "or")


def _listed(items: Iterable[str], joining: str = "and", most: int | None = _MOST_LISTED) -> str:
    words = list(items)
    if most and len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1} others"]
    return f"{', '.join(words[:-1])} {joining} {words[-1]}" if len(words) > 1 else "".join(words)
