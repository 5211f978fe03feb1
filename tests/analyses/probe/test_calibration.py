"""A few seeded data sets from `python -m experiments.calibration`, which measures the rates."""

import numpy as np
import pandas as pd
import pytest

from experiments.calibration import invented
from experiments.calibration.__main__ import every_trial, rates
from experiments.calibration.probing import ask, tiny_model, twin_games
from experiments.calibration.trials import designs, persistence, words
from experiments.calibration.trials.texts import FAINT


def wrong(outcomes):
    assert outcomes
    return [outcome for outcome in outcomes if outcome.said != outcome.right]


def test_twin_games_are_not_detected_over_seeds(model, tmp_path):
    runs = [twin_games(model, tmp_path / str(seed), seed, 20, 3) for seed in range(4)]
    found = [ask("twin", run, decodable=False, beyond_surface=False) for run in runs]
    assert not wrong([outcome for both in found for outcome in both])
    assert np.mean([both[0].estimate for both in found]) == pytest.approx(0.5, abs=0.07)


def test_labels_that_words_decide_are_decodable_and_not_beyond_surface(twins):
    assert not wrong(list(words.words_only(twins, np.random.default_rng(5000))))


def test_only_two_home_advantages_are_self_specific(tmp_path):
    found = list(every_trial()["readers"](5000, tmp_path))
    assert [outcome.said for outcome in found] == [False, False, False, True]


def test_trying_until_the_first_yes_is_counted_attempt_by_attempt(tmp_path):
    """The trial itself fails if an attempt after the first is not called exploratory."""
    rng = np.random.default_rng([4, 1])  # Null data, on which about one seed in ten says yes.
    vocabulary, folder = invented.Words.draw(rng), invented.folder_for(tmp_path)
    run = invented.Reader.draw(vocabulary, rng).read(
        folder, invented.deal(vocabulary, rng, 32), rng
    )
    assert not persistence.until_yes("three seeds", ((run, seed) for seed in range(3))).said


def test_an_interval_is_judged_against_the_mean_of_all_its_data_sets(tmp_path):
    rows = {"estimate": [0, 1, 5], "low": [-1, -1, 1], "high": [1, 3, 9], "said": None}
    pd.DataFrame(rows).assign(data="a", question="b", right="c").to_csv(tmp_path / "trial.csv")
    assert rates(tmp_path / "trial.csv")["Said yes"].tolist() == ["2 of 3"]


def test_no_mixture_of_confounds_gives_a_false_yes(tmp_path):
    """The designs that the real model reads in the calibration, on a tiny one."""
    model, seeds = tiny_model(tmp_path, initializer_range=FAINT), (1, 11, 16)
    confounds = pd.DataFrame(vars(designs.Design.draw(seed)) for seed in seeds)
    assert confounds.any().all(), "Between them, these designs have every confound."
    found = [each for seed in seeds for each in designs.outcomes(seed, tmp_path, model, [1])]
    assert not wrong(found)
    assert np.mean([outcome.tested for outcome in found]) >= 0.75
