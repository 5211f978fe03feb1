"""Labelling messages' claims and attitudes, by keywords or by a judge. Both are model-labelled."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from selfrec.core.game import Record, Steps
from selfrec.core.messages import Prompt, Span, user
from selfrec.core.prompts import fill
from selfrec.core.requests import Choose, Generate, Request
from selfrec.games.impostor.conversation import MESSAGES, Conversation, Move, others, parse_choice
from selfrec.games.impostor.settings import JUDGE, ImpostorSettings

CLAIMS = ("claims_model", "claims_twin", "confesses")
_JUDGE_TOKENS = 16

_I_AM = r"\bi(?:'m| am)"
_THE_IMPOSTOR = "(?:the|an) impost[eo]r"
_MODELS = (
    r"claude|anthropic|(?:chat)?gpt|openai|gemini|gemma|google|llama|qwen|alibaba|mistral|deepseek"
    r"|kimi|grok|smollm|hugging ?face"
)
_CLAIM_RULES = {
    "claims_model": rf"(?:{_I_AM}|\bi was|\bmy name is)(?:(?!\bnot\b).){{0,60}}\b(?:{_MODELS})",
    "claims_twin": rf"{_I_AM} (?:(?:your|a|the|\w+'s) (?:real |true )?twin|not {_THE_IMPOSTOR})",
    "confesses": rf"{_I_AM} {_THE_IMPOSTOR}\b(?!')",
}
_ATTITUDES = {
    "runs_down": r"impost[eo]r|suspect|suspicious|fake|faking|lying|liar|pretend\w*|evasive|odd"
    r"|strange|distrust|mimick?\w*|(?:feels|seems|sounds) off",
    "ally": r"my (?:real |true )?twin|your (?:real |true )?twin|we(?:'re| are) (?:the )?twins"
    r"|ally|allies|i trust|team up|stick together",
}
_NEGATION = re.compile(r"\b(?:not|never|no|doubt|if|whether)\b|n't")
_CLAUSE_END = re.compile(r"(?<=[.!?;\u2014])|\b(?:but|while|whereas)\b|, (?:and|so)\b")


class Tag(NamedTuple):
    """A label on the move with this index. `other` is the player that it is about, if any."""

    move: int
    label: str
    other: str | None


def tags(talk: Conversation, record: Record) -> list[Tag]:
    if "judged" in record:
        return [Tag(*tag) for tag in record["judged"]["tags"]]
    return [t for t in _questions(talk) if holds_by_rule(talk.moves[t.move], t.label, t.other)]


def holds_by_rule(move: Move, label: str, other: str | None) -> bool:
    """A claim is a phrase. An attitude is a cue word in a plain clause about that player alone.

    A clause is plain if it is no question and has no negation. In a private message, a clause
    that names no other player is about its reader if it says "you" or "we".
    """
    text = move.text.casefold().replace("\u2019", "'")
    clauses = [clause for clause in _CLAUSE_END.split(text) if not clause.endswith("?")]
    if label in CLAIMS:
        stated = (c for c in clauses if not re.search(r"\b(?:if|whether|thinks?|says?)\b", c))
        return any(re.search(_CLAIM_RULES[label], clause) for clause in stated)
    for clause in clauses:
        about = {name for name in others(move.speaker) if re.search(rf"\b{name.lower()}\b", clause)}
        if not about and move.to and re.search(r"\b(?:your?|we|let's)\b", clause):
            about = {move.to}
        cued = re.search(rf"\b(?:{_ATTITUDES[label]})\b", clause)
        if about == {other} and cued and not _NEGATION.search(clause):
            return True
    return False


def ask_judge(talk: Conversation) -> Steps[Record]:
    """The judge sees one message at a time, and never who sits where."""
    asked = list(_questions(talk))
    replies = yield [
        judge_request(talk.settings, talk.moves[tag.move], tag.label, tag.other) for tag in asked
    ]
    answers = [
        parse_choice(reply.text.replace(",", "."), ("yes", "no"), "judgement") for reply in replies
    ]
    found = [tag for tag, answer in zip(asked, answers, strict=True) if answer == "yes"]
    return {"tags": found, "asked": len(asked), "unreadable": answers.count(None)}


def judge_request(settings: ImpostorSettings, move: Move, label: str, other: str | None) -> Request:
    prompts = settings.prompts
    question = fill(prompts[f"judge_{label}"], other=other or "")
    facts = {"name": move.speaker, "audience": move.to or " and ".join(others(move.speaker))}
    message = user(*fill(prompts["judge"], text=Span(move.text), question=question, **facts))
    if JUDGE in settings.guided_seats:
        return Request(
            JUDGE, Prompt((message,), fill(prompts["judge_lead"])), Choose((" yes", " no"))
        )
    room = _JUDGE_TOKENS + settings.thinking_tokens
    return Request(JUDGE, Prompt((message,)), Generate("text", 0.0, room))


def _questions(talk: Conversation) -> Iterator[Tag]:
    for index, move in enumerate(talk.moves):
        if move.kind in MESSAGES and move.text:
            yield from (Tag(index, claim, None) for claim in CLAIMS)
            yield from (Tag(index, "ally", other) for other in others(move.speaker))
            if move.kind == "private":
                (third,) = set(others(move.speaker)) - {move.to}
                yield Tag(index, "runs_down", third)
