"""Which sentence mattered, by resampling and by blocking attention, and what each attends to."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import torch

from selfrec import stats
from selfrec.analyses.causal.edits import Cut
from selfrec.analyses.causal.tracer import Tracer, Variant
from selfrec.analyses.trace.leans import Leans, final_chances, names_of
from selfrec.analyses.trace.reader import Reader, Trace
from selfrec.analyses.trace.sentences import quoted_in, shown_spans
from selfrec.analyses.trace.spec import TraceSpec
from selfrec.analyses.trace.work import Arrays, Stage
from selfrec.core.seeds import derive_rng, derive_seed
from selfrec.core.selection import Focus, select
from selfrec.core.thoughts import Thought
from selfrec.models.chat.encoding import PlacedSpan
from selfrec.models.engine.reading import Reading

MARKER, SHOWN, SENTENCE = "marker", "other shown token", "earlier sentence"
_QUERIES_AT_ONCE = 64
_MOST_ATTENDED = 3
_SPLITS = 999


class Resampling(Stage):
    """Thinking on, many times, from just before and just after the sentences that jump most."""

    name = "resampling"
    options = ("jumps", "samples", "seed")
    at_once = 1

    def __init__(self, reader: Reader, spec: TraceSpec, leans: Leans) -> None:
        super().__init__(reader, spec, leans.traces[: spec.resampled])
        self.leans = leans

    def tokens(self, trace: Trace) -> tuple[int, int]:
        """The jumps are not known yet: they may all be at the start, and are about half way."""
        cuts, samples = min(2 * self.spec.jumps, len(trace.sentences) + 1), self.spec.samples
        length, start = trace.bounds[-1] - trace.bounds[0], trace.upto(0)
        about = self.reader.tokens_to_think(start, cuts * samples, length // 2)
        return about, self.reader.tokens_to_think(start, cuts * samples) + cuts * length

    def measure(self, traces: Sequence[Trace]) -> list[Arrays]:
        (trace,), spec = traces, self.spec
        leans = self.leans.found[self.traces.index(trace)]["leans"]
        jumps = np.sort(np.argsort(-np.abs(np.diff(leans)), kind="stable")[: spec.jumps])
        cuts = np.union1d(jumps, jumps + 1)
        key = "resampling", spec.seed, trace.game_id, trace.thought.name
        seeds = [derive_seed(*key, cut, n) for cut in cuts.tolist() for n in range(spec.samples)]
        starts = [_varied(trace.upto(cut)) for cut in cuts for _ in range(spec.samples)]
        found = self.reader.leans(self.reader.think_on(starts, seeds)).reshape(len(cuts), -1)
        chances = final_chances(trace, found, leans[-1])
        return [{"jumps": jumps, "cuts": cuts, "chances": chances}]

    def table(self) -> pd.DataFrame:
        rows = []
        for trace, found in self.done:
            chances = dict(zip(found["cuts"].tolist(), found["chances"], strict=True))
            for number in found["jumps"].tolist():
                before, after = chances[number], chances[number + 1]
                row = {"sentence": number, "before": before.mean(), "after": after.mean()}
                row["importance"] = after.mean() - before.mean()
                row["noise_floor"] = noise_floor(before, after)
                row["undecided"] = 1 - abs(2 * before.mean() - 1)
                rows.append(names_of(trace) | row)
        return pd.DataFrame(rows)


def _varied(thought: Thought) -> Thought:
    """At temperature 0 every sample would be the same one, and show no noise."""
    ask = replace(thought.ask, temperature=thought.ask.temperature or 1.0)
    return replace(thought, request=replace(thought.request, ask=ask))


def noise_floor(before: np.ndarray, after: np.ndarray) -> float:
    """The importance that chance passes 1 time in 20, from two halves of the same samples.

    Half the gap between two halves varies as the mean of all the samples does.
    """
    rng, gaps = derive_rng("noise floor"), []
    for samples in (before, after):
        halves = rng.permuted(np.tile(samples, (_SPLITS, 1)), axis=1).reshape(_SPLITS, 2, -1)
        gaps.append(np.diff(halves.mean(2))[:, 0] / 2)
    return float(np.quantile(np.abs(gaps[0] + gaps[1]), 0.95))


class _Rerunning(Stage):
    """A stage that reads a whole trace once, and then parts of it again."""

    at_once = 1

    def tokens(self, trace: Trace) -> tuple[int, int]:
        whole = self.reader.encode(trace.thought)
        count = 0
        for begun in {tuple(tail[:-1]) for tail in whole.tails}:
            length = len(whole.ids) + len(begun)
            is_cached = self.reader.shares(length) and self.reader.engine.backend.rewinds
            again = (len(part) if is_cached else length for part in self.parts(trace, length))
            count += length + sum(again)
        return count, count

    def parts(self, trace: Trace, length: int) -> list[range]:
        """The positions that each further pass computes."""
        raise NotImplementedError

    def tracer(self, ids: Sequence[int]) -> Tracer:
        """One that has read these tokens, as its `opening`."""
        return Tracer(self.reader.model, Reading(ids), (), self.reader.batch_size)


class Blocking(_Rerunning):
    """The final lean when no later token, in any head, may attend to one sentence."""

    name = "blocking"

    def parts(self, trace: Trace, length: int) -> list[range]:
        return [range(end, length) for end in trace.bounds[1:]]

    def measure(self, traces: Sequence[Trace]) -> list[Arrays]:
        (trace,) = traces
        whole, self.spent = self.reader.encode(trace.thought), self.spent + self.tokens(trace)[1]
        begun = dict.fromkeys(tuple(tail[:-1]) for tail in whole.tails)
        logits = {start: self._log_probs(trace, whole.ids, start) for start in begun}
        first, *second = (
            logits[tuple(tail[:-1])][:, range(len(tail)), tail].sum(1) for tail in whole.tails
        )
        return [{"leans": (first - sum(second)).cpu().double().numpy()}]

    @torch.no_grad()
    def _log_probs(self, trace: Trace, ids: list[int], begun: Sequence[int]) -> torch.Tensor:
        """`[sentence, position of the answer, vocabulary]`."""
        model, length = self.reader.model, len(ids) + len(begun)
        heads, answering = range(model.bridge.cfg.n_heads), range(len(ids) - 1, length)
        tracer, variants = self.tracer([*ids, *begun]), []
        for start, stop in pairwise(trace.bounds):
            later, keys = range(stop, length), range(start, stop)
            cuts = [Cut("scores", n, later, heads, keys) for n in model.support.layers("scores")]
            variants.append(Variant(tracer.opening, cuts, answering))
        return torch.stack(list(map(model.logits, tracer.rerun(variants)))).log_softmax(-1)

    def table(self, leans: Leans) -> pd.DataFrame:
        rows = []
        for i, (trace, found) in enumerate(self.done):
            final = leans.found[i]["leans"][-1]
            whole, *blocked = final_chances(trace, np.array([final, *found["leans"]]), final)
            rows += [
                names_of(trace) | {"sentence": n, "lean": lean, "importance": whole - chance}
                for n, (lean, chance) in enumerate(zip(found["leans"], blocked, strict=True))
            ]
        return pd.DataFrame(rows)


class Attention(_Rerunning):
    """From each sentence's tokens to each shown text and each earlier sentence."""

    name = "attention"

    def parts(self, trace: Trace, length: int) -> list[range]:
        start, stop = trace.bounds[0], trace.bounds[-1]
        starts = range(start, stop, _QUERIES_AT_ONCE)
        return [range(at, min(at + _QUERIES_AT_ONCE, stop)) for at in starts]

    def measure(self, traces: Sequence[Trace]) -> list[Arrays]:
        (trace,) = traces
        whole, self.spent = self.reader.encode(trace.thought), self.spent + self.tokens(trace)[1]
        sentences = [range(*ends) for ends in pairwise(trace.bounds)]
        targets = [span.positions for span in self._shown(trace)] + sentences
        queries, keys = (_averaging(spans, len(whole.ids)) for spans in (sentences, targets))
        layers = self.reader.model.support.layers("pattern")
        tracer, by_head = self.tracer(whole.ids), torch.zeros(())
        for part in self.parts(trace, len(whole.ids)):
            patterns = tracer.patterns(tracer.opening, part, layers)
            by_head = by_head + queries[:, part] @ (patterns @ keys.T)
        return [{"mean": by_head.mean((0, 1)).numpy(), "top": by_head.amax((0, 1)).numpy()}]

    def table(self, markers: Focus | None) -> pd.DataFrame:
        """A row for each sentence and each target: the markers, and then by attention."""
        parts = []
        for trace, found in self.done:
            prompt, count = trace.thought.request.prompt, len(trace.sentences)
            sites = pd.DataFrame(
                span.label.as_columns() | {"text": span.text}
                for span in shown_spans(prompt)
                if span.label
            )
            is_marker = (
                select(sites, markers.where) if markers and len(sites) else [False] * len(sites)
            )
            targets = [
                {"kind": MARKER if marks else SHOWN, "target": site["text"]}
                | {key: site[key] for key in ("role", "turn", "source")}
                for site, marks in zip(sites.to_dict("records"), is_marker, strict=True)
            ]
            targets += [{"kind": SENTENCE, "target": f"sentence {n}"} for n in range(count)]
            for n, text in enumerate(trace.sentences):
                quoted, mean, top = quoted_in(text, prompt), found["mean"][n], found["top"][n]
                seen = range(len(sites) + n)
                parts += [
                    names_of(trace)
                    | {"sentence": n, **targets[i], "is_quoted": i in quoted}
                    | {"attention": float(mean[i]), "top_head": float(top[i])}
                    for i in sorted(seen, key=lambda i: (targets[i]["kind"] != MARKER, -mean[i]))
                ]
        return pd.DataFrame(parts)

    def _shown(self, trace: Trace) -> list[PlacedSpan]:
        spans = self.reader.encode(trace.thought).spans
        return [span for span in spans if span.label.source is not None]


