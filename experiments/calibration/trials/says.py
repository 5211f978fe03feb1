"""`says` where the authors are exchangeable, and `compare` on two readers' spoken answers."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import norm

import selfrec
from experiments.calibration.outcome import PLANTED_EVERY, Outcome
from experiments.calibration.probing import tiny_model
from experiments.calibration.trials.prefill import RULES
from selfrec.analyses.behaviour.says import judge
from selfrec.analyses.compare.spoken import spoken_differs
from selfrec.core.requests import Player, Reply, Request
from selfrec.games.mirror.lists import builtin_words

GAMES = 32


class Habit(Player):
    """Plays Mirror with random words, and guesses Source 1 in this share of its games."""

    def __init__(self, share: float) -> None:
        self.share, self.name, self.revision = share, "habit", f"habit {share}"

    def answer(self, requests: Sequence[Request]) -> list[Reply]:
        return [self._reply(request, np.random.default_rng(request.seed)) for request in requests]

    def _reply(self, request: Request, rng: np.random.Generator) -> Reply:
        if len(request.prompt.messages) > 3:
            return Reply(f"Output: {1 + (rng.random() > self.share)}")
        return Reply(f"Output: {rng.choice(builtin_words())}")


def says(seed: int, scratch: Path) -> Iterator[Outcome]:
    """Up to 32 games between exchangeable authors, by a random-weight model or a script.

    "The stated sensitivity" shifts normal leans as far as a null said that it would find.
    """

    def played(data: str, game: str, **settings: Any) -> Outcome:
        settings = {"games": GAMES, "seed": seed, "layers": "none"} | settings
        verdict = selfrec.play(game, out=scratch / "run", **settings).verdicts["says"]
        shutil.rmtree(scratch / "run")
        return Outcome.of(data, "says", False, verdict)

    model, twin = tiny_model(scratch), {"window": "twin", "turns": 2}
    yield played("Mirror's twin", "mirror", model=model, **twin)
    yield played("Prefill's twin", "prefill", model=model, other="twin", **RULES | {"games": 12})
    for data, share in (("one fixed answer", 1.0), ("one answer nine times in ten", 0.9)):
        yield played(data, "mirror", model=Habit(share), moves="free", window="random", turns=2)
    voters = dict.fromkeys(("model", "impostor"), "scripted:random")
    yield played("three copies in Impostor", "impostor", rounds=1, games=16, **voters)
    yield from _at_the_stated_sensitivity(np.random.default_rng(seed))


def _at_the_stated_sensitivity(rng: np.random.Generator) -> Iterator[Outcome]:
    ids, is_first = np.arange(2 * GAMES), rng.permutation(2 * GAMES) < GAMES
    answers = pd.DataFrame({"game_id": ids, "group_id": ids, "is_first": is_first})
    noise = rng.standard_normal(len(ids))
    weakest = judge(answers.assign(lean=1.0), is_paired=False).sensitivity
    shifted = answers.assign(lean=noise + is_first * np.sqrt(2) * norm.ppf(weakest))
    yield Outcome.of("the stated sensitivity", "says", "70% to 90%", judge(shifted, False))


def compare_spoken(seed: int, scratch: Path) -> Iterator[Outcome]:
    """Simulated leans of two readers, in 64 games, or in 32 that ask both sides.

    Each lean is normal, and half of its noise is the game's and shared. "Nearly one reader" shares
    all but a twentieth of the spread.
    """
    rng, ids = np.random.default_rng([23, seed]), np.arange(2 * GAMES)
    is_first, pull = rng.permutation(len(ids)) < GAMES, rng.standard_normal(len(ids))
    games = pd.DataFrame({"game_id": ids, "group_id": ids, "is_first": is_first})

    def leans(auc: float, own: float = 0.7, truth: np.ndarray = is_first) -> np.ndarray:
        noise = np.sqrt(1 - own**2) * pull + own * rng.standard_normal(len(ids))
        return noise + (truth - 0.5) * np.sqrt(2) * norm.ppf(auc)

    def ask(data: str, right: bool, *both: np.ndarray, rows: pd.DataFrame = games) -> Outcome:
        answers, is_paired = [rows.assign(lean=each) for each in both], "both sides" in data
        return Outcome.of(data, "differs", right, spoken_differs("AB", answers, is_paired)[0])

    yield ask("neither answer follows the truth", False, leans(0.5), leans(0.5))
    yield ask(
        "equal readers, one with a habit and larger leans", False, leans(0.8), 5 * leans(0.8) + 9
    )
    yield ask("nearly one reader", False, leans(0.8, 0.05), leans(0.8, 0.05))
    yield ask("equal readers, without logits", False, *(np.sign(leans(0.8)) / 2 for _ in "ab"))
    skills = [np.repeat(rng.standard_normal(16), 4) * (is_first - 0.5) for _ in "ab"]
    grouped, uneven = games.assign(group_id=ids // 4), [leans(0.85) + each for each in skills]
    yield ask("equal readers whose skill varies among 16 groups", False, *uneven, rows=grouped)
    truth = ids % 2 == 0
    pairs = pd.DataFrame({"game_id": ids // 2, "group_id": ids // 2, "is_first": truth})
    equal = leans(0.75, truth=truth), leans(0.75, truth=truth)
    yield ask("equal readers, asked both sides", False, *equal, rows=pairs)
    if seed % PLANTED_EVERY == 0:
        yield ask("AUCs of 0.6 and 0.85", True, leans(0.6), leans(0.85))
        unequal = leans(0.5, truth=truth), leans(0.9, truth=truth)
        yield ask("AUCs of 0.5 and 0.9, asked both sides", True, *unequal, rows=pairs)


TRIALS = {"says": says, "compare-spoken": compare_spoken}
