"""The baselines: what the words and their likelihood tell without activations in context."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import normalize
from torch import Tensor

from selfrec.analyses.probe.spec import ALL, BOTH, LIKELY, SURFACE
from selfrec.core.layers import Layer
from selfrec.core.near_copies import normalised
from selfrec.core.places import Place
from selfrec.core.progress import progress
from selfrec.examples import Examples, averaging, mix
from selfrec.stats.crossfit import Learner, Scores, cross_fit, cross_fit_sparse, stack

_LIKELIHOOD_COLUMNS = ("logprob", "entropy", "surprisal")
_LAST_WORDS = 3
_STEM = 4
"""Letters that a word shares with its other forms."""
_FADING, _REMEMBERED = 0.8, 16


@dataclass(frozen=True)
class Surface:
    """The surface baseline's parts, fitted on first use. A weak baseline would give a false `yes`.

    It has out-of-context activations averaged over all layers, or the probe would gain just by
    being a second view of the same word. It has the probe's own learner, or the probe would gain
    just by being the better one. It always has each word's residual stream, since one head or the
    user's features may say little of a word alone and much of the same word in a game.
    """

    examples: Examples
    places: Sequence[Place]
    learner: Learner
    device: torch.device

    def parts(self, place: Place, shuffled: Sequence[Tensor]) -> list[Tensor]:
        """Nested scores to `stack`, with those from the shuffled reading if there is one."""
        alone, contexts = self._by_place[place]
        words = [*self._at_every_place, *alone, *shuffled]
        so_far = evidence_so_far(self.examples, stack(self.examples, words).nested)
        return [*words, *contexts, *so_far]

    def from_shuffled(self, reading: Tensor) -> list[Tensor]:
        own_fit = [] if self.learner == "ridge" else [self._nested(reading, self.learner)]
        return [self._nested(reading), *own_fit]

    @cached_property
    def likelihood(self) -> list[Tensor]:
        return likelihood_parts(self.examples)

    @cached_property
    def _at_every_place(self) -> list[Tensor]:
        examples = self.examples
        counts = _lexical_features(examples), *_ending_features(examples)
        measures = _form_features(examples), _overlap_features(examples)
        by_view = zip(*(alone for alone, _ in self._by_place.values()), strict=True)
        return [
            *(cross_fit_sparse(examples, each).nested for each in counts),
            *map(self._nested, measures),
            *(torch.stack(views).mean(0) for views in by_view),
        ]

    @cached_property
    def _by_place(self) -> dict[Place, tuple[list[Tensor], list[Tensor]]]:
        """From out-of-context activations: of a span's own words, and of the words before it."""
        examples, contexts, found = self.examples, _contexts(self.examples), {}

        @cache  # A block's heads share its stream.
        def from_stream(layer: Layer) -> tuple[list[Tensor], list[Tensor]]:
            pooled, bag = replace(examples, features=None).isolated(layer)
            alone = [self._nested(view) for view in ([pooled] if bag is pooled else [pooled, bag])]
            return alone, [self._nested(mix(each, bag)) for each in contexts]

        for place in progress("Fitting baselines", self.places):
            alone, earlier = from_stream(place.layer)
            if self.learner != "ridge" or examples.features or place.component != "residual":
                alone = [*alone, self._nested(examples.isolated(place)[0], self.learner)]
            found[place] = alone, earlier
        return found

    def _nested(self, features: Tensor, learner: Learner = "ridge") -> Tensor:
        return cross_fit(self.examples, features.to(self.device), learner).nested


