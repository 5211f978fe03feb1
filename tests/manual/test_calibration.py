"""Seeded data sets from `python -m experiments.calibration`, which measures the rates."""

import numpy as np
import pandas as pd
import pytest

from experiments.calibration.probing import ask, tiny_model, twin_games
from experiments.calibration.trials import designs
from experiments.calibration.trials.texts import FAINT
from selfrec.analyses.probe.sensitivity import Sensitivity
from selfrec.analyses.probe.verdicts import decodable, judge
from tests.analyses.probe.test_calibration import wrong
from tests.probing import Invented


@pytest.fixture
def played(tmp_path):
    return Invented(tmp_path)


def test_twin_games_are_not_detected_over_seeds(model, tmp_path):
    runs = [twin_games(model, tmp_path / str(seed), seed, 20, 3) for seed in range(4)]
    found = [ask("twin", run, decodable=False, beyond_surface=False) for run in runs]
    assert not wrong([outcome for both in found for outcome in both])
    assert np.mean([both[0].estimate for both in found]) == pytest.approx(0.5, abs=0.07)


def test_no_mixture_of_confounds_gives_a_false_yes(tmp_path):
    """The designs that the real model reads in the calibration, on a tiny one."""
    model, seeds = tiny_model(tmp_path, initializer_range=FAINT), (1, 11, 16)
    confounds = pd.DataFrame(vars(designs.Design.draw(seed)) for seed in seeds)
    assert confounds.any().all(), "Between them, these designs have every confound."
    found = [each for seed in seeds for each in designs.outcomes(seed, tmp_path, model, [1])]
    assert not wrong(found)
    assert np.mean([outcome.tested for outcome in found]) >= 0.75


def test_the_stated_sensitivity_is_found_in_new_games_and_a_far_weaker_effect_is_not(played):
    null = played(32)
    auc = Sensitivity(null, null.scores("probe")[0], 0.05).decodable
    found = [
        sum(decodable(played(32, strength)).answer == "yes" for _ in range(12))
        for strength in (auc, 0.5 + (auc - 0.5) / 3)
    ]
    assert found[0] >= 7 > found[1]


def test_more_games_give_a_finer_sensitivity_as_the_fewer_foretold(played):
    (few, needed), (many, _) = (judge(played(games)) for games in (40, 256))
    coarse, fine = (verdicts["decodable"].sensitivity for verdicts in (few, many))
    assert 0.5 < fine < coarse
    assert f"{coarse:.2f}" in few["decodable"].reason
    needed = needed.query("verdict == 'decodable'")
    foretold = np.exp(np.interp(fine, needed["effect"], np.log(needed["games"])))
    assert 128 < foretold < 512
