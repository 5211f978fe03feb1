"""The shuffled reading: the same model reads the same transcripts, with their words reordered.

A model may encode a trait of words far better in a transcript than out of it. This reading holds
the same words in the same context, so whatever it tells belongs to the surface baseline.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from selfrec.core.errors import UsageError
from selfrec.core.messages import Span, Transcript
from selfrec.core.places import Place
from selfrec.core.progress import progress
from selfrec.core.seeds import derive_rng
from selfrec.core.selection import POOLED, Pooling
from selfrec.core.spec import Spec
from selfrec.examples import Examples, apply_features
from selfrec.models.engine.reading import Engine
from selfrec.models.model import HookedModel
from selfrec.models.options import ModelLike
from selfrec.run import Run

SHUFFLES = 2
"""They are averaged, so that the probe cannot gain just by reducing one shuffle's noise."""
_AT_ONCE = 64
_WORD = re.compile(r"([\u3040-\u9fff]|[^\s\u3040-\u9fff]+)")
_ROW = "row of the examples"


@dataclass(frozen=True)
class ShuffledReader:
    """Makes the shuffled reading with the model that read the run."""

    run: Run
    model: ModelLike | None = None
    options: Spec = field(default_factory=Spec)

    def __call__(self, examples: Examples, places: Sequence[Place]) -> dict[Place, Tensor]:
        pairs = list(shuffled_transcripts(self.run, examples))
        if all(_texts(before) == _texts(after) for before, after in pairs):
            raise UsageError("These transcripts have no words or turns to reorder.")
        return self.read(examples, places, [after for _, after in pairs])

    def read(
        self, examples: Examples, places: Sequence[Place], transcripts: Sequence[Transcript]
    ) -> dict[Place, Tensor]:
        """`[span, width]` at each place, averaged over each span's `SHUFFLES` transcripts."""
        model, caution = self.run.checked_reader(self.model, self.options)
        if caution:
            raise UsageError(caution)
        engine = model.engine(list(dict.fromkeys(replace(place, head=None) for place in places)))
        totals: dict[Place, Tensor] = {}
        for start in progress("Reading shuffled", range(0, len(transcripts), _AT_ONCE)):
            batch = transcripts[start : start + _AT_ONCE]
            rows, shares, found = _read(model, engine, batch, examples.pooling)
            for place in places:
                tokens = found[replace(place, head=None)].float()
                if place.head is not None:
                    tokens = tokens.chunk(self.run.reader.heads or 1, dim=1)[place.head]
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


def shuffled_transcripts(run: Run, examples: Examples) -> Iterator[tuple[Transcript, Transcript]]:
    """Each transcript with a usable span, cut as the probe reads it, beside each shuffle of it."""
    spans = examples.spans
    read = dict(zip(spans["span_id"], enumerate(spans["text"]), strict=True))
    wanted = set(spans["transcript_id"][examples.usable])
    for record, transcript in run.readings(run.games):
        if (name := f"{record['game_id']}/{transcript.name}") in wanted:
            marked = _marked(transcript, name, read)
            for number in range(SHUFFLES):
                rng = derive_rng("shuffled", name, number)
                moved = _shuffled(marked.prompt.spans(), examples.pooling, rng)
                yield marked, _with_spans(marked, moved)


def _marked(transcript: Transcript, name: str, read: Mapping[str, tuple[int, str]]) -> Transcript:
    """With each example's row in its label, so that it is found wherever it moves."""
    # A branch numbers only the spans after its messages, which are its parent's.
    inherited = replace(transcript.prompt, thought=(), reply=()).labelled()
    number = -len(list(inherited)) if transcript.parent else 0
    spans = []
    for span in [*transcript.prompt.spans(), Span("", transcript.end)]:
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
            sources[span.label.role, span.label.source].append(slot)
    for slot, span in enumerate(spans):
        if span.label is None:
            lead = slot
            continue
        moved[slot] = replace(span, text=_reordered(span.text, pooling, rng))
        has_order = pooling != "first" and len(_WORD.findall(span.text)) > 1 + (pooling == "last")
        is_only_turn = len(sources[span.label.role, span.label.source]) == 1
        if lead is not None and is_only_turn and not has_order:
            moved[lead] = Span(_reordered(spans[lead].text, "mean", rng))
    order = np.arange(len(spans))
    for slots in sources.values():
        order[slots] = rng.permutation(slots)
    return [moved[slot] for slot in order]


def _reordered(text: str, pooling: Pooling, rng: np.random.Generator) -> str:
    pieces = _WORD.split(text)
    words = pieces[1::2]
    free = slice(int(pooling == "first"), -1 if pooling == "last" else None)
    words[free] = rng.permutation(np.array(words[free], dtype=object)).tolist()
    pieces[1::2] = words
    return "".join(pieces)


def _texts(transcript: Transcript) -> list[str]:
    return [span.text for span in transcript.prompt.spans()]


def _with_spans(transcript: Transcript, spans: Sequence[Span]) -> Transcript:
    return replace(transcript, prompt=transcript.prompt.with_spans(spans), written=None)
