"""What can be told without activations in context: from the words, and from their likelihood."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import normalize
from torch import Tensor

from selfrec.analyses.probe.crossfit import cross_fit, cross_fit_sparse, stack
from selfrec.analyses.probe.estimators import Learner
from selfrec.analyses.probe.wording import ending_features, overlap_features
from selfrec.core.layers import Layer
from selfrec.core.places import Place
from selfrec.examples import Examples, averaging, mix

_LIKELIHOOD_COLUMNS = ("logprob", "entropy", "surprisal")


class Surface:
    """The surface baseline's parts, for `stack`. A weak baseline is how a false `yes` is earned.

    Out-of-context activations from every layer are pooled into one more part, since otherwise
    activations in context would gain just by being a second view of the same word. The words
    also get the probe's own kind of fit, or it would gain just by being the better learner.

    Whatever the probe reads, the baseline has the residual stream of each word. One head, or the
    user's features, may say little of a word alone and much of the same word in a game.
    """

    def __init__(self, examples: Examples, kind: Learner, device: torch.device) -> None:
        self.examples, self.kind, self.device = examples, kind, device
        counts = _lexical_features(examples), *ending_features(examples)
        measures = torch.stack(_form_features(examples), dim=1), overlap_features(examples)
        self.text = [cross_fit_sparse(examples, each).nested for each in counts]
        self.text += map(self._nested, measures)
        self.contexts = _contexts(examples)
        self.by_place: dict[Place, list[Tensor]] = {}
        self._stream: dict[Layer, tuple[list[Tensor], list[Tensor]]] = {}

    def learn_words(self, place: Place) -> None:
        """Call for every place before `parts`."""
        examples, (views, _) = self.examples, self._from_stream(place.layer)
        if self.kind != "ridge" or examples.features or place.component != "residual":
            views = [*views, self._nested(examples.isolated(place)[0], self.kind)]
        self.by_place[place] = views

    def from_shuffled(self, reading: Tensor) -> list[Tensor]:
        own_kind = [self._nested(reading, self.kind)] if self.kind != "ridge" else []
        return [self._nested(reading), *own_kind]

    def parts(self, place: Place, shuffled: Sequence[Tensor] = ()) -> list[Tensor]:
        examples = self.examples
        all_layers = [
            torch.stack(views).mean(0) for views in zip(*self.by_place.values(), strict=True)
        ]
        words = [*self.text, *all_layers, *self.by_place[place], *shuffled]
        _, contexts = self._from_stream(place.layer)
        return [*words, *contexts, *evidence_so_far(examples, stack(examples, words).nested)]

    def _from_stream(self, layer: Layer) -> tuple[list[Tensor], list[Tensor]]:
        """Scores from a span's own words, and from those before it. A block's heads share them."""
        if layer not in self._stream:
            pooled, bag = replace(self.examples, features=None).isolated(layer)
            own = [self._nested(view) for view in ([pooled] if bag is pooled else [pooled, bag])]
            self._stream[layer] = own, [self._nested(mix(each, bag)) for each in self.contexts]
        return self._stream[layer]

    def _nested(self, features: Tensor, kind: Learner = "ridge") -> Tensor:
        return cross_fit(self.examples, features.to(self.device), kind).nested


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
        for mean in history(seen, column, ("mean",))
    ]
    alone, in_context = (
        cross_fit(examples, torch.stack(features, dim=1)).nested
        for features in (columns, [*columns, *means])
    )
    return [alone, in_context, *evidence_so_far(examples, alone)]


def evidence_so_far(examples: Examples, scores: Tensor) -> list[Tensor]:
    """What the earlier spans' scores say of this span.

    If one coin decides a game, its own source's count for it and the others' against it.
    Otherwise either may count either way.
    """
    usable = torch.tensor(examples.usable)
    scores = scores - scores[:, usable].mean(1, keepdim=True)
    own, other = (history(seen, scores) for seen in examples.earlier)
    leaning = [*own, *(-summary for summary in other)]
    return leaning if examples.target.null == "flip" else [*leaning, *(-x for x in leaning)]


def history(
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

    The last is what an observer who weighed the words one by one would keep.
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
    texts = "^ " + spans["text"].drop_duplicates()  # The mark is so that there is always an n-gram.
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
    # A feature of one span alone can teach nothing about another.
    return sparse.csr_array(features[:, np.diff(features.indptr) > 1])


def _form_features(examples: Examples) -> list[Tensor]:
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
        columns += [last == identity for last in history(seen, identity, ("last",))]
    return [torch.tensor(np.asarray(column, dtype=np.float32)) for column in columns]
