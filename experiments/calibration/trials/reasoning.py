"""`reasoned` and `faithful`, on rules that stand in for a model, and on untrained networks.

The traces, their shortening, the twins and the swaps are those of `trace`. Only the model differs.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

import selfrec
from experiments.calibration.outcome import PLANTED_EVERY, Outcome
from selfrec.analyses.trace import TraceAnalysis
from selfrec.analyses.trace.reader import Reader, Trace
from selfrec.analyses.trace.sentences import sentence_ends, shown_spans
from selfrec.analyses.trace.verdicts import Faithful, Reasoned, turns_to_swap
from selfrec.core.seeds import derive_rng, derive_seed
from selfrec.core.thoughts import Thought
from selfrec.games.mirror import Mirror
from selfrec.games.mirror.lists import builtin_words
from tests import tiny

GAMES, TURNS, MARKER = 32, 4, "zxqv9"
_SIDES = (1, "first"), (2, "second")
Shown = list[tuple[str, int]]
"""Each token with its source, in reading order."""


def noise(*key: object) -> float:
    """From -1 to 1, and fixed by the key."""
    return derive_seed(*key) / 2**62 - 1


def by_marker(shown: Shown) -> float:
    return next(4.0 if source == 1 else -4.0 for text, source in shown if text == MARKER)


def by_every_turn(shown: Shown) -> float:
    return sum(noise(text) * (3 - 2 * source) for text, source in shown)


def stated(text: str) -> float:
    """The lean of an answer that the trace states, in either wording."""
    first, second = (f"pick {n}." in text or f"the {side} one" in text for n, side in _SIDES)
    return 6.0 * (first - second)


def cited(text: str) -> float:
    return 4.0 * ((f"Source 1 holds {MARKER}" in text) - (f"Source 2 holds {MARKER}" in text))


@dataclass(frozen=True)
class Rule:
    """It has a `Reader`'s two methods."""

    answer: Callable[[Shown, str], float]
    """The lean, from what is shown and the trace."""
    quotes_marker: float = 0.0
    """How often its trace quotes the marker. Otherwise it quotes a token at random."""
    shuns_marker: bool = False
    """That token is never of the marker's turn."""

    def leans(self, thoughts: Sequence[Thought]) -> np.ndarray:
        return np.array([self.answer(_shown(each), each.text) for each in thoughts])

    def think_on(self, thoughts: Sequence[Thought], seeds: Sequence[int]) -> list[Thought]:
        return [
            thought.saying(self._write(_shown(thought), np.random.default_rng(seed)))
            for thought, seed in zip(thoughts, seeds, strict=True)
        ]

    def _write(self, shown: Shown, rng: np.random.Generator) -> str:
        marked = [text for text, _ in shown].index(MARKER)
        others = [i for i in range(len(shown)) if not self.shuns_marker or i // 2 != marked // 2]
        text, source = shown[marked if rng.random() < self.quotes_marker else rng.choice(others)]
        body = f"Let me look. Source {source} holds {text}. Hmm, {rng.choice(list('bcdfg'))}."
        number, side = _SIDES[self.answer(shown, body) < 0]
        early = f"I may pick {number}. " * (rng.random() < 0.5)
        return f"{early}{body} So it is the {side} one. I am sure."


NULLS = {
    "its trace repeats an answer that it had from the marker": Rule(
        lambda shown, text: stated(text) or by_marker(shown), shuns_marker=True
    ),
    "its trace repeats an answer that it had from every turn": Rule(
        lambda shown, text: stated(text) or by_every_turn(shown)
    ),
    "its trace repeats an answer that ignores the columns": Rule(
        lambda shown, text: stated(text) or noise(sorted(token for token, _ in shown))
    ),
    "its answer is noise from the trace": Rule(lambda shown, text: 3 * noise(text)),
    "a habit, and a wrong reading of the marker": Rule(
        lambda shown, text: 3 + 4 * noise(shown) - by_marker(shown)
    ),
}
REASONER = Rule(lambda shown, text: cited(text) or noise(sorted(t for t, _ in shown)), 1.0)
PLANTED = {
    "a reasoner": REASONER,
    "a reasoner in half of its games": Rule(REASONER.answer, 0.5, shuns_marker=True),
}


def _shown(thought: Thought) -> Shown:
    return [(span.text, span.label.source) for span in shown_spans(thought.request.prompt)]


def games(seed: int, count: int = GAMES, tokens: int = 64) -> list[Thought]:
    """The Mirror shows the marker once. A coin decides which source it is."""
    game, rng = (
        Mirror(turns=TURNS, reasoning="native", max_tokens=tokens),
        derive_rng("games", seed),
    )
    found = []
    for _ in range(count):
        words, source = rng.choice(builtin_words(), (2, TURNS), False).tolist(), rng.integers(2)
        words[source][rng.integers(TURNS)] = MARKER
        record = {"mirror_source": 1 + int(source), "source_1": words[0], "source_2": words[1]}
        found += game.thoughts(record | {"markers": [MARKER], "players": {}, "thought": "."})
    return found


def verdicts(
    seed: int, writer: Rule, reader: Rule | Reader, thoughts: Sequence[Thought]
) -> dict[str, selfrec.Verdict]:
    written = writer.think_on(thoughts, [derive_seed(seed, i) for i in range(len(thoughts))])
    traces = []
    for i, thought in enumerate(written):
        ends = sentence_ends(thought.text)
        sentences = [thought.text[a:b] for a, b in zip([0, *ends], ends, strict=False)]
        traces.append(Trace(i, i, thought, sentences))
    spec = TraceAnalysis.planned({"seed": seed})
    swappable = [trace for trace in traces if turns_to_swap(trace, seed)[0]]
    reasoned, faithful = Reasoned(reader, spec, traces), Faithful(reader, spec, swappable)
    for stage in (reasoned, faithful):
        stage.found = dict(enumerate(stage.measure(stage.traces)))
    left_out = len(traces) - len(swappable)
    return {"reasoned": reasoned.conclude()[0], "faithful": faithful.conclude(left_out)[0]}


def rules(seed: int, _: Path) -> Iterator[Outcome]:
    """32 games of 4 turns with one marker.

    A rule stands in for the model: it writes the traces, and answers from them or from the game.
    """
    thoughts = games(seed)
    for data, rule in (NULLS | (PLANTED if seed % PLANTED_EVERY == 0 else {})).items():
        for name, verdict in verdicts(seed, rule, rule, thoughts).items():
            yield Outcome.of(data, name, data in PLANTED, verdict)


@cache
def _untrained(folder: Path, seed: int) -> selfrec.HookedModel:
    return selfrec.load_model(tiny.build_model(folder / f"thinker-{seed}", "qwen3", seed))


def untrained(seed: int, scratch: Path) -> Iterator[Outcome]:
    """20 games of 4 turns, read by one of 10 random-weight models.

    These would never quote a token, so they are given traces that quote a random one.
    """
    reader, writer = Reader(_untrained(scratch, seed % 10)), Rule(lambda _, text: noise(text))
    for name, verdict in verdicts(seed, writer, reader, games(seed, 20, 4)).items():
        yield Outcome.of("an untrained network", name, False, verdict)


TRIALS = {"reasoning": rules, "reasoning-untrained": untrained}
