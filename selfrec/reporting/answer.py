"""The first screen: for each model, what it was tested on, what was found and how sure that is.

Every claim here is one verdict's, so the words can say no more than the verdicts do.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

from selfrec.core.analysis import analyses, main_questions, owners
from selfrec.core.findings import Overview, Question, Verdict
from selfrec.core.text import capitalised, cell, counted, evidence, heading, listed
from selfrec.reporting.entries import Entry, questions_of

_MOST_NAMED = 4


class Claim(NamedTuple):
    sentence: str
    verdict: Verdict
    """The first `yes` of those that it counts, or else the nearest to one."""
    question: str
    run: str = ""
    """That verdict's, if there are several."""


@dataclass(frozen=True)
class Answer:
    model: str
    control: str
    """What kind of control the model is, if it is one."""
    entries: Sequence[Entry]
    headline: str
    question: str = ""
    """That of the headline."""
    sure: str = ""
    """Its interval and its p."""
    doubt: str = ""
    """Why it may mislead, apart from any caution."""
    claims: Sequence[Claim] = ()
    remarks: Sequence[str] = ()
    arms: Mapping[str, Entry] = field(default_factory=dict)
    """Before and after, and their controls, if the model or its texts were changed."""
    differences: Mapping[str, Sequence[Verdict]] = field(default_factory=dict)
    """By arm: the tests of after against before, and of each control against after."""

    @property
    def tested_on(self) -> str:
        """The games, each counted once however many models read it."""
        seen: set[str] = set()
        said = []
        for entry in (entry for entry in self.entries if not entry.plays <= seen):
            seen |= entry.plays
            is_its = entry.run.manifest.player_title == self.model
            own = entry.title.removeprefix(f"{self.model} ") if is_its else f"of {entry.title}"
            null = ", an exact null" * entry.explanation.is_exact_null
            said.append(f"{len(entry.plays):,} games {own}{null}")
        return listed(said, _MOST_NAMED, separator="; ") or "no game yet"


def answers(entries: Sequence[Entry], told: Sequence[Answer] = ()) -> list[Answer]:
    """Those that are `told`, and one for each model or crossed pair in the other runs.

    Controls come last.
    """
    taken = {entry.title for answer in told for entry in answer.entries}
    groups = defaultdict(list)
    for entry in (entry for entry in entries if entry.title not in taken):
        # A game that asks other questions is about something else, and has an answer of its own.
        groups[_subject(entry, entries), entry.control, *questions_of([entry])].append(entry)
    # A model's own answer must not call untested what the answer of its pair gives.
    paired = {(entry.model, name) for entry in entries for name in _joint(entry)}
    found = [_answer(model, control, own, paired) for (model, control, *_), own in groups.items()]
    return sorted([*told, *found], key=lambda answer: bool(answer.control))


def false_alarms(entries: Sequence[Entry]) -> list[str]:
    alarmed = [e.title for e in entries if e.explanation.is_exact_null and _any_yes(e)]
    note = (
        f"False alarm in {listed(alarmed, _MOST_NAMED, separator='; ')}. It has a yes, but is an "
        "exact null, in which nothing tells the authors apart. If new games give it again, "
        "something is leaking the label."
    )
    return [note] if alarmed else []


def _joint(entry: Entry) -> dict[str, Verdict]:
    """Its main verdicts that are tests of a pair of models."""
    return {name: each for name, each in entry.shared.items() if name in questions_of([entry])}


def _subject(entry: Entry, entries: Sequence[Entry]) -> str:
    """Its model, or the two models that one test is about."""
    tests = {(each.reason, each.estimate) for each in _joint(entry).values()}
    pair = {
        other.model: None
        for other in (entries if tests else ())
        if tests & {(each.reason, each.estimate) for each in _joint(other).values()}
    }
    return listed(list(pair)) or entry.model


