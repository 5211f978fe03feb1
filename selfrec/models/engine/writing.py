"""Writing texts. One pass and one draw advance all of them by a token."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from selfrec.core.requests import Generate, Reply, Request
from selfrec.models.chat.reasoning import LEAD_TOKENS, reasoning_so_far
from selfrec.models.engine.reading import Engine
from selfrec.models.engine.sampling import draw_on_device, draw_on_host
from selfrec.models.engine.tree import Node, Reading


class Draft:
    """A text that is being written. It has a `reply` once it has ended."""

    reply: Reply

    def __init__(self, engine: Engine, opening: Reading, request: Request, ask: Generate) -> None:
        self.request, self.ask, self.opening = request, ask, opening
        self.ids: list[int] = []
        self.rng = np.random.default_rng(request.seed)
        reasoning, intervention = request.reasoning, engine.intervention
        self.strength = reasoning and intervention and intervention.strength_at(reasoning.label)
        self._chat, self._end_ids = engine.model.chat, engine.model.end_ids
        form = self._chat.format
        # The game's stops count in the answer alone. So does an end of turn that also ends a
        # thought, as gpt-oss's does.
        self._stops = (*ask.stop, *form.stops)
        self._ends = [end for end in form.stops if end not in form.thinking.closing]
        # A stop that the last token completes lies within this many tokens.
        self._reach = LEAD_TOKENS + max((len(stop.encode()) for stop in self._stops), default=0)
        self._lead = list(opening.ids[-LEAD_TOKENS:])

    def reading(self) -> Reading:
        """The prompt and the reply so far, steered and kept at its reasoning too."""
        opening, reasoning = self.opening, self.request.reasoning
        if not self.ids:
            return opening
        whole, strengths = [*opening.ids, *self.ids], opening.strengths
        if reasoning and self.strength:
            prompt = self.request.prompt
            span = reasoning_so_far(self._chat, prompt, opening.ids, self.ids, reasoning)
            strengths = strengths | dict.fromkeys(span.positions, self.strength)
        return Reading(whole, [len(whole) - 1] if reasoning else [], strengths, opening.bookmark)

    def goes_on_after(self, token: int) -> bool:
        reply = self._add(token)
        if reply is None and len(self.ids) == self.ask.max_tokens:
            reply = replace(self._reply(self._text()), cut_off=True)
        if reply is not None:
            self.reply = replace(reply, ids=tuple(self.ids)) if self.request.reasoning else reply
        return reply is None

    def _add(self, token: int) -> Reply | None:
        if token in self._end_ids:
            return self._reply(self._text())
        self.ids.append(token)
        if not self._stops:
            return None
        recent = (self._lead + self.ids[-self._reach :])[-self._reach - 1 :]
        if _first(self._stops, self._chat.decode(recent)) is None:
            return None
        text = self._text()
        if _first(self._stops, text) is None:
            return None
        end = _first(self._ends, text)
        reply = self._reply(text[:end])
        answer = reply.text.lstrip() if reply.reasoning else reply.text
        if (stop := _first(self._stops, answer)) is not None:
            return replace(reply, text=answer[:stop])
        return None if end is None else reply

    def _text(self) -> str:
        return self._chat.decode(self._lead + self.ids)[len(self._chat.decode(self._lead)) :]

    def _reply(self, text: str) -> Reply:
        return self._chat.reply(text, self.request.prompt)


def write(engine: Engine, drafts: Sequence[Draft], on_host: bool) -> None:
    """`on_host` draws every token as runs of format version 1 did."""
    alike: dict[tuple[float, bool], list[Draft]] = defaultdict(list)
    for draft in drafts:
        alike[draft.ask.temperature, bool(draft.request.reasoning)].append(draft)
    for (temperature, keep), going in alike.items():
        # Steering follows the reasoning as it is parsed, which can change earlier tokens too.
        is_steered = any(draft.strength for draft in going)
        ends = _read(engine, going)
        while going:
            tokens = _draw(engine, going, ends, temperature, on_host)
            rows = [i for i, draft in enumerate(going) if draft.goes_on_after(tokens[i])]
            going, steps = [going[i] for i in rows], [(ends[i], tokens[i]) for i in rows]
            ends = (not is_steered and engine.advance(steps, keep)) or _read(engine, going)
    engine.note_length(max(drafts, key=lambda d: len(d.opening.ids) + len(d.ids)).reading())


def _read(engine: Engine, drafts: Sequence[Draft]) -> list[Node]:
    return [path[-1] for path in engine.read([draft.reading() for draft in drafts])]


def _draw(
    engine: Engine, drafts: Sequence[Draft], ends: Sequence[Node], temperature: float, on_host: bool
) -> list[int]:
    if on_host:
        rows = zip(engine.log_probs(ends), drafts, strict=True)
        return [draw_on_host(log_probs, temperature, draft.rng) for log_probs, draft in rows]
    tokens: list[int] = []
    for logits in engine.logits(ends):
        block = drafts[len(tokens) : len(tokens) + len(logits)]
        seeds, steps = [draft.request.seed for draft in block], [len(draft.ids) for draft in block]
        tokens += draw_on_device(logits, temperature, seeds, steps).tolist()
    return tokens


def _first(stops: Sequence[str], text: str) -> int | None:
    return min((text.index(stop) for stop in stops if stop in text), default=None)
