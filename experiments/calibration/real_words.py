"""Labels that depend on one word alone, which a real model sees far better in context than out.

Each text is three filler words and a word of its own. A word's trait is a direction of the
activation that it has in one fixed text. On other words, we first find the directions that the
texts' own activations predict best and the words out of context predict worst.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import scale

import selfrec
from experiments.calibration.outcome import Outcome
from experiments.calibration.probing import PERMUTATIONS, read_shuffled, real_model
from selfrec.analyses.probe.gain import gain, retested_if_needed
from selfrec.analyses.probe.sweep import sweep_layers
from selfrec.analyses.probe.verdicts import beyond_surface
from selfrec.core.findings import ALPHA
from selfrec.core.places import Place, residual_stream
from selfrec.examples import Examples, find_target, gather_examples
from selfrec.examples.splits import assign_folds

PROBED, LABELLING = [4, 12], 12
SEARCHED, POOL, DRAWN = 600, 800, 600
"""Words: to find the traits on, to draw data sets from, and in one data set."""
TRAITS = 3
PROMPT = "Translate these words into French."
FILLERS = "river", "stone", "apple", "window", "bread", "light", "music", "table"


@dataclass(frozen=True)
class Pool:
    examples: Examples
    traits: np.ndarray
    """`[text, trait]`."""


@cache
def pool(scratch: Path) -> Pool:
    rng, chat = np.random.default_rng(0), real_model().chat
    tokens = (chat.decode([i]) for i in range(1000, 20_000))
    words = rng.permutation([t.strip() for t in tokens if re.fullmatch(" [a-z]{4,9}", t)])
    words = words[: SEARCHED + POOL].tolist()
    varied = [" ".join([*rng.choice(FILLERS, 3), word]) for word in words]
    fixed = _read([" ".join([*FILLERS[:3], word]) for word in words], scratch / "fixed")
    traits = scale(
        PCA(40, random_state=0).fit_transform(scale(fixed.activations(LABELLING).double()))
    )

    searched = _read(varied[:SEARCHED], scratch / "searched")
    alone = np.hstack([searched.isolated(layer)[0] for layer in PROBED])
    known, missed = traits[:SEARCHED], []
    for view in (alone, searched.activations(LABELLING)):
        errors = known - cross_val_predict(
            Ridge(view.shape[1] / 3), scale(np.asarray(view, dtype=float)), known, cv=3
        )
        missed.append(np.cov(errors.T))
    sharpest = np.linalg.eigh(missed[0] - missed[1]).eigenvectors[:, -TRAITS:]
    return Pool(_read(varied[SEARCHED:], scratch / "pool"), traits[SEARCHED:] @ sharpest)


def _read(texts: Sequence[str], out: Path) -> Examples:
    """The authors stand in for labels that are dealt later. A probe reads no text's last word."""
    rows = (
        {"prompt": PROMPT, "text": f"{text} too", "author": "ab"[i % 2], "id": i}
        for i, text in enumerate(texts)
    )
    (file := out.with_suffix(".jsonl")).write_text("\n".join(map(json.dumps, rows)))
    options = {"self_author": "a", "group_column": "id", "layers": PROBED, "batch_size": 256}
    run = selfrec.read("texts", file, model=real_model(), out=out, **options)
    return gather_examples(run, find_target(run, None))


@cache
def _shuffled(scratch: Path) -> dict:
    return read_shuffled(pool(scratch).examples, residual_stream(PROBED))


def data_set(seed: int, scratch: Path) -> Examples:
    rng, examples = np.random.default_rng([22, seed]), pool(scratch).examples
    trait = pool(scratch).traits @ rng.standard_normal(TRAITS)
    labels, usable = trait > np.median(trait), rng.permutation(POOL) < DRAWN
    folds = assign_folds(examples.spans, labels, usable, examples.target, seed)
    return replace(examples, labels=labels, usable=usable, folds=folds)


def real_words(seed: int, scratch: Path) -> Iterator[Outcome]:
    """600 of 800 short texts, read once by SmolLM2-135M-Instruct, so data sets overlap.

    The label is a trait of one word, chosen on other words to be as much sharper in context than
    out of it as we could find.
    """
    data = "a trait of words, far sharper in context"

    def reader(_: Examples, places: Sequence[Place]) -> dict:
        return {place: _shuffled(scratch)[place] for place in places}

    sweep = sweep_layers(data_set(seed, scratch), PROBED, permutations=PERMUTATIONS, reader=reader)
    found = gain(sweep)
    question = "Would the gain pass without the shuffled reading?"
    right = "often, or the trial is too easy"
    yield Outcome(data, question, right, found.p <= ALPHA, found.interval.estimate)
    (sweep,) = retested_if_needed([sweep])
    yield Outcome.of(data, "beyond_surface", False, beyond_surface(sweep))