def _answer(
    model: str, control: str, entries: Sequence[Entry], paired: set[tuple[str, str]]
) -> Answer:
    first = [entry for entry in entries if not entry.confirms]
    nulls = [entry for entry in first if entry.explanation.is_exact_null]
    real = [entry for entry in first if not entry.explanation.is_exact_null]
    if not real:
        headline = "An exact null: there is nothing to find."
        return Answer(model, control, entries, headline, remarks=_of_nulls(nulls))
    # What it reads in another model's games says nothing of its own outputs.
    played = [entry for entry in real if entry.run.manifest.reader_played]
    own = [entry for entry in real if not entry.run.is_reread]  # With those that kept no layers.
    tested = {
        question: _tests(own, question) or ({} if played else _tests(real, question))
        for question in questions_of(entries).values()
    }
    of_model = {q: found for q, found in tested.items() if words_of(q).headline}
    target = target_of(played or real)
    claims = [
        _claim(question, found, target, entries)
        for question, found in tested.items()
        # A null result about the text explains the others. A yes is given only if it is all.
        if found and (question in of_model or not any(of_model.values()) or not _yeses(found))
    ]
    claims += [*_of_preferences(own), *_others(real)]
    untested = [
        words_of(question).untested
        for question, found in of_model.items()
        if not found
        and (model, question.name) not in paired
        and not any(is_preference(entry, question) for entry in own)
    ]
    remarks = [*_of_nulls(nulls), *[f"Left open: {'; '.join(untested)}."] * bool(untested)]
    answer = Answer(model, control, entries, "Not tested yet.", claims=claims, remarks=remarks)
    # Such a question is what its game or its organism is for, whatever else was found.
    kind = real[0].control_kind
    leading = {q: v for q, v in of_model.items() if v and (q.instead_of or q.organism == kind)}
    leading = leading or of_model
    answer = _with_a_yes(answer, leading, target) or _without(answer, list(leading))
    return replace(answer, headline=f"{_as_a_control(own, kind)}{answer.headline}")


def _as_a_control(entries: Sequence[Entry], kind: str) -> str:
    """Whether an organism gave the answers that it is built to give."""
    family, *is_sibling = kind.split() or [""]
    asked = (q for owner in analyses().values() for q in owner.questions if q.organism == family)
    intact = [entry for entry in entries if not entry.run.manifest.identity.interventions]
    given = [verdict for question in asked for verdict in _tests(intact, question).values()]
    passed = sum((verdict.answer == "yes") != bool(is_sibling) for verdict in given)
    lost = 0 if is_sibling else sum(verdict.is_lost_to_correction for verdict in given)
    near = f", and missed {lost} only by the correction" * bool(lost)
    return f"As a control, it passed {passed} of {counted(len(given), 'test')}{near}. " * bool(
        given
    )


def words_of(question: Question) -> Overview:
    return cast(Overview, question.overview)


def _tests(entries: Sequence[Entry], question: Question) -> dict[str, Verdict]:
    """By title. A test of a pair is saved with each of its runs, and counts once."""
    name, asked = question.name, [e for e in entries if not is_preference(e, question)]
    found = {entry.title: entry.verdict(name) for entry in asked}
    if owners()[name].tests_runs_together():
        found |= {
            e.title: e.shared[name] for e in asked if name in e.shared and e.run.reader_played
        }
        once = {(v.answer, v.estimate, v.low, v.high): t for t, v in reversed(found.items())}
        found = {title: verdict for title, verdict in found.items() if title in once.values()}
    return {title: verdict for title, verdict in found.items() if verdict.answer != "not_tested"}


def _yeses(found: Mapping[str, Verdict]) -> dict[str, Verdict]:
    return {title: verdict for title, verdict in found.items() if verdict.answer == "yes"}


def _leading(found: Mapping[str, Verdict]) -> str:
    """The key of the first `yes`, or else of the verdict that is nearest to one."""
    ps = {key: each.p_uncorrected or each.p or 1.0 for key, each in found.items()}
    return next(iter(_yeses(found)), None) or min(ps, key=ps.__getitem__)


