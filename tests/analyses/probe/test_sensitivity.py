"""Planting and the gain's error, on invented games whose truth is known."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from experiments.calibration.invented import DEEP
from selfrec import stats
from selfrec.analyses.probe.gain import Lead
from selfrec.analyses.probe.sensitivity import Plantings, weakest
from selfrec.core.findings import POWER
from selfrec.stats.crossfit import cross_fit
from tests.probing import Invented


@pytest.fixture
def played(tmp_path):
    return Invented(tmp_path)


def test_a_planting_scores_as_a_probe_refitted_on_the_planted_activations(played):
    sweep = played(40)
    plantings = Plantings(sweep, sweep.scores("probe")[0])
    x, scores = sweep.examples.activations(DEEP), plantings.at(0.8).probe
    directions = (x - x.mean(0)).T @ plantings.mixtures
    for column in range(4):
        labels = plantings.labels[:, column]
        planted = x + 0.8 * torch.outer(torch.tensor(labels).float(), directions[:, column])
        refitted = cross_fit(replace(sweep.examples, labels=labels), planted).held_out[:, 0]
        assert np.corrcoef(scores[:, column], refitted)[0, 1] > 0.97


def test_the_weakest_strength_is_where_the_power_crosses_its_target():
    assert weakest(lambda strength: min(strength / 2, 1)) == pytest.approx(2 * POWER, rel=0.01)
    assert weakest(lambda strength: 0.5) is None


@pytest.mark.parametrize(("rival", "wider"), [(0.45, "low"), (0.9, "high")])
def test_a_gains_interval_reaches_further_where_its_baseline_may_be_a_fluke(rival, wider):
    own, other = np.random.default_rng(0).normal(0, 0.01, (2, 30))
    plain = stats.Linearised(0.05, own).interval()
    found = Lead(0.05, own, stats.Linearised(rival, other)).interval()
    reach = {"low": plain.low - found.low, "high": found.high - plain.high}
    assert reach.pop(wider) > 0.02
    assert list(reach.values()) == [0]