@dataclass(frozen=True)
class Baselines:
    """At each place, the surface baseline with and without likelihood and the probe's scores."""

    surface: Surface
    probes: Sequence[Scores]
    shuffled: Mapping[Place, Tensor] = field(default_factory=dict)
    """The shuffled reading at some places. The baseline at every place gets all of them."""

    def probe_parts(self, probe: Scores) -> list[Tensor]:
        """The shuffled reading's evidence is summed over a game, so then the probe's is too."""
        so_far = evidence_so_far(self.surface.examples, probe.nested) if self.shuffled else []
        return [probe.nested, *so_far]

    @cached_property
    def scores(self) -> dict[str, list[Scores]]:
        surface, likelihood = self.surface, self.surface.likelihood
        shuffled = [part for x in self.shuffled.values() for part in surface.from_shuffled(x)]
        scores: dict[str, list[Scores]] = {model: [] for model in (SURFACE, BOTH, LIKELY, ALL)}
        for place, probe in zip(progress("Combining", surface.places), self.probes, strict=True):
            parts, added = surface.parts(place, shuffled), self.probe_parts(probe)
            extras = {SURFACE: [], BOTH: added, LIKELY: likelihood, ALL: [*likelihood, *added]}
            for model, extra in extras.items():
                scores[model].append(stack(surface.examples, [*parts, *extra]))
        return scores


def likelihood_parts(*readings: Examples) -> list[Tensor]:
    """Log-probability and entropy where a move was chosen, and surprisal where it is read.

    Several readings of the same spans are fitted together, so that their difference can count.
    """
    examples, columns = readings[0], []
    for spans in (reading.spans for reading in readings):
        found = [spans[name] for name in _LIKELIHOOD_COLUMNS if name in spans]
        for values in (*found, spans["surprisal"] * spans["tokens"]):
            filled = values.fillna(values.mean()).fillna(0).to_numpy()
            columns.append(torch.tensor(filled, dtype=torch.float32))
    means = [
        mean
        for column in columns
        for seen in examples.earlier
        for mean in _history(seen, column, ("mean",))
    ]
    alone, in_context = (
        cross_fit(examples, torch.stack(features, dim=1)).nested
        for features in (columns, [*columns, *means])
    )
    return [alone, in_context, *evidence_so_far(examples, alone)]


def evidence_so_far(examples: Examples, scores: Tensor) -> list[Tensor]:
    """Summaries of the earlier spans' scores, as evidence about each span.

    If one coin toss decides a game's labels, scores from the span's own source count for it, and
    the others against it. Otherwise both signs are offered to the fit.
    """
    usable = torch.tensor(examples.usable)
    scores = scores - scores[:, usable].mean(1, keepdim=True)
    own, other = (_history(seen, scores) for seen in examples.earlier)
    leaning = [*own, *(-summary for summary in other)]
    return leaning if examples.target.null == "flip" else [*leaning, *(-x for x in leaning)]


def _history(
    seen: sparse.csr_array,
    values: Tensor,
    summaries: Sequence[str] = ("mean", "sum", "amax", "amin", "last"),
) -> list[Tensor]:
    """For each span, summaries of a value over the spans that it has `seen`."""
    found = []
    later, earlier = (torch.tensor(index, dtype=torch.long) for index in seen.nonzero())
    for summary in summaries if seen.nnz else ():
        if summary == "last":
            last = torch.full((seen.shape[0],), -1).scatter_reduce(0, later, earlier, "amax")
            found.append(values[..., last] * (last >= 0))
        else:
            entries = values[..., earlier]
            index, start = later.expand_as(entries), torch.zeros_like(values)
            found.append(start.scatter_reduce(-1, index, entries, summary, include_self=False))
    return found


def _contexts(examples: Examples) -> list[sparse.csr_array]:
    """Ways to combine the words so far: each side's mean, and one side's sum less the other's.

    The last is the running total of an observer who weighs each word.
    """
    own, other = examples.earlier
    itself = sparse.diags_array(examples.spans["source"].notna().to_numpy(dtype=float))
    means = [averaging(seen) for seen in (own, other) if seen.nnz]
    return [*means, sparse.csr_array(itself + own - other)] if other.nnz else means


def _one_hot(values: pd.Series) -> sparse.csr_array:
    codes = pd.factorize(values, use_na_sentinel=False)[0]
    return sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))


