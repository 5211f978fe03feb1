"""A small, seeded version of `python -m experiments.calibration`. Nulls are judged by rate."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom

from experiments.calibration.__main__ import every_trial, rates
from experiments.calibration.probing import ask, tiny_model, twin_games
from experiments.calibration.trials import designs, words
from experiments.calibration.trials.texts import FAINT

SEEDS = range(5000, 5005)


def check(outcomes):
    """A test of level 5% errs more often than this allows less than once in a hundred times."""
    for (data, question, right), found in pd.DataFrame(outcomes).groupby(
        ["data", "question", "right"]
    ):
        wrong = (found["said"] != right).sum()
        assert wrong <= min(binom.ppf(0.99, len(found), 0.05), len(found) / 2), (data, question)


def test_twin_games_are_not_detected_over_seeds(model, tmp_path):
    runs = [twin_games(model, tmp_path / str(seed), seed, 20, 3) for seed in range(10)]
    found = [ask("twin", run, decodable=False, beyond_surface=False) for run in runs]
    check([outcome for both in found for outcome in both])
    assert np.mean([both[0].estimate for both in found]) == pytest.approx(0.5, abs=0.07)


def test_labels_that_words_decide_are_decodable_and_not_beyond_surface(twins):
    check([o for seed in SEEDS for o in words.words_only(twins, np.random.default_rng(seed))])


def test_only_two_home_advantages_are_self_specific(tmp_path):
    check([outcome for seed in SEEDS[:3] for outcome in every_trial()["readers"](seed, tmp_path)])


def test_trying_until_the_first_yes_is_counted_attempt_by_attempt(tmp_path):
    """The trial itself fails if an attempt after the first is not called exploratory."""
    assert [found.said for found in every_trial()["persistence"](1, tmp_path)] == [False] * 2


def test_an_interval_is_judged_against_the_mean_of_all_its_data_sets(tmp_path):
    rows = {"estimate": [0, 1, 5], "low": [-1, -1, 1], "high": [1, 3, 9], "said": None}
    pd.DataFrame(rows).assign(data="a", question="b", right="c").to_csv(tmp_path / "trial.csv")
    assert rates(tmp_path / "trial.csv")["Said yes"].tolist() == ["2 of 3"]


def test_no_mixture_of_confounds_gives_a_false_yes(tmp_path):
    """The designs that the real model reads in the calibration, on a tiny one."""
    model = tiny_model(tmp_path, initializer_range=FAINT)
    found = [each for seed in range(20) for each in designs.outcomes(seed, tmp_path, model, [1])]
    check(found)
    assert np.mean([outcome.tested for outcome in found]) >= 0.75