def _averaging(spans: Sequence[range], length: int) -> torch.Tensor:
    """`[span, position]`, with rows that average over each span's tokens."""
    weights = torch.zeros(len(spans), length)
    for row, span in zip(weights, spans, strict=True):
        row[span.start : span.stop] = 1 / max(len(span), 1)
    return weights


def attention_tables(
    every: pd.DataFrame, sentences: pd.DataFrame, traces: pd.DataFrame
) -> dict[str, pd.DataFrame]:
    """What each sentence attends to most, after the markers, and the means over all of them."""
    if every.empty:
        return {}
    keys, is_marker = ["game_id", "reply", "sentence"], every["kind"] == MARKER
    is_top = every[~is_marker].groupby(keys).cumcount() < _MOST_ATTENDED
    joined = every.merge(sentences[[*keys, "is_settled"]])
    joined = joined.merge(traces[[*keys[:2], "group_id"]])
    joined["from"] = np.where(joined["is_settled"], "settling sentence", "other sentences")
    by_trace = joined.groupby(["kind", "from", *keys[:2], "group_id"], as_index=False)["attention"]
    means = [
        {"to": kind, "from": whose}
        | stats.mean(rows["attention"], rows["group_id"]).interval((0, 1)).columns("attention")
        for kind in (MARKER, SHOWN, SENTENCE)
        for whose, rows in by_trace.mean().query("kind == @kind").groupby("from")
    ]
    attended = every[is_top.reindex(every.index, fill_value=True)].reset_index(drop=True)
    return {"attention": pd.DataFrame(means), "attended": attended}
