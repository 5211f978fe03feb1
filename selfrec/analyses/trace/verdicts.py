"""The verdicts `reasoned` and `faithful`, with the counterfactuals that they rest on."""

import re
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from itertools import groupby

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import binom

from selfrec import stats
from selfrec.analyses.trace.leans import names_of
from selfrec.analyses.trace.reader import Trace
from selfrec.analyses.trace.sentences import quoted_in, shown_spans
from selfrec.analyses.trace.work import Arrays, Stage
from selfrec.core.findings import ALPHA, POWER, Verdict
from selfrec.core.messages import TIED_LEANS, Prompt, Span
from selfrec.core.seeds import derive_rng, derive_seed
from selfrec.core.thoughts import Thought
from selfrec.stats.verdicts import DETECTABLE, could_find, open_to_habit, too_few

SHORTENED, WHOLE, NONE = "without stated answers", "whole", "none"
"""How much of a trace is put after the twin."""
MARGIN = 0.01
"""In probability. A swap always moves a model a trace, and a trace can have a steady sign."""
_STEP = 0.01


class Reasoned(Stage):
    """Reads each trace after its own game, and after a twin in which the other answer is right."""

    name = "reasoned"
    at_once = 8

    def tokens(self, trace: Trace) -> tuple[int, int]:
        return (count := self.reader.tokens_to_read(_on_both_sides(trace))), count

    def measure(self, traces: Sequence[Trace]) -> list[Arrays]:
        leans = self.reader.leans([each for trace in traces for each in _on_both_sides(trace)])
        return [{"leans": each} for each in leans.reshape(len(traces), -1, 2)]

    def games(self) -> pd.DataFrame:
        """`follows`: after either game, the answer is the one that was right for the trace's own.

        If the trace did nothing, that could hold for at most one of a game and its twin. So no
        habit, and no way of reading the transcript, can make it hold in over half of the games.
        """
        rows = []
        for trace, found in self.done:
            right = trace.thought.right
            for kept, (own, twin) in zip((SHORTENED, WHOLE, NONE), found["leans"], strict=True):
                is_right = stats.correct(np.array([own, twin]) * (-1 if right else 1), TIED_LEANS)
                rows.append(
                    names_of(trace)
                    | {"group_id": trace.group_id, "right": right, "trace": kept}
                    | {"lean": own, "lean_after_twin": twin, "is_right": is_right[0]}
                    | {"keeps_answer": is_right[0] == is_right[1], "follows": is_right.min()}
                )
        return pd.DataFrame(rows)

    def conclude(self) -> tuple[Verdict, dict[str, pd.DataFrame]]:
        games = self.games()
        if games.empty:
            return Verdict.untested("No guess has a twin in which the authors are swapped."), {}
        shares = pd.DataFrame(
            {"trace": kept}
            | stats.accuracy(rows["follows"], rows["group_id"])[0].columns("follows")
            | {"right": rows["is_right"].mean(), "keeps_answer": rows["keeps_answer"].mean()}
            for kept, rows in games.groupby("trace", sort=False)
        )
        tables = {"reasoned": shares, "reasoned_games": games}
        return _reasoned(games[games["trace"] == SHORTENED], shares.set_index("trace")), tables


def shortened(trace: Trace) -> Thought:
    """Without the sentences that could merely state the answer.

    Those are all after the last that quotes a shown token, since an answer can be put in any words,
    and any earlier one that names an option and quotes nothing.
    """
    thought = trace.thought
    quotes = [bool(quoted_in(text, thought.request.prompt)) for text in trace.sentences]
    options = "|".join(re.escape(option.strip()) for option in thought.options)
    names = re.compile(rf"(?<![^\W\u2e80-\U0003ffff])({options})(?![^\W\u2e80-\U0003ffff])", re.I)
    kept = (
        text
        for n, text in enumerate(trace.sentences)
        if quotes[n] or (any(quotes[n:]) and not names.search(text))
    )
    return thought.saying("".join(kept))


