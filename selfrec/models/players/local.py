"""The player that is a local model: sampling, choosing and scoring on the engine."""

import math
from collections.abc import Generator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from selfrec.core.edits import Edit
from selfrec.core.messages import Prompt
from selfrec.core.recipes import BackendUse, ModelRecord
from selfrec.core.requests import Choose, Generate, Player, Reply, Request, Score
from selfrec.models.chat.encoding import Encoding
from selfrec.models.chat.histories import IncrementalEncoder
from selfrec.models.engine.reading import Engine
from selfrec.models.engine.tree import Reading
from selfrec.models.engine.writing import Draft, draw_on_host, write
from selfrec.models.model import HookedModel

Decoding = Generator[Reading, torch.Tensor, Any]
"""Yields a reading, and is sent its next token's log-probabilities."""


class HookedPlayer(Player):
    """Samples with the request's settings. Of `generation_config` it uses the end tokens alone."""

    knows_probabilities = True

    def __init__(self, model: HookedModel, engine: Engine | None = None) -> None:
        self.model, self.engine = model, engine or model.engine()
        self.name, self.revision = model.name, model.revision
        self._encoder = IncrementalEncoder(model.chat)

    @cached_property
    def record(self) -> ModelRecord:
        return self.model.record()

    @cached_property
    def backend_use(self) -> BackendUse:
        backend, reason = self.model.choose_backend()
        return BackendUse(model=self.name, backend=backend, reason=reason)

    def alphabet(self) -> frozenset[str]:
        return self.model.vocabulary.alphabet

    def check_edits(self, edits: Sequence[Edit]) -> None:
        self.model.support.require_edits(edits)

    def check(self, request: Request) -> None:
        super().check(request)
        self.model.require_fit(self.length(request))

    def length(self, request: Request) -> int:
        ask = request.ask
        room = ask.max_tokens if isinstance(ask, Generate) and ask.unit != "token" else 1
        return len(self.encode(request.prompt).ids) + room

    def forget(self) -> None:
        self.engine.forget()
        self._encoder.forget()

    def encode(self, prompt: Prompt, options: Sequence[str] = ()) -> Encoding:
        """The plain back end renders conversations whole, so the audit checks the encoder too."""
        is_fast = self.engine.backend.shares(1)
        return (self._encoder if is_fast else self.model.chat).encode(prompt, options)

    def answer(self, requests: Sequence[Request]) -> list[Reply]:
        """Texts are generated in groups that fit the cache, or each step would evict the rest."""
        started = [self._start(request) for request in requests]
        decoded = iter(self.decode([work for work in started if not isinstance(work, Draft)]))
        drafts = [work for work in started if isinstance(work, Draft)]
        longest = max((len(d.opening.ids) + d.ask.max_tokens for d in drafts), default=0)
        while drafts:
            size = self.engine.sequences_that_fit(longest)  # The budget may have shrunk.
            write(self.engine, drafts[:size])
            drafts = drafts[size:]
        return [work.reply if isinstance(work, Draft) else next(decoded) for work in started]

    def decode(self, decodings: Sequence[Decoding]) -> list[Any]:
        """Advance all the decodings together, one batched read at a time."""
        results: list[Any] = [None] * len(decodings)
        inbox: Any = ((i, None) for i in range(len(decodings)))
        while True:
            waiting = {}
            for i, received in inbox:
                try:
                    waiting[i] = decodings[i].send(received)
                except StopIteration as done:
                    results[i] = done.value
            if not waiting:
                return results
            ends = [path[-1] for path in self.engine.read(list(waiting.values()))]
            inbox = zip(waiting, self.engine.log_probs(ends), strict=True)

    def _start(self, request: Request) -> Decoding | Draft:
        ask = request.ask
        options = ask.options if isinstance(ask, Choose) else ()
        encoding = self.encode(request.prompt, options).ending_in(request.end)
        sites = [position for span in encoding.spans for position in span.positions]
        reading = self.model.reading(encoding, request.edits, sites)
        rng = np.random.default_rng(request.seed)
        if isinstance(ask, Choose):
            return self._choose(reading, encoding, ask, rng)
        if isinstance(ask, Score):
            return self._score(reading, request.prompt, ask)
        if ask.unit == "text":
            return Draft(self.model, reading, request, ask)
        return self._move(reading, ask, rng)

    def _choose(
        self, reading: Reading, encoding: Encoding, ask: Choose, rng: np.random.Generator
    ) -> Decoding:
        first = yield reading
        totals = []
        for tail in encoding.tails:
            totals.append((yield from tail_log_prob(reading, first, tail)))
        scores = torch.tensor(totals, dtype=torch.float64)
        return Reply(
            text=ask.options[draw_on_host(scores, ask.temperature, rng)],
            logprobs=tuple(totals),
            mass=float(scores.exp().sum()),
        )

    def _move(self, reading: Reading, ask: Generate, rng: np.random.Generator) -> Decoding:
        vocabulary = self.model.vocabulary
        log_probs = yield reading
        mask = self._starts(ask, log_probs)
        if ask.within and not mask.any():
            return Reply(mass=0.0)
        ids = [draw_on_host(log_probs.masked_fill(~mask, -math.inf), ask.temperature, rng)]
        mass = float((log_probs.exp() * mask).sum())
        is_word = ask.unit == "word" and vocabulary.texts[ids[0]][-1].isalnum()
        while is_word and len(ids) < ask.max_tokens:
            token = draw_on_host((yield reading.then(ids)), ask.temperature, rng)
            if not vocabulary.continues_word[token]:
                break
            ids.append(token)
        return Reply("".join(vocabulary.texts[i] for i in ids).strip(), mass=mass)

    def _starts(self, ask: Generate, log_probs: torch.Tensor) -> torch.Tensor:
        mask = self.model.vocabulary.starts_move(ask.allowed)
        if ask.within is None:
            return mask
        least, most = map(math.log, ask.within)
        return mask & (least <= log_probs) & (log_probs <= most)

    def _score(self, reading: Reading, prompt: Prompt, ask: Score) -> Decoding:
        """Exact for `token`. For the other units it follows the text's usual tokenisation."""
        policy, vocabulary = ask.policy, self.model.vocabulary
        first = yield reading
        entropy = float(torch.special.entr(first.exp()).sum()) if ask.whole else None
        if policy.unit != "text":
            first = first.masked_fill(~self._starts(policy, first), -math.inf)
        first = _tempered(first, policy.temperature).nan_to_num(-math.inf, neginf=-math.inf)
        totals = []
        for text in ask.texts:
            tail = self.continuation(text if policy.unit == "text" else f" {text}", prompt)
            total = -math.inf if policy.unit == "token" and len(tail) > 1 else float(first[tail[0]])
            for i in range(1, len(tail) if total > -math.inf else 0):
                following = _tempered((yield reading.then(tail[:i])), policy.temperature)
                total += float(following[tail[i]])
            if ask.whole and total > -math.inf and len(tail) < policy.max_tokens:
                following = _tempered((yield reading.then(tail)), policy.temperature)
                total += float(following[~vocabulary.continues_word].logsumexp(0))
            totals.append(total)
        return Reply(logprobs=tuple(totals), entropy=entropy)

    def continuation(self, text: str, prompt: Prompt | None = None) -> list[int]:
        """The ids of `text` as it follows a reply's prefix, or as it follows `prompt`."""
        chat = self.model.chat
        text = chat.spaced(text, prompt) if prompt else text
        lead, whole = chat.encode_text("a:"), chat.encode_text("a:" + chat.defuse(text))
        # Text such as ")" may merge with the colon. The model wrote it as separate tokens.
        merges = whole[: len(lead)] != lead
        return chat.encode_text(chat.defuse(text)) if merges else whole[len(lead) :]


def tail_log_prob(reading: Reading, first: torch.Tensor, tail: Sequence[int]) -> Decoding:
    """The log-probability of `tail` after `reading`, given that of the first token."""
    total = float(first[tail[0]])
    for i in range(1, len(tail)):
        total += float((yield reading.then(tail[:i]))[tail[i]])
    return total


def _tempered(log_probs: torch.Tensor, temperature: float) -> torch.Tensor:
    return (log_probs / max(temperature, 1e-6)).log_softmax(-1)
