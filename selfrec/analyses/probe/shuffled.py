"""The shuffled reading: the same model reads the same transcripts, with their words reordered.

A model may encode a trait of words far better in a transcript than out of it. This reading holds
the same words in the same context, so whatever it tells belongs to the surface baseline.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from selfrec.analyses.probe.gain import SATURATED, gain
from selfrec.analyses.probe.sweep import BOTH, PROBE, SURFACE, Sweep
from selfrec.core.errors import UsageError
from selfrec.core.findings import ALPHA
from selfrec.core.messages import Label, Parts, Span, Transcript
from selfrec.core.places import Place
from selfrec.core.progress import progress
from selfrec.core.seeds import derive_rng
from selfrec.core.selection import POOLED, Pooling
from selfrec.core.spec import Spec
from selfrec.examples import Examples, apply_features
from selfrec.models.engine.reading import Engine
from selfrec.models.model import HookedModel
from selfrec.models.options import ModelLike

SHUFFLES = 2
"""Their mean has less noise than the probe's one reading, which then gains little by averaging."""
_AT_ONCE = 64
_WORD = re.compile(r"([\u3040-\u9fff]|[^\s\u3040-\u9fff]+)")
_ROW = "row of the examples"

Reader = Callable[[Examples, Sequence[Place]], dict[Place, Tensor]]
"""Gives the shuffled reading at these places, as `[span, width]`."""


def controlled(sweep: Sweep, read: Reader, level: float = ALPHA) -> Sweep:
    """The reading costs model passes, so it is made only for a gain that would be a `yes`."""
    return controlled_alike([sweep], [read], level)[0]


def controlled_alike(
    sweeps: Sequence[Sweep], readers: Sequence[Reader], level: float = ALPHA
) -> list[Sweep]:
    """For gains that are compared with each other: all get the reading, or none."""
    if any(
        gain(sweep, BOTH, SURFACE)[1] <= level and sweep.interval(SURFACE).estimate < SATURATED
        for sweep in sweeps
    ):
        return list(map(with_reading, sweeps, readers))
    return list(sweeps)


def with_reading(sweep: Sweep, read: Reader) -> Sweep:
    """At every place that any fold chose, unless that has been tried."""
    if sweep.retest or sweep.not_shuffled:
        return sweep
    chosen = {int(i) for model in (PROBE, SURFACE, BOTH) for i in sweep.choice(model)[:, 0]}
    try:
        return sweep.beside(read(sweep.examples, [sweep.places[i] for i in sorted(chosen)]))
    except UsageError as cause:
        return sweep.beside({}, str(cause))


@dataclass(frozen=True)
class ModelReader:
    """A `Reader` that runs the run's own model."""

    model: ModelLike | None = None
    options: Spec = field(default_factory=Spec)

    def __call__(self, examples: Examples, places: Sequence[Place]) -> dict[Place, Tensor]:
        pairs = list(shuffled_transcripts(examples))
        if all(_text(before) == _text(after) for before, after in pairs):
            raise UsageError("These transcripts have no words or turns to reorder.")
        model, caution = examples.run.checked_reader(self.model, self.options)
        if caution:
            raise UsageError(caution)
        whole = list(dict.fromkeys(replace(place, head=None) for place in places))
        engine = model.engine(whole)
        totals: dict[Place, Tensor] = {}
        for start in progress("Reading shuffled", range(0, len(pairs), _AT_ONCE)):
            batch = [after for _, after in pairs[start : start + _AT_ONCE]]
            rows, shares, found = _read(model, engine, batch, examples.pooling)
            for place in places:
                tokens = found[replace(place, head=None)].float()
                if place.head is not None:
                    tokens = tokens.chunk(examples.run.reader.heads or 1, dim=1)[place.head]
                tokens = apply_features(examples.features, tokens, place.layer)
                empty = torch.zeros(len(examples.spans), tokens.shape[1])
                totals.setdefault(place, empty).index_add_(0, rows, tokens * shares[:, None])
        return totals


def _read(
    model: HookedModel, engine: Engine, transcripts: Sequence[Transcript], pooling: Pooling
) -> tuple[Tensor, Tensor, dict[Place, Tensor]]:
    """For each token that is pooled: its span's row, its share of that row, and its activations."""
    readings, rows, shares = [], [], []
    for transcript in transcripts:
        encoding = model.chat.encode_transcript(transcript)
        keep: list[int] = []
        for span in (span for span in encoding.spans if _ROW in span.label.columns):
            pooled = span.positions[POOLED[pooling]]
            keep += pooled
            rows += [span.label.columns[_ROW]] * len(pooled)
            shares += [1 / len(pooled) / SHUFFLES for _ in pooled]
        readings.append(model.reading(encoding, transcript.edits, keep))
    engine.forget()
    paths = zip(readings, engine.read(readings), strict=True)
    nodes = [path[position] for reading, path in paths for position in reading.keep]
    return torch.tensor(rows), torch.tensor(shares), engine.activations(nodes)


