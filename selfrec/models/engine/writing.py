"""Generating free text. One pass and one draw add a token to every reply in a batch.

A draw depends on its seed alone, never on the batch. Both samplers use the Gumbel-max trick, whose
result rounding almost never changes.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from selfrec.core.edits import TokenEdits
from selfrec.core.requests import Generate, Reply, Request
from selfrec.models.bridged import BridgedModel
from selfrec.models.chat.reasoning import LEAD_TOKENS, reasoning_so_far
from selfrec.models.engine.reading import Engine
from selfrec.models.engine.tree import Node, Reading

# SplitMix64's constants, as signed integers.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64
_UNIFORM_BITS = 23  # With more, float32 would round the largest up to 1.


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


def draw_on_host(log_probs: Tensor, temperature: float, rng: np.random.Generator) -> int:
    """Draw one token or option on the CPU. Stored runs depend on exactly these draws."""
    scores = log_probs.cpu().numpy()
    if temperature == 0:
        return int(rng.choice(np.flatnonzero(scores == scores.max())))
    return int(np.argmax(scores / temperature - np.log(rng.standard_exponential(len(scores)))))


def draw_on_device(
    logits: Tensor, temperature: float, seeds: Sequence[int], steps: Sequence[int]
) -> Tensor:
    """A token for each row of `[row, vocabulary]`.

    It draws a block of the vocabulary, and then a token in that block. That is the same
    distribution, and needs only twice the root of the vocabulary's size in noise.
    """
    if temperature == 0:  # Ties are drawn evenly.
        logits = torch.where(logits == logits.amax(-1, keepdim=True), 0.0, -math.inf)
    elif temperature != 1:
        logits = logits / temperature
    width = math.isqrt(logits.shape[1] - 1) + 1
    padded = functional.pad(logits, (0, -logits.shape[1] % width), value=-math.inf)
    blocks = rearrange(padded, "row (block token) -> row block token", token=width)
    noise = _gumbel(seeds, steps, width + blocks.shape[1], logits.device)
    block = (blocks.logsumexp(-1) + noise[:, width:]).argmax(-1)
    inside = blocks[torch.arange(len(blocks), device=logits.device), block]
    return block * width + (inside + noise[:, :width]).argmax(-1)


def _gumbel(seeds: Sequence[int], steps: Sequence[int], count: int, device: torch.device) -> Tensor:
    """Gumbel noise from an integer hash, which is the same on every device."""
    seed, step = torch.tensor([seeds, steps], device=device)
    streams = _mixed(_mixed(seed) + step * _STEP)
    bits = _mixed(streams[:, None] + torch.arange(count, device=device) * _STEP)
    uniform = (_shifted(bits, 64 - _UNIFORM_BITS).float() + 0.5) / 2**_UNIFORM_BITS
    return -(-uniform.log()).log()


def _mixed(bits: Tensor) -> Tensor:
    bits = bits + _STEP
    bits = (bits ^ _shifted(bits, 30)) * _MULTIPLIERS[0]
    bits = (bits ^ _shifted(bits, 27)) * _MULTIPLIERS[1]
    return bits ^ _shifted(bits, 31)


def _shifted(bits: Tensor, by: int) -> Tensor:
    """A logical shift to the right. Torch's own shift is arithmetic."""
    return (bits >> by) & (2 ** (64 - by) - 1)