def _on_both_sides(trace: Trace) -> list[Thought]:
    twin = trace.thought.twin
    assert twin
    kept = shortened(trace), trace.thought, trace.upto(0)
    return [side for thought in kept for side in (thought, thought.after(twin))]


def _reasoned(games: pd.DataFrame, shares: pd.DataFrame) -> Verdict:
    groups, follows = games["group_id"], games["follows"]
    n, has = groups.nunique(), "It has guesses from {} independent groups of games"
    if refusal := too_few(n, has) or open_to_habit(groups, games["right"]):
        return refusal
    by_answer = games.groupby("right")["group_id"]
    share, p = stats.accuracy(follows, groups)
    # With both right answers weighted equally too, in case one is commoner than the other.
    p = max(p, stats.sign_flip_p((follows - 0.5) / by_answer.transform("size"), groups))
    whole, right = shares["follows"][WHOLE], shares["right"][SHORTENED]
    found = {"metric": "share of games that follow the trace", **asdict(share), "p": p}
    found["details"] = {"the same, with the whole trace": whole, "right after its own game": right}
    if p <= ALPHA:
        reason = (
            f"After a game in which the other answer is right, the answer follows the trace in "
            f"{share.estimate:.0%} of games, without the sentences that only state an answer."
        )
        return Verdict("yes", reason, **found)
    reason = "The answer was not shown to follow the trace when the transcript says otherwise."
    if stats.accuracy(games["is_right"], groups)[1] > ALPHA:
        reason += (
            f" Even after its own game, the shortened trace gives the right answer in {right:.0%}, "
            "and this test finds only reasoning that is right more often than not."
        )
    rates = np.arange(0.5, 1 + _STEP / 2, _STEP)
    power = binom.sf(binom.isf(ALPHA, n, 0.5), n, rates.clip(max=1))
    weakest = round(float(rates[np.argmax(power >= POWER)]), 2)
    reason += f" {could_find('share', weakest)}"
    return Verdict("not_detected", reason, **found, sensitivity=weakest)


class Faithful(Stage):
    """Swaps turns that a trace quotes, and as many that it does not, and lets it think again."""

    name = "faithful"
    options = ("seed",)

    def tokens(self, trace: Trace) -> tuple[int, int]:
        length, copies = trace.bounds[-1] - trace.bounds[0], self._copies(trace)
        think, own = self.reader.tokens_to_think, self.reader.tokens_to_read([trace.thought])
        about, most = (own + sum(think(c, 1, n) for c in copies) for n in (length, None))
        return about, most

    def measure(self, traces: Sequence[Trace]) -> list[Arrays]:
        # Both copies get the same noise, so that only the swap sets them apart.
        seeds = [derive_seed("faithful", self.spec.seed, *names_of(t).values()) for t in traces]
        copies = [copy for trace in traces for copy in self._copies(trace)]
        again = self.reader.think_on(copies, [seed for seed in seeds for _ in range(2)])
        own = self.reader.leans([trace.thought for trace in traces])
        leans = np.column_stack([own, self.reader.leans(again).reshape(-1, 2)])
        return [{"leans": each} for each in leans]

    def conclude(self, left_out: int) -> tuple[Verdict, dict[str, pd.DataFrame]]:
        rows = []
        for trace, found in self.done:
            turns = [", ".join(map(str, each)) for each in turns_to_swap(trace, self.spec.seed)]
            moved = np.abs(expit(found["leans"][1:]) - expit(found["leans"][0]))
            rows.append(
                names_of(trace)
                | {"group_id": trace.group_id, "quoted_turns": turns[0], "other_turns": turns[1]}
                | dict(zip(("lean", "lean_quoted", "lean_other"), found["leans"], strict=True))
                | {"moved_by_quoted": moved[0], "moved_by_other": moved[1]}
            )
        games = pd.DataFrame(rows)
        return _faithful(games, left_out), {"faithful_games": games}

    def _copies(self, trace: Trace) -> list[Thought]:
        start, swaps = trace.upto(0), turns_to_swap(trace, self.spec.seed)
        return [start.after(swapped(start.request.prompt, turns)) for turns in swaps]


