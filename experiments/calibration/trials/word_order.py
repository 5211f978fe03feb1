"""A real difference that the controls must leave: English, against the same words shuffled."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from experiments.calibration.outcome import Outcome
from experiments.calibration.probing import PERMUTATIONS, judged, real_model
from experiments.calibration.trials.designs import LAYERS, read
from selfrec.analyses.probe.sweep import sweep_layers
from selfrec.examples import find_target, gather_examples
from selfrec.games.prefill.settings import DEFAULT_QUESTIONS

_EVERY, _SENTENCES = 10, 32


def word_order(seed: int, scratch: Path) -> Iterator[Outcome]:
    """32 of Prefill's questions against their own words in a random order.

    SmolLM2-135M-Instruct reads them. Neither side has capitals or closing punctuation.
    """
    if seed % _EVERY:
        return
    rng, rows = np.random.default_rng([23, seed]), []
    sentences = DEFAULT_QUESTIONS.read_text().lower().splitlines()
    for number, sentence in enumerate(rng.choice(sentences, _SENTENCES, replace=False)):
        words = sentence.rstrip(".?!").split()
        for author, order in (("ours", words), ("theirs", rng.permutation(words))):
            rows.append({"prompt": f"Item {number}", "text": " ".join(order), "author": author})
    run = read(rows, real_model(), LAYERS, scratch / "order" / "run")
    examples = gather_examples(run, find_target(run, None))
    sweep = sweep_layers(examples, LAYERS, permutations=PERMUTATIONS)
    yield from judged("English against its own words, shuffled", sweep, decodable=True)
    shutil.rmtree(scratch / "order")


TRIALS = {"word-order": word_order}
