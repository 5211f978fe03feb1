"""Features of a span's words in their context: what it repeats, and how it ends."""

from functools import lru_cache

import numpy as np
import torch
from scipy import sparse
from sklearn.feature_extraction import DictVectorizer

from selfrec.core.near_copies import normalised
from selfrec.examples import Examples

_LAST_WORDS = 3
_STEM = 4
"""Letters that a word shares with its other forms."""
_FADING, _REMEMBERED = 0.8, 16


def overlap_features(examples: Examples) -> torch.Tensor:
    """`[span, feature]`: how much of it stood earlier in the prompt, in other spans, or in itself.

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


def ending_features(examples: Examples) -> list[sparse.csr_array]:
    """The last words by position, together, and fading with distance. Single words need none."""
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
