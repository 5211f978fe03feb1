"""Sources that are exchangeable, and labels that depend on the words alone."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import selfrec
from experiments.calibration import invented, simulate
from experiments.calibration.organisms import SHORT_PROMPTS
from experiments.calibration.outcome import PLANTED_EVERY, Outcome
from experiments.calibration.probing import ask, judged, swept, tiny_model, twin_games
from experiments.calibration.real_words import real_words
from experiments.calibration.simulate import DEEP
from selfrec.analyses.probe.spec import SURFACE

WORDS_ONLY = {
    "words, in the embedding": simulate.words_in_embedding,
    "words, in a deep layer": simulate.words_in_deep_layer,
    "words of the whole source": simulate.words_of_the_source,
}
_MANY = "1,000 games"


def twin(seed: int, scratch: Path) -> Iterator[Outcome]:
    """32 twin games of 4 turns, on a random-weight model of width 32.

    The sources are exchangeable. In the "words" rows a label depends on token identity alone: on
    the embedding, on a trait that only a deep layer encodes, or on that trait's total over a
    source's words.
    """
    run = twin_games(tiny_model(scratch), scratch / "run", seed, games=32, prompts=SHORT_PROMPTS)
    sweep = swept(run, layers=["embed", DEEP])
    yield from judged("twin", sweep, decodable=False, beyond_surface=False)
    baseline = sweep.interval(SURFACE)
    question = "Does the baseline's interval leave out chance?"
    yield Outcome("twin", question, False, baseline.low > 0.5, baseline.estimate)
    yield from words_only(run, np.random.default_rng(seed))
    shutil.rmtree(run.path)


def words_only(run: selfrec.Run, rng: np.random.Generator) -> Iterator[Outcome]:
    for name, make in WORDS_ONLY.items():
        yield from ask(name, *make(run, rng), decodable=True, beyond_surface=False)


def many_games(seed: int, scratch: Path) -> Iterator[Outcome]:
    """So many invented games that even a very small gain is significant.

    "Sharper in context" blurs the labelling trait in the baseline's view of a word.
    """
    rng, folder = np.random.default_rng([1, seed]), invented.folder_for(scratch)
    words = invented.Words.draw(rng, 20_000)
    reader, sites = invented.Reader.draw(words, rng), invented.deal(words, rng, 1000, turns=2)
    run = reader.read(folder, sites, rng)
    nulls = {
        "words, sharper in context": simulate.words_sharper_in_context,
        "words of the whole source": simulate.words_of_the_source,
    }
    for name, make in nulls.items():
        yield from ask(f"{name}, {_MANY}", *make(run, rng), beyond_surface=False)
    if seed % PLANTED_EVERY == 0:
        sites = invented.deal(words, rng, 1000, turns=2, word_auc=0.7)
        run = reader.read(folder, sites, rng, invented.gap(0.7) * sites["is_self"])
        yield from ask(f"words and a planted direction, {_MANY}", run, beyond_surface=True)


def sharper(seed: int, scratch: Path) -> Iterator[Outcome]:
    """200 invented games, in which the Mirror tends to be the source with more of a trait.

    Out of context the trait is half noise. The shuffled reading has it too.
    """
    rng, folder = np.random.default_rng([24, seed]), invented.folder_for(scratch)
    words = invented.Words.draw(rng, 5000)
    run = invented.Reader.draw(words, rng).read(folder, invented.deal(words, rng, 200), rng)
    for data, is_summed in (("at each word", False), ("as a running sum", True)):
        made = simulate.sharper_words_of_the_source(run, rng, is_summed)
        yield from ask(
            f"a source's trait, far sharper in context, {data}", *made, beyond_surface=False
        )


TRIALS = {"sharper": sharper, "twin": twin, "many-games": many_games, "real-words": real_words}
