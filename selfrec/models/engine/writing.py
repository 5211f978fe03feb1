"""Generating free text. One pass and one draw add a token to every reply in a batch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from selfrec.core.edits import TokenEdits
from selfrec.core.requests import Generate, Reply, Request
from selfrec.models.bridged import BridgedModel
from selfrec.models.chat.reasoning import LEAD_TOKENS, reasoning_so_far
from selfrec.models.engine.reading import Engine
from selfrec.models.engine.sampling import draw_on_device
from selfrec.models.engine.tree import Node, Reading


class Draft:
    """A reply that is being generated. It has a `reply` once it has ended."""

    reply: Reply

    def __init__(
        self, model: BridgedModel, opening: Reading, request: Request, ask: Generate
    ) -> None:
        self.request, self.ask, self.opening = request, ask, opening
        self.ids: list[int] = []
        self.edits: TokenEdits = ()
        """Those that act on the reasoning while it is written."""
        if request.reasoning:
            columns = request.reasoning.label.as_columns()
            self.edits = tuple((e, by) for e in request.edits if (by := e.strength_at(columns)))
        self._chat, self._end_ids = model.chat, model.end_ids
        form = self._chat.format
        # The game's stop strings apply in the answer only, not in thinking. So does an end of
        # turn that also closes a thought, as gpt-oss's does.
        self._stops = (*ask.stop, *form.stops)
        self._ends = [end for end in form.stops if end not in form.thinking.closing]
        # A stop that the last token completes lies within this many tokens.
        self._reach = LEAD_TOKENS + max((len(stop.encode()) for stop in self._stops), default=0)
        self._lead = list(opening.ids[-LEAD_TOKENS:])

    def reading(self) -> Reading:
        """The prompt and the reply so far, with the edits of its reasoning."""
        opening, reasoning = self.opening, self.request.reasoning
        if not self.ids:
            return opening
        whole, edits = [*opening.ids, *self.ids], opening.edits
        if reasoning and self.edits:
            prompt = self.request.prompt
            span = reasoning_so_far(self._chat, prompt, opening.ids, self.ids, reasoning)
            edits = {**edits, **dict.fromkeys(span.positions, self.edits)}
        return Reading(whole, [len(whole) - 1] if reasoning else [], edits, opening.prefix)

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


def write(engine: Engine, drafts: Sequence[Draft]) -> None:
    """Generate until every draft has ended."""
    alike: dict[tuple[float, bool], list[Draft]] = defaultdict(list)
    for draft in drafts:
        alike[draft.ask.temperature, bool(draft.request.reasoning)].append(draft)
    for (temperature, keep), going in alike.items():
        # A new token can change which earlier ones count as reasoning, and so their edits.
        is_edited = any(draft.edits for draft in going)
        ends = _read(engine, going)
        while going:
            tokens = _draw(engine, going, ends, temperature)
            rows = [i for i, draft in enumerate(going) if draft.goes_on_after(tokens[i])]
            going, steps = [going[i] for i in rows], [(ends[i], tokens[i]) for i in rows]
            ends = (not is_edited and engine.advance(steps, keep)) or _read(engine, going)
    engine.note_length(max(drafts, key=lambda d: len(d.opening.ids) + len(d.ids)).reading())


def _read(engine: Engine, drafts: Sequence[Draft]) -> list[Node]:
    return [path[-1] for path in engine.read([draft.reading() for draft in drafts])]


def _draw(
    engine: Engine, drafts: Sequence[Draft], ends: Sequence[Node], temperature: float
) -> list[int]:
    tokens: list[int] = []
    for logits in engine.logits(ends):
        block = drafts[len(tokens) : len(tokens) + len(logits)]
        seeds, steps = [draft.request.seed for draft in block], [len(draft.ids) for draft in block]
        tokens += draw_on_device(logits, temperature, seeds, steps).tolist()
    return tokens


def _first(stops: Sequence[str], text: str) -> int | None:
    return min((text.index(stop) for stop in stops if stop in text), default=None)