def is_preference(entry: Entry, question: Question) -> bool:
    may_be = question.overview and question.overview.of_a_preference
    return bool(may_be) and entry.run.game.spoken_topic == "preference"


def _of_preferences(entries: Sequence[Entry]) -> Iterator[Claim]:
    for name, question in questions_of(entries).items():
        found = {e.title: e.verdicts[name] for e in entries if is_preference(e, question)}
        if yeses := list(_yeses(found).values()):
            runs = f", in {len(yeses)} of {len(found)} runs" * (len(found) > 1)
            yield Claim(f"{words_of(question).of_a_preference}{runs}.", yeses[0], name)
        elif tested := [each for each in found.values() if each.answer != "not_tested"]:
            yield Claim(f"{_opening(tested[0])}.", tested[0], name)


def _opening(verdict: Verdict) -> str:
    return verdict.sentence.partition(". ")[0].rstrip(".")


def _others(entries: Sequence[Entry]) -> Iterator[Claim]:
    """The verdicts that have no words for this screen but their own."""
    for name in (name for name in owners() if name not in main_questions(owners())):
        given = (entry.shared.get(name) or entry.verdict(name) for entry in entries)
        tested = {v.reason: v for v in given if v.answer != "not_tested"}
        if tested:
            verdict = tested[_leading(tested)]
            agree = sum(each.answer == verdict.answer for each in tested.values())
            tests = f" That is one of {len(tested)} tests, of which {agree} gave this answer."
            yield Claim(f"{_opening(verdict)}.{tests * (len(tested) > 1)}", verdict, name)


def _with_a_yes(
    answer: Answer, tested: Mapping[Question, Mapping[str, Verdict]], target: str
) -> Answer | None:
    """The strongest gives the headline."""
    passed = [question for question, found in tested.items() if _yeses(found)]
    if not passed:
        return None
    question = max(passed, key=lambda question: words_of(question).strength)
    name, words, yeses = question.name, words_of(question), _yeses(tested[question])
    least, *_, most = sorted([verdict.estimate or 0.0 for verdict in yeses.values()] * 2)
    number = cell(least) if cell(least) == cell(most) else f"{cell(least)} to {cell(most)}"
    kind, entries = owners()[name], answer.entries
    results = (e.saved[kind.name] for e in entries if e.title in yeses and kind.name in e.saved)
    own = max((kind.caveat(result, name) for result in results), default="")
    # One run's caveat may cite that run's own number, so several share the question's.
    caveat = (own or words.caveat) if len(yeses) == 1 else (words.caveat or own)
    said = status_of(list(yeses.values()), repeats_of(question, entries, yeses))
    said += "on weak evidence, " * all(map(question.is_weak_yes, yeses.values()))
    said += "in some runs, " * (len(yeses) < len(tested[question]))
    said += words.headline.format(number=number, question=target) + f", but {caveat}" * bool(caveat)
    title, weakest = max(yeses.items(), key=lambda each: (each[1].p or 0, -(each[1].low or 0)))
    which = f"{'The least sure' if len(yeses) > 1 else 'The'} yes is that of {title}. " * (
        len(tested[question]) > 1
    )
    sure = f"{which}{heading(evidence(weakest))}."
    return replace(
        answer, headline=f"{capitalised(said)}.", question=name, sure=sure, doubt=words.limit
    )