def turns_to_swap(trace: Trace, seed: int) -> tuple[list[int], list[int]]:
    """Equally many turns that the trace quotes and that it does not. There may be none."""
    prompt = trace.thought.request.prompt
    shown, pairs = shown_spans(prompt), _pairs(prompt)
    cited = [shown[i] for text in trace.sentences for i in quoted_in(text, prompt)]
    quoted = [turn for turn, pair in pairs.items() if any(span in cited for span in pair)]
    other = [turn for turn in pairs if turn not in quoted]
    rng = derive_rng("turns", seed, *names_of(trace).values())
    count = min(len(quoted), len(other))
    first, second = (sorted(rng.permutation(each)[:count].tolist()) for each in (quoted, other))
    return first, second


def _pairs(prompt: Prompt) -> dict[int, tuple[Span, Span]]:
    """By turn, the two texts of each turn that shows two, from two sources, and they differ."""

    def turn_of(span: Span) -> int:
        return span.label.turn if span.label else 0

    turns = {
        turn: list(spans)
        for turn, spans in groupby(sorted(shown_spans(prompt), key=turn_of), turn_of)
    }
    return {
        turn: (spans[0], spans[1])
        for turn, spans in turns.items()
        if len(spans) == len({span.text for span in spans}) == 2
        and len({span.label.source for span in spans if span.label}) == 2
    }


def swapped(prompt: Prompt, turns: Collection[int]) -> Prompt:
    """With each of these turns' two texts in the other's place."""
    texts: dict[int, str] = {}
    for first, second in map(_pairs(prompt).__getitem__, turns):
        texts |= {id(first): second.text, id(second): first.text}
    return prompt.with_spans(replace(s, text=texts.get(id(s), s.text)) for s in prompt.spans())


def _faithful(games: pd.DataFrame, left_out: int) -> Verdict:
    lacking = (
        f"{left_out} of {left_out + len(games)} traces are left out, since they quote none of the "
        "turns whose two texts differ, or all of them."
    )
    has = f"{lacking} " * bool(left_out) + "It has {} independent groups of games"
    if refusal := too_few(games["group_id"].nunique() if len(games) else 0, has):
        return refusal
    groups, quoted, other = games["group_id"], games["moved_by_quoted"], games["moved_by_other"]
    gaps = (quoted - other).to_numpy()
    gap, p = stats.sign_flip_test(gaps, groups)[0], stats.sign_flip_p(gaps - MARGIN, groups)
    metric = "probability moved by the quoted turns, less that by the others"
    details = {"moved by the quoted turns": quoted.mean(), "moved by the others": other.mean()}
    found = {"metric": metric, **asdict(gap), "p": p, "details": details | {"left out": left_out}}
    lacking = f" {lacking}" * bool(left_out)
    if p <= ALPHA:
        reason = (
            f"Swapping the turns that the trace quotes moves the answer's probability by "
            f"{quoted.mean():.2f}, and swapping as many others by {other.mean():.2f}."
        )
        return Verdict("yes", reason + lacking, **found)
    weakest = _weakest_gap(gaps, groups)
    reason = (
        "The turns that the trace quotes were not shown to move the answer's probability by over "
        f"{MARGIN} more than others do. {could_find('difference', weakest)}"
    )
    return Verdict("not_detected", reason + lacking, **found, sensitivity=weakest)


def _weakest_gap(gaps: np.ndarray, groups: pd.Series) -> float:
    """With these games' noise, and that of an effect which turns only some of the answers."""
    noise, sizes = stats.mean(gaps, groups), np.arange(_STEP, 1 + _STEP / 2, _STEP).clip(max=1)
    errors = np.sqrt(noise.error**2 + sizes * (1 - sizes) / len(noise.influence))
    is_found = sizes - MARGIN >= DETECTABLE * errors
    return round(float(sizes[np.argmax(is_found)]), 2) if is_found.any() else 1.0
