"""Moves, choices and scores, as questions about the next token.

The questions of a whole batch are answered together on the device, and only numbers come back.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from selfrec.models.engine.reading import Engine
from selfrec.models.engine.sampling import LEAST_TEMPERATURE, draw_moves
from selfrec.models.engine.tree import Lookup, Node, Reading

# Any number of queries can share a row of logits, and a draw needs its own copy of that row.
_QUERIES_AT_ONCE = 256


class Policy(NamedTuple):
    """How the next token is drawn. By default, from the model's own distribution."""

    temperature: float = 1.0
    allowed: Tensor | None = None
    """A mask over the vocabulary."""
    within: tuple[float, float] | None = None
    """Bounds on the model's probability of a token."""

    def masked(self, log_probs: Tensor) -> Tensor:
        allowed = self.allowed
        if allowed is not None and self.within:
            least, most = map(math.log, self.within)
            allowed = allowed & (least <= log_probs) & (log_probs <= most)
        return log_probs if allowed is None else log_probs.where(allowed, -math.inf)

    def log_probs(self, log_probs: Tensor) -> Tensor:
        """From the model's. If no token is allowed, all are minus infinity."""
        if self.temperature == 1 and self.allowed is None:
            return log_probs
        tempered = self.masked(log_probs) / max(self.temperature, LEAST_TEMPERATURE)
        return tempered.log_softmax(-1).nan_to_num_(-math.inf, neginf=-math.inf)


_MODELS_OWN = Policy()

Measure = Callable[[Tensor, list[int], Policy, list[Any]], list[Any]]
"""Answers queries, given log-probabilities `[row, vocabulary]`, each query's row, their policy, and
each query's argument."""


class Query(NamedTuple):
    """A question about the token that follows `reading`."""

    reading: Reading
    measure: Measure
    argument: Any = None
    policy: Policy = _MODELS_OWN


Decoding = Generator[Sequence[Query], list[Any], Any]
"""Yields queries, receives their answers in the same order, and returns a result."""


def draw(
    log_probs: Tensor, rows: list[int], policy: Policy, rngs: list[np.random.Generator]
) -> list[tuple[int, float]]:
    """A token, and the model's total probability of those that are allowed."""
    scores = policy.masked(log_probs[rows])
    tokens, masses = draw_moves(scores, policy.temperature, rngs), scores.exp().sum(-1)
    return list(zip(tokens.tolist(), masses.tolist(), strict=True))


def log_prob(log_probs: Tensor, rows: list[int], policy: Policy, tokens: list[int]) -> list[float]:
    return policy.log_probs(log_probs)[rows, tokens].tolist()


def log_prob_outside(
    log_probs: Tensor, rows: list[int], policy: Policy, masks: list[Tensor]
) -> list[float]:
    """Of all the tokens that are not in a mask."""
    outside = policy.log_probs(log_probs)[rows].masked_fill(torch.stack(masks), -math.inf)
    return outside.logsumexp(-1).tolist()


def entropy(log_probs: Tensor, rows: list[int], policy: Policy, _: list[None]) -> list[float]:
    log_probs = policy.log_probs(log_probs)
    return (-log_probs.exp().mul_(log_probs).nansum(-1))[rows].tolist()


def spelling(
    reading: Reading, ids: Sequence[int], first: Policy = _MODELS_OWN, later: Policy = _MODELS_OWN
) -> list[Query]:
    """Asks for the log-probability of each of these tokens, written in turn after `reading`."""
    return [
        Query(reading.then(ids[:i]) if i else reading, log_prob, token, later if i else first)
        for i, token in enumerate(ids)
    ]


def totals(groups: Sequence[Sequence[Query]]) -> Decoding:
    """The sum of the answers in each group."""
    answers = iter((yield [query for group in groups for query in group]))
    return [sum(islice(answers, len(group))) for group in groups]


def decode(engine: Engine, decodings: Sequence[Decoding], read: Iterable[Lookup] = ()) -> list[Any]:
    """Advance all the decodings together, one batched read at a time.

    Readings that were `read` already are not read again, even on a back end with no cache.
    """
    known = {id(reading): path for reading, path in read}
    results: list[Any] = [None] * len(decodings)
    inbox: dict[int, Any] = dict.fromkeys(range(len(decodings)))
    while inbox:
        asked = {}
        for i, received in inbox.items():
            try:
                asked[i] = decodings[i].send(received)
            except StopIteration as done:
                results[i] = done.value
        answers = iter(_answer(engine, [q for each in asked.values() for q in each], known))
        inbox = {i: list(islice(answers, len(queries))) for i, queries in asked.items()}
    return results


def _answer(engine: Engine, queries: Sequence[Query], known: dict[int, list[Node]]) -> list[Any]:
    readings = {id(q.reading): q.reading for q in queries if id(q.reading) not in known}
    paths = known | dict(zip(readings, engine.read(list(readings.values())), strict=True))
    by_node: dict[Node, list[int]] = defaultdict(list)
    for i, query in enumerate(queries):
        by_node[paths[id(query.reading)][-1]].append(i)
    answers: dict[int, Any] = {}
    asking = iter(by_node.values())
    for logits in engine.logits(list(by_node)):
        log_probs = logits.log_softmax(-1)
        alike: dict[tuple[Measure, Policy], dict[int, int]] = defaultdict(dict)
        for row, numbers in enumerate(islice(asking, len(logits))):
            for i in numbers:
                alike[queries[i].measure, queries[i].policy][i] = row
        for (measure, policy), row_of in alike.items():
            left = iter(row_of)
            while some := list(islice(left, _QUERIES_AT_ONCE)):
                rows, arguments = [row_of[i] for i in some], [queries[i].argument for i in some]
                answers |= zip(some, measure(log_probs, rows, policy, arguments), strict=True)
    return [answers[i] for i in range(len(queries))]
