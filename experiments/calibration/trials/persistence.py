"""A user who goes on trying until a null run says `yes`.

Only `decodable` is asked, since `beyond_surface` cannot say `yes` without it.
"""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

import selfrec
from experiments.calibration import invented
from experiments.calibration.outcome import PLANTED_EVERY, Outcome
from experiments.calibration.probing import read_shuffled
from selfrec.analyses.probe.run import identify, sweep_run
from selfrec.analyses.probe.spec import ProbeSpec
from selfrec.analyses.probe.verdicts import decodable
from selfrec.examples.design import NothingToProbe
from selfrec.stats.corrections import corrected

_RIGHT = "at most 12%"
_SEEDS, _SIZES = 10, range(16, 97, 16)


def until_yes(data: str, attempts: Iterable[tuple[selfrec.Run, int]]) -> Outcome:
    tested = 0
    for run, seed in attempts:
        spec = ProbeSpec.of(layers=[invented.DEEP], seed=seed)
        name, settings = identify(run, spec)
        try:
            found = {"decodable": decodable(sweep_run(run, spec, "cpu", read_shuffled))}
        except NothingToProbe:  # In a few games the coin can fall too lopsided. That is no attempt.
            continue
        result = run.conclude(selfrec.Result(name=name, settings=settings, verdicts=found))
        verdict, tested = result.verdicts["decodable"], tested + 1
        if verdict.exploratory != (tested > 1):
            raise AssertionError(f"Attempt {tested} gave {verdict}.")
        if verdict.answer == "yes":
            break
    shutil.rmtree(run.path / "analyses")
    return Outcome(data, "decodable", _RIGHT, verdict.answer == "yes")


def persistence(seed: int, scratch: Path) -> Iterator[Outcome]:
    """An invented null run, probed until it says `yes`.

    It gets 10 seeds, or grows from 16 to 96 games. Every later attempt must call itself
    exploratory.
    """
    rng = np.random.default_rng([4, seed])
    words = invented.Words.draw(rng)
    reader, sites = invented.Reader.draw(words, rng), invented.deal(words, rng, _SIZES[-1])
    whole = reader.read(invented.folder_for(scratch), sites, rng)

    def first(games: int) -> selfrec.Run:
        """The stored runs are one run at each of its sizes, and keep their results together."""
        stored = invented.folder_for(scratch / str(games), games)
        kept = (sites["game_id"] < games).to_numpy(copy=True)
        run = invented.Altered(stored, {}, whole.alone, sites[kept])
        run.in_context = {invented.DEEP: whole.activations(invented.DEEP)[kept]}
        run.transcripts, run.path = whole.transcripts, whole.path
        return run

    run = first(32)
    yield until_yes("stopping at the first yes in 10 seeds", ((run, i) for i in range(_SEEDS)))
    extended = ((first(games), 0) for games in _SIZES)
    yield until_yes("stopping at the first yes in 5 extensions", extended)

    if seed % PLANTED_EVERY == 0:
        sites = sites[sites["game_id"] < 32]
        run = reader.read(whole, sites, rng, invented.gap(0.75) * sites["is_self"])
        spec = ProbeSpec.of(layers=[invented.DEEP])
        sweep = sweep_run(run, spec, "cpu", read_shuffled, least_attempt=_SEEDS)
        last = corrected(decodable(sweep), _SEEDS, None)
        yield Outcome.of("a planted direction, at the tenth attempt", "decodable", True, last)


TRIALS = {"persistence": persistence}
