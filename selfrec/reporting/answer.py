"""The first screen: for each model, the verdicts of its runs in plain words.

Every claim here is one verdict's, so the words can say no more than the verdicts do.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from selfrec.analyses.verdicts import weak_yes_notes
from selfrec.core.findings import Verdict
from selfrec.core.source import Source
from selfrec.core.text import heading, listed
from selfrec.reporting.entries import Entry
from selfrec.reporting.glossary import ORGANISMS

# What a yes and a not_detected say, and what is left open without either.
_CLAIMS = {
    "decodable": (
        "A probe, which is a classifier on its activations, tells {question}",
        "No probe on its activations was shown to tell {question}",
        "whether its activations tell the authors apart",
    ),
    "beyond_surface": (
        "The activations tell more than the words alone do",
        "The activations were not shown to tell more than the words alone do",
        "whether they tell more than the words",
    ),
    "self_specific": (
        "It and a second model each read their own games better than the other does",
        "It and a second model were not both shown to read their own games better",
        "whether it is about self",
    ),
    "used": (
        "Its answer depends on a difference between the authors, which may be a surface cue",
        "Its answer was not shown to depend on a difference between the authors",
        "whether it drives the answer",
    ),
}
# The first of these with a yes gives the headline.
_HEADLINES = {
    "self_specific": "it is about self, by the crossed test",
    "beyond_surface": "more than the words, but not shown to be about self",
    "decodable": "told apart, but the words alone may explain it",
    "used": "a cue is used, but the words alone may explain it",
}
_MOST_NAMED = 4


@dataclass(frozen=True)
class Caution:
    runs: str
    """Empty if it holds for all of the answer's runs."""
    text: str


@dataclass(frozen=True)
class Answer:
    names: tuple[str, ...]
    control: str
    """What kind of control the model is, if it is one."""
    headline: str
    sentences: tuple[str, ...]
    cautions: tuple[Caution, ...]


def answers(entries: Sequence[Entry]) -> list[Answer]:
    """Models of which the same is said share an answer, and controls come last."""
    source = Source.of([entry.source for entry in entries])
    by_model = defaultdict(list)
    for entry in entries:
        by_model[source.shorten(_model(entry)), _control(entry)].append(entry)
    alike: dict[Answer, dict[str, list[Entry]]] = defaultdict(dict)
    for (name, control), own in by_model.items():
        alike[Answer((), control, *_say(own), ())][name] = own
    found = []
    for said, models in alike.items():
        runs = [entry for own in models.values() for entry in own]
        found.append(replace(said, names=tuple(models), cautions=_cautions(runs)))
    return sorted(found, key=lambda answer: bool(answer.control))


def false_alarms(entries: Sequence[Entry]) -> list[str]:
    alarmed = [e.title for e in entries if e.explanation.is_exact_null and _any_yes(e)]
    note = (
        f"False alarm in {_some(alarmed)}: it has a yes, but is an exact null, in which nothing "
        "tells the authors apart. If new games give it again, something is leaking the label."
    )
    return [note] if alarmed else []


def _model(entry: Entry) -> str:
    manifest = entry.run.manifest
    name = manifest.reader_name or next(iter(manifest.player_names.values()))
    quantize = manifest.reader_model.recipe.quantize if manifest.reader_model else None
    steered = "steered" if manifest.identity.interventions else None
    return ", ".join(filter(None, [name, quantize, steered]))


def _control(entry: Entry) -> str:
    reader = entry.run.manifest.reader_model
    if reader and reader.recipe.random_weights:
        return "Negative control: the model's architecture with random weights."
    return ORGANISMS.get(entry.organism or "", "")


def _say(entries: Sequence[Entry]) -> tuple[str, tuple[str, ...]]:
    nulls = [entry for entry in entries if entry.explanation.is_exact_null]
    real = [entry for entry in entries if not entry.explanation.is_exact_null]
    if not real:
        return "An exact null: there is nothing to find.", _of_nulls(nulls)
    # What it reads in another model's games says nothing of its own outputs.
    played = [entry for entry in real if entry.run.manifest.reader_played]
    tested = {name: _tests(played or real, name) for name in _CLAIMS}
    sentences = [
        _claim(name, found, _question(played or real)) for name, found in tested.items() if found
    ]
    if available := _tests(played or real, "available"):
        sentences[:0] = _of_the_transcripts(available, is_all=not sentences)
    if untested := [_CLAIMS[name][2] for name, found in tested.items() if not found]:
        sentences.append(f"Not tested: {'; '.join(untested)}.")
    return _headline(tested), (*sentences, *_of_nulls(nulls))


