"""Before and after: the answer for a model that was taught, or whose texts were rewritten."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath

from selfrec.core.analysis import analysis_of, owners
from selfrec.core.findings import Question, Verdict
from selfrec.core.text import capitalised, cell, evidence
from selfrec.reporting.answer import (
    Answer,
    about_repeats,
    is_preference,
    repeats_of,
    status_of,
    target_of,
    words_of,
)
from selfrec.reporting.entries import Entry, questions_of

_CONTROLS = {
    "placebo": "The placebo is the same model, taught shuffled answers.",
    "peer": "The peer is another model, taught the same answers.",
}
_ALSO_YES = {
    "placebo": "The placebo says yes too.",
    "peer": "The peer says yes too, so what was learnt need not be about the model itself.",
}
_BY_LUCK = "The difference itself was {}, and two answers can differ by luck."


def changes(entries: Sequence[Entry]) -> Iterator[Answer]:
    first = [entry for entry in entries if not entry.confirms]
    for after in first:
        if arms := _taught(after, first):
            yield from _answer("teaching", arms, entries)
        elif arms := _rewritten(after, first):
            by = PurePath(after.run.manifest.rewriter_names[-1]).name
            yield from _answer(f"rewriting by {by}", arms, entries)


def _taught(after: Entry, entries: Sequence[Entry]) -> dict[str, Entry]:
    if not (after.planned and after.planned.before and after.grid["arm"] == "after"):
        return {}
    before = after.planned.before
    alike = (e for e in entries if e.planned and e.planned.before == before)
    arms = {e.grid["arm"]: e for e in alike if {**e.grid, "arm": "after"} == after.grid}
    return next(({"before": entry} | arms for entry in entries if entry.title == before), {})


def _rewritten(after: Entry, entries: Sequence[Entry]) -> dict[str, Entry]:
    """Beside the same model's reading of the same games, before their last rewrite."""
    rewrites = after.run.manifest.identity.rewrites
    for entry in entries if rewrites else ():
        is_earlier = entry.run.manifest.identity.rewrites == rewrites[:-1]
        if is_earlier and entry.model == after.model and entry.plays & after.plays:
            return {"before": entry, "after": after}
    return {}


def _answer(change: str, arms: Mapping[str, Entry], entries: Sequence[Entry]) -> Iterator[Answer]:
    """It is about the first answer that changed, or else the strongest `yes`."""
    before, after = arms["before"], arms["after"]
    pairs = {
        question: (before.verdict(name), after.verdict(name))
        for name, question in questions_of([before, after]).items()
        if words_of(question).headline and not is_preference(after, question)
    }
    pairs = {q: both for q, both in pairs.items() if all(v.answer != "not_tested" for v in both)}
    if change == "teaching":  # It is the spoken answer that is taught.
        pairs = {q: v for q, v in pairs.items() if owners()[q.name].subject == "games"} or pairs
    if not pairs or before.explanation.is_exact_null:
        return

    def rank(question: Question) -> tuple[bool, int]:
        then, now = (verdict.answer == "yes" for verdict in pairs[question])
        return then == now, -words_of(question).strength * (then and now)

    question = min(pairs, key=rank)
    (then, now), words = pairs[question], words_of(question)
    said = (words.yes if now.answer == "yes" else words.no).format(question=target_of([after]))
    when = "before and after" if then.answer == now.answer else "after"
    held = repeats_of(question, entries, [after.title])
    headline = (
        f"{status_of([then, now], held)}{when} {change}, {said[0].lower()}{said[1:]} "
        f"({now.metric or 'estimate'}: {cell(then.estimate)} before, {cell(now.estimate)} after)."
    )
    tests = {name: _differences(arm, before) for name, arm in arms.items() if name != "before"}
    given = {verdict.answer for verdict in tests["after"]} - {"not_tested"}
    sure = [f"After: {evidence(now).replace(': ', ' ', 1)}."]
    sure += [_gap(verdict) for verdict in tests["after"] if verdict.answer != "not_tested"]
    is_unsure = "yes" not in given and then.answer != now.answer
    doubts = [
        *(s for arm, s in _ALSO_YES.items() if arm in arms and _is_yes(arms[arm], question)),
        *[_BY_LUCK.format("not detected" if given else "not tested")] * is_unsure,
        words.limit if now.answer == "yes" else "An effect may be there, too weak to be found.",
    ]
    titles = {arm.title for arm in arms.values()}
    own = [*arms.values(), *(entry for entry in entries if entry.confirms in titles)]
    yield Answer(
        before.model,
        before.control,
        own,
        capitalised(headline),
        question.name,
        " ".join([*sure, about_repeats(held)]).strip(),
        " ".join(doubts),
        remarks=[said for arm, said in _CONTROLS.items() if arm in arms],
        arms=arms,
        differences=tests,
    )


def _gap(verdict: Verdict) -> str:
    """Its sign would depend on which run was named first."""
    numbers = [verdict.estimate or 0.0, verdict.low or 0.0, verdict.high or 0.0]
    estimate, *ends = (-each if numbers[0] < 0 else each for each in numbers)
    metric = f"{verdict.metric}, the higher less the lower"
    shown = replace(verdict, metric=metric, estimate=estimate, low=min(ends), high=max(ends))
    return f"{capitalised(evidence(shown))}."


def _is_yes(entry: Entry, question: Question) -> bool:
    return entry.verdict(question.name).answer == "yes"


def _differences(entry: Entry, before: Entry) -> Sequence[Verdict]:
    """Outside a study, a test of the two is a result that both have saved."""
    if entry.planned:
        return entry.planned.differences
    return [
        verdict
        for result in entry.current.values()
        if analysis_of(result.analysis).subject == "two readings"
        and any(result.settings == each.settings for each in before.run.history(result.name))
        for verdict in result.verdicts.values()
    ]
