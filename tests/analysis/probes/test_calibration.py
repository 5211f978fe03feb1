"""A small, seeded version of `python -m experiments.calibration`. Nulls are judged by rate."""

from collections import Counter

import numpy as np
import pytest
from scipy.stats import binom

from experiments.calibration import trials

pytestmark = pytest.mark.filterwarnings("ignore:Possible leak")


def yeses(outcomes):
    return Counter(
        (data, name)
        for data, verdicts in outcomes
        for name, verdict in verdicts.items()
        if verdict.answer == "yes"
    )


def allowed(tries):
    """A test of level 5% says `yes` more often than this less than once in a hundred times."""
    return binom.ppf(0.99, tries, 0.05)


def test_twin_games_are_not_detected_over_seeds(model, tmp_path):
    runs = [trials.twin_games(model, tmp_path / str(seed), seed, 20, 3) for seed in range(10)]
    outcomes = [trials.twin(run) for run in runs]
    said = yeses(outcomes)
    assert said["twin", "beyond_surface"] <= said["twin", "decodable"] <= allowed(10)
    assert np.mean([v["decodable"].estimate for _, v in outcomes]) == pytest.approx(0.5, abs=0.07)


def test_labels_that_words_decide_are_decodable_and_not_beyond_surface(twins):
    rng = np.random.default_rng(0)
    said = yeses(outcome for _ in range(5) for outcome in trials.words_only(twins, rng))
    assert all(said[data, "decodable"] >= 4 for data in trials.WORDS_ONLY)
    assert sum(said[data, "beyond_surface"] for data in trials.WORDS_ONLY) <= allowed(15)


def test_only_a_home_advantage_is_self_specific(twins):
    rng = np.random.default_rng(0)
    said = yeses(outcome for _ in range(5) for outcome in trials.crossed(twins, rng))
    assert said["equally good readers", "self_specific"] <= 1
    assert said["one better reader", "self_specific"] == 0
    assert said["a home advantage", "self_specific"] >= 3