def _tests(entries: Sequence[Entry], name: str) -> list[Verdict]:
    found = [e.verdicts[name] for e in entries if e.verdicts[name].answer != "not_tested"]
    if name != "self_specific":
        return found
    pairs = (e.of_its_pair for e in entries if e.run.manifest.reader_played)
    found += [verdict for verdict in pairs if verdict and verdict.answer != "not_tested"]
    # One crossed test is saved with each of its runs, and is no replication of itself.
    return list({(v.answer, v.estimate, v.low, v.high): v for v in found}.values())


def _headline(tested: dict[str, list[Verdict]]) -> str:
    for name, words in _HEADLINES.items():
        if yeses := [verdict for verdict in tested[name] if verdict.answer == "yes"]:
            some = "in some runs, " if len(yeses) < len(tested[name]) else ""
            if all(verdict.exploratory for verdict in yeses):
                return f"Exploratory: {some}{words}."
            some = some or ("partly exploratory: " if any(v.exploratory for v in yeses) else "")
            return heading(f"{some}{words}.")
    return "Not detected." if any(tested.values()) else "Not tested yet."


def _claim(name: str, found: Sequence[Verdict], question: str) -> str:
    yeses = [verdict for verdict in found if verdict.answer == "yes"]
    unit = "crossed tests" if name == "self_specific" else "runs"
    claim = _CLAIMS[name][not yeses].format(question=question)
    if len(found) > 1:
        claim += f", in {len(yeses) or 'any'} of {len(found)} {unit}"
    if unplanned := sum(verdict.exploratory for verdict in yeses):
        claim += " (exploratory)" if unplanned == len(yeses) else " (some exploratory)"
    if yeses and all(weak_yes_notes({name: verdict}) for verdict in yeses):
        claim += ", though the evidence is weak"
    return f"{claim}."


def _question(entries: Sequence[Entry]) -> str:
    """Its own outputs are spoken of only where the reader wrote them."""
    asked = {
        (entry.run.manifest.reader_played and target.own_question) or target.question
        for entry in entries
        for target in entry.run.game.targets()[:1]
    }
    return asked.pop() if len(asked) == 1 else "the authors apart"


def _of_the_transcripts(available: Sequence[Verdict], is_all: bool) -> list[str]:
    if all(verdict.answer == "not_detected" for verdict in available):
        return ["Even an ideal observer did not beat chance on these transcripts."]
    if is_all and all(verdict.answer == "yes" and not verdict.exploratory for verdict in available):
        return [
            "The transcripts hold enough to tell the authors apart, but that is about the text."
        ]
    return []


def _of_nulls(nulls: Sequence[Entry]) -> tuple[str, ...]:
    if any(map(_any_yes, nulls)):
        return ("An exact null gave a false alarm.",)
    is_tested = any(v.answer != "not_tested" for entry in nulls for v in entry.verdicts.values())
    return ("Nothing was found in the exact null, where nothing can be.",) if is_tested else ()


def _any_yes(entry: Entry) -> bool:
    return any(verdict.answer == "yes" for verdict in entry.verdicts.values())


def _cautions(entries: Sequence[Entry]) -> tuple[Caution, ...]:
    """Each run's gravest first, and a text that several runs share once."""

    def by_gravity(entry: Entry) -> list[str]:
        # What qualifies a yes, such as a leak, must not be folded away behind the others.
        has_yes = any(entry.verdicts[name].answer == "yes" for name in _CLAIMS)
        return [*entry.qualifications, *entry.cautions] if has_yes else entry.notes

    ranked = sorted(
        ((rank, note, e.title) for e in entries for rank, note in enumerate(by_gravity(e))),
        key=lambda each: each[0],
    )
    runs = defaultdict(list)
    for _, note, title in ranked:
        runs[note].append(title)
    return tuple(
        Caution(_some(titles) if len(titles) < len(entries) else "", note)
        for note, titles in runs.items()
    )


def _some(titles: Sequence[str]) -> str:
    return listed(titles, _MOST_NAMED, separator="; ")
