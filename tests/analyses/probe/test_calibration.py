"""A few seeded data sets from `python -m experiments.calibration`, which measures the rates."""

import numpy as np
import pandas as pd
import pytest

from experiments.calibration import invented
from experiments.calibration.__main__ import every_trial, rates
from experiments.calibration.trials import persistence, words

pytestmark = pytest.mark.slow


def wrong(outcomes):
    assert outcomes
    return [outcome for outcome in outcomes if outcome.said != outcome.right]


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