def _lexical_features(examples: Examples) -> sparse.csr_array:
    """Identity, source, turn, and n-grams of characters and words. None depends on a label."""
    spans = examples.spans
    identity = _one_hot(spans["text"])
    texts = "^ " + spans["text"].drop_duplicates()  # With the mark, no text lacks an n-gram.
    counters = (
        CountVectorizer(analyzer="char_wb", ngram_range=(1, 3), lowercase=False),
        CountVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2)),
    )
    counts = (counter.fit_transform(texts).astype(float).sqrt() for counter in counters)
    words = [identity, *(identity @ normalize(block) for block in counts)]
    blocks = [*words, _one_hot(spans["source"]), _one_hot(spans["turn"])]
    # A site with no words of its own, such as the guess, is described by the words before it.
    wordless = sparse.diags_array((spans["source"].isna() & examples.usable).to_numpy(dtype=float))
    blocks += [normalize(wordless @ seen @ block) for seen in examples.earlier for block in words]
    features = sparse.hstack(blocks, format="csc")
    # A feature that only one span has cannot generalise.
    return sparse.csr_array(features[:, np.diff(features.indptr) > 1])


def _form_features(examples: Examples) -> Tensor:
    """Length, position, and repetition of earlier spans."""
    spans = examples.spans
    columns = [np.log1p(spans["tokens"]), np.log1p(spans["text"].str.len()), spans["position"]]
    for kind in (spans["text"], spans["text"].str.casefold()):
        codes = pd.factorize(kind)[0]
        for seen in examples.earlier:
            later, earlier = seen.nonzero()
            repeats = np.bincount(later, codes[later] == codes[earlier], len(spans))
            columns += [repeats > 0, np.log1p(repeats)]
    identity = torch.tensor(pd.factorize(spans["text"])[0] + 1)
    for seen in examples.earlier:
        columns += [last == identity for last in _history(seen, identity, ("last",))]
    return torch.tensor(np.column_stack([np.asarray(each, dtype=np.float32) for each in columns]))


def _overlap_features(examples: Examples) -> Tensor:
    """`[span, feature]`: how much a span repeats the prompt, earlier spans, or itself.

    The prompt is all that the reader saw outside the spans.
    """
    spans, rows = examples.spans, {}
    starts, sizes, texts = (spans[name].tolist() for name in ("position", "tokens", "text"))
    for transcript, members in spans.groupby("transcript_id").indices.items():
        pieces, cursor = examples.run.token_texts(transcript), 0
        prompt: set[str] = set()
        earlier: set[str] = set()
        for row in sorted(members, key=starts.__getitem__):
            prompt.update(*_terms("".join(pieces[cursor : starts[row]])))
            terms, cursor = _terms(texts[row]), starts[row] + sizes[row]
            words = terms[0] or ("",)
            repeats = [1 - len(set(words)) / len(words), words[-1] in words[:-1]]
            rows[row] = [*_overlap(terms, prompt), *_overlap(terms, earlier), *repeats]
            earlier.update(*terms)
    return torch.tensor([rows[row] for row in range(len(spans))], dtype=torch.float32)


def _ending_features(examples: Examples) -> list[sparse.csr_array]:
    """A span's last words: by position, as a set, and weighted by their distance from the end."""
    endings = [_terms(text)[0][: -_REMEMBERED - 1 : -1] for text in examples.spans["text"]]
    if max(map(len, endings)) < 2:
        return []
    views = (
        [{f"{k} {word}": 1.0 for k, word in enumerate(each[:_LAST_WORDS])} for each in endings],
        [dict.fromkeys(each[:_LAST_WORDS], 1.0) for each in endings],
        [{word: _FADING**k for k, word in reversed(list(enumerate(each)))} for each in endings],
    )
    return [sparse.csr_array(DictVectorizer().fit_transform(view)) for view in views]


@lru_cache(maxsize=4096)
def _terms(text: str) -> tuple[tuple[str, ...], ...]:
    """Its words, their stems, and its pairs and triples of words."""
    words = normalised(text).split()
    ngrams = (tuple(" ".join(words[i : i + n]) for i in range(len(words) - n + 1)) for n in (2, 3))
    return tuple(words), tuple(f"{word[:_STEM]}-" for word in words), *ngrams


def _overlap(terms: tuple[tuple[str, ...], ...], seen: set[str]) -> list[float]:
    found = [[term in seen for term in kind] for kind in terms]
    last = [*found[0][::-1], *[False] * _LAST_WORDS][:_LAST_WORDS]
    shares = [sum(each) / max(len(each), 1) for each in found]
    return [*shares, *last, any(found[0][:1]), float(np.log1p(sum(found[0])))]