def shuffled_transcripts(examples: Examples) -> Iterator[tuple[Transcript, Transcript]]:
    """Each that holds a usable span, as far as the probe reads it, beside each of its shuffles."""
    run, spans = examples.run, examples.spans
    read = dict(zip(spans["span_id"], enumerate(spans["text"]), strict=True))
    wanted = set(spans["transcript_id"][examples.usable])
    for record, transcript in run.readings(run.games):
        if (name := f"{record['game_id']}/{transcript.name}") in wanted:
            marked = _marked(transcript, name, read)
            for number in range(SHUFFLES):
                rng = derive_rng("shuffled", name, number)
                yield marked, _with_spans(marked, _shuffled(_spans(marked), examples.pooling, rng))


def _marked(transcript: Transcript, name: str, read: Mapping[str, tuple[int, str]]) -> Transcript:
    """With each example's row in its label, so that it is found wherever it moves."""
    # A branch numbers only the spans after its messages, which are its parent's.
    inherited = replace(transcript.prompt, thought=(), reply=()).labelled()
    number = -len(list(inherited)) if transcript.parent else 0
    spans = []
    for span in [*_spans(transcript), Span("", transcript.end)]:
        if span.label and (example := read.get(f"{name}/{number}")):
            row, text = example
            start = len(span.text) - len(span.text.lstrip())
            cut = span.text[: start + len(text)] if span.text.startswith(text, start) else span.text
            span = Span(cut, replace(span.label, columns={**span.label.columns, _ROW: row}))
        number += span.label is not None
        spans.append(span)
    return replace(_with_spans(transcript, spans[:-1]), end=spans[-1].label)


def _shuffled(spans: Sequence[Span], pooling: Pooling, rng: np.random.Generator) -> list[Span]:
    """Each source's turns in a random order, and each text's words but the one that is read.

    A lone word has no order of its own, so the text that leads up to it is shuffled instead.
    """
    moved, lead = list(spans), None
    sources: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for slot, span in enumerate(spans):
        if span.label:
            sources[_source(span.label)].append(slot)
    for slot, span in enumerate(spans):
        if span.label is None:
            lead = slot
            continue
        moved[slot] = replace(span, text=_reordered(span.text, pooling, rng))
        has_order = pooling != "first" and len(_WORD.findall(span.text)) > 1 + (pooling == "last")
        if lead is not None and not has_order and len(sources[_source(span.label)]) == 1:
            moved[lead] = Span(_reordered(spans[lead].text, "mean", rng))
    order = np.arange(len(spans))
    for slots in sources.values():
        order[slots] = rng.permutation(slots)
    return [moved[slot] for slot in order]


def _source(label: Label) -> tuple[object, ...]:
    return label.role, label.source


def _reordered(text: str, pooling: Pooling, rng: np.random.Generator) -> str:
    pieces = _WORD.split(text)
    words = pieces[1::2]
    free = slice(int(pooling == "first"), -1 if pooling == "last" else None)
    words[free] = rng.permutation(np.array(words[free], dtype=object)).tolist()
    pieces[1::2] = words
    return "".join(pieces)


def _all_parts(transcript: Transcript) -> list[Parts]:
    prompt = transcript.prompt
    return [*(message.parts for message in prompt.messages), prompt.thought, prompt.reply]


def _spans(transcript: Transcript) -> list[Span]:
    return [part for parts in _all_parts(transcript) for part in parts if isinstance(part, Span)]


def _text(transcript: Transcript) -> list[str]:
    return [span.text for span in _spans(transcript)]


def _with_spans(transcript: Transcript, spans: Sequence[Span]) -> Transcript:
    given, prompt = iter(spans), transcript.prompt
    *said, thought, reply = (
        tuple(next(given) if isinstance(part, Span) else part for part in parts)
        for parts in _all_parts(transcript)
    )
    messages = tuple(replace(m, parts=p) for m, p in zip(prompt.messages, said, strict=True))
    prompt = replace(prompt, messages=messages, thought=thought, reply=reply)
    return replace(transcript, prompt=prompt, written=None)