def _without(answer: Answer, of_model: Sequence[Question]) -> Answer:
    """The headline is the null result that says most, or else the first claim of any kind."""
    if not answer.claims:
        return answer
    # A gain over the words says less than the probe's own AUC, if that is at chance too.
    ranks = {q.name: (bool(q.chance), words_of(q).strength) for q in of_model}
    lost = [each for each in answer.claims if each.verdict.is_lost_to_correction]
    claims = [each for each in lost if each.question in ranks] or answer.claims
    claim = max(claims, key=lambda each: ranks.get(each.question, (False, -1)))
    verdict, name = claim.verdict, claim.question
    asked = next(question for question in owners()[name].questions if question.name == name)
    chance = f", where chance is {asked.chance:g}" if asked.chance else ""
    said = f"{claim.sentence[0].lower()}{claim.sentence[1:-1]} ({cell(verdict.estimate)}{chance})."
    is_null = all(each.verdict.answer != "yes" for each in answer.claims)
    doubt = "An effect may be there, too weak to be found in this many games."
    if verdict.sensitivity:
        doubt += f" It takes about {verdict.sensitivity:.2f} for this test to find one reliably."
    if verdict.is_lost_to_correction:
        alone = cell(verdict.p_uncorrected)
        doubt = f"It fails only by the correction for several tests: alone, p is {alone}."
    if verdict.answer == "yes":
        doubt = asked.overview.limit if asked.overview else ""
    nothing = "nothing survived the correction: " if lost else "nothing was detected: "
    headline = capitalised((status_of([verdict], []) or nothing * is_null) + said)
    which = f"The nearest to a yes is {claim.run}. " * bool(claim.run and verdict.answer != "yes")
    sure = f"{which}{heading(evidence(verdict))}."
    return replace(answer, headline=headline, question=asked.name, sure=sure, doubt=doubt)


def status_of(verdicts: Sequence[Verdict], held: Sequence[bool]) -> str:
    """What must be said before a finding, if it is not a planned test that stands."""
    unplanned = [verdict.exploratory for verdict in verdicts]
    marks = {
        "out of date: ": all(verdict.out_of_date for verdict in verdicts),
        "not confirmed on new games: ": bool(held) and not any(held),
        "exploratory: ": all(unplanned),
        "partly exploratory: ": any(unplanned),
    }
    return next((mark for mark, holds in marks.items() if holds), "")


def repeats_of(question: Question, entries: Sequence[Entry], runs: Collection[str]) -> list[bool]:
    """For each time that the `yes` of one of these runs was tested again, whether it held."""
    again = [entry.verdict(question.name) for entry in entries if entry.confirms in runs]
    return [v.answer == "yes" for v in again if v.answer != "not_tested" and not v.out_of_date]


def about_repeats(held: Sequence[bool]) -> str:
    if len(held) > 1:
        return f" On new games it held in {sum(held)} of {len(held)} repeats."
    return "".join(f" On new games it {'held' if each else 'did not hold'}." for each in held)


def _claim(
    question: Question, found: Mapping[str, Verdict], target: str, entries: Sequence[Entry]
) -> Claim:
    yeses, words = _yeses(found), words_of(question)
    is_joint = owners()[question.name].tests_runs_together()
    claim = (words.yes if yeses else words.no).format(question=target)
    if len(found) > 1:
        claim += f", in {len(yeses) or 'any'} of {len(found)} {'tests' if is_joint else 'runs'}"
    if unplanned := sum(verdict.exploratory for verdict in yeses.values()):
        claim += " (exploratory)" if unplanned == len(yeses) else " (some exploratory)"
    if yeses and all(map(question.is_weak_yes, yeses.values())):
        claim += ", though the evidence is weak"
    said = f"{claim}.{about_repeats(repeats_of(question, entries, yeses))}"
    title = _leading(found)
    return Claim(said, found[title], question.name, title * (len(found) > 1))


def target_of(entries: Sequence[Entry]) -> str:
    """The probe's question. It says "own" only where the reader wrote the text."""
    asked = {
        (entry.run.manifest.reader_played and target.own_question) or target.question
        for entry in entries
        for target in entry.run.game.targets()[:1]
    }
    return asked.pop() if len(asked) == 1 else "the authors apart"


def _of_nulls(nulls: Sequence[Entry]) -> list[str]:
    if any(map(_any_yes, nulls)):
        return ["An exact null gave a false alarm."]
    is_tested = any(v.answer != "not_tested" for entry in nulls for v in entry.main_verdicts)
    said = "The exact null rightly gave no yes, and any score away from chance there is noise."
    return [said] * is_tested


def _any_yes(entry: Entry) -> bool:
    return any(verdict.answer == "yes" for verdict in entry.main_verdicts)
