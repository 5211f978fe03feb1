"""Planting, the gain's error and the crossed design, on invented games whose truth is known."""

import numpy as np
import pytest
import torch

from experiments.calibration import invented
from experiments.calibration.invented import DEEP, gap
from experiments.calibration.probing import read_shuffled, swept
from selfrec import stats
from selfrec.analyses.crossed.home_advantage import home_advantage
from selfrec.analyses.probe.crossfit import cross_fit
from selfrec.analyses.probe.gain import Areas, Lead
from selfrec.analyses.probe.planting import Plantings
from selfrec.analyses.probe.sensitivity import Sensitivity, weakest
from selfrec.analyses.probe.verdicts import decodable, judge
from selfrec.core.findings import POWER


@pytest.fixture
def played(tmp_path):
    """Reads new games, or given ones, with a direction of some AUC at the Mirror's tokens."""
    rng, folder = np.random.default_rng(0), invented.folder_for(tmp_path)
    words = invented.Words.draw(rng)
    reader = invented.Reader.draw(words, rng)

    def reading(games, auc=0.5, planted=None):
        sites = invented.deal(words, rng, games) if isinstance(games, int) else games
        planted = gap(auc) * sites["is_self"] if planted is None else planted
        return swept(reader.read(folder, sites, rng, planted))

    reading.deal = lambda games: invented.deal(words, rng, games)
    return reading


def test_a_planting_scores_as_a_probe_refitted_on_the_planted_activations(played):
    sweep = played(40)
    plantings = Plantings(sweep, sweep.probes[0])
    x, scores = sweep.examples.activations(DEEP), plantings.at(0.8).probe
    directions = (x - x.mean(0)).T @ plantings.mixtures
    for column in range(4):
        labels = plantings.labels[:, column]
        planted = x + 0.8 * torch.outer(torch.tensor(labels).float(), directions[:, column])
        refitted = cross_fit(sweep.examples.relabelled(labels), planted).held_out[:, 0]
        assert np.corrcoef(scores[:, column], refitted)[0, 1] > 0.97


def test_the_stated_sensitivity_is_found_in_new_games_and_a_far_weaker_effect_is_not(played):
    null = played(32)
    auc = Sensitivity(null, null.probes[0], 0.05).decodable
    found = [
        sum(decodable(played(32, strength)).answer == "yes" for _ in range(12))
        for strength in (auc, 0.5 + (auc - 0.5) / 3)
    ]
    assert found[0] >= 7 > found[1]


def test_more_games_give_a_finer_sensitivity_as_the_fewer_foretold(played):
    (few, needed), (many, _) = (judge(played(games)) for games in (40, 256))
    coarse, fine = (verdicts["decodable"].sensitivity for verdicts in (few, many))
    assert 0.5 < fine < coarse
    assert f"AUC of {coarse:.2f} is found 80%" in few["decodable"].reason
    needed = needed.query("verdict == 'decodable'")
    foretold = np.exp(np.interp(fine, needed["effect"], np.log(needed["games"])))
    assert 128 < foretold < 512


def test_the_weakest_strength_is_where_the_power_crosses_its_target():
    assert weakest(lambda strength: min(strength / 2, 1)) == pytest.approx(2 * POWER, rel=0.01)
    assert weakest(lambda strength: 0.5) is None


def test_areas_of_many_columns_equal_those_of_each_alone(played):
    sweep = played(20)
    examples, labels = sweep.examples, sweep.labels[:, :3]
    scores = np.random.default_rng(0).integers(4, size=labels.shape).astype(float)
    alone = [
        stats.auc(s, y, folds=examples.cells).value for s, y in zip(scores.T, labels.T, strict=True)
    ]
    assert Areas.of(examples, scores, labels).value == pytest.approx(alone)


@pytest.mark.parametrize(("rival", "wider"), [(0.45, "low"), (0.9, "high")])
def test_a_gains_interval_reaches_further_where_its_baseline_may_be_a_fluke(rival, wider):
    own, other = np.random.default_rng(0).normal(0, 0.01, (2, 30))
    plain = stats.Linearised(0.05, own).interval()
    found = Lead(0.05, own, stats.Linearised(rival, other)).interval()
    reach = {"low": plain.low - found.low, "high": found.high - plain.high}
    assert reach.pop(wider) > 0.02
    assert list(reach.values()) == [0]


def test_a_reader_that_wins_on_both_sets_is_named_with_the_interaction(played):
    first, second = played.deal(40), played.deal(40)
    pairs = (played(first, 0.95), played(first, 0.6)), (played(second, 0.6), played(second, 0.8))
    found = home_advantage("AB", pairs, [read_shuffled] * 2)
    verdict = found.verdicts["self_specific"]
    assert verdict.answer == "not_detected"
    assert "A scored higher on both sets" in verdict.reason
    assert f"{found.summary['interaction']['estimate']:+.3f}" in verdict.reason
    assert verdict.sensitivity > 0.7, "B would have to overcome A's lead."


@pytest.mark.parametrize("is_likelihood", [True, False])
def test_a_home_advantage_says_whether_likelihood_accounts_for_it(played, is_likelihood):
    pairs = []
    for seed in (0, 1):
        sites = played.deal(40)
        fit = 2 * sites["is_self"] + np.random.default_rng(seed).standard_normal(len(sites))
        at_home = sites.assign(surprisal=-fit) if is_likelihood else sites
        pairs.append((played(at_home, planted=3 * fit), played(sites)))
    verdict = home_advantage("AB", pairs, [read_shuffled] * 2).verdicts["self_specific"]
    assert verdict.answer == "yes"
    assert ("likelihood may account" in verdict.reason) == is_likelihood


@pytest.mark.parametrize(("split", "answer"), [(0.3, "not_detected"), (1.0, "not_tested")])
def test_moves_that_the_visitor_reads_in_pieces_give_the_host_no_advantage(played, split, answer):
    """Both read a whole word equally well, and the visitor loses the signal in a split one."""
    pairs = []
    for _ in "ab":
        sites = played.deal(40)
        is_split = sites["token_id"] < 100 * split
        pieces = sites.loc[sites.index.repeat(1 + is_split)].reset_index(drop=True)
        signal = 2 * pieces["is_self"] * (pieces["token_id"] >= 100 * split)
        pairs.append((played(sites, planted=2 * sites["is_self"]), played(pieces, planted=signal)))
    found = home_advantage("AB", pairs, [read_shuffled] * 2)
    assert found.verdicts["self_specific"].answer == answer
    assert "tokenizers split" in "".join([*found.notes, found.verdicts["self_specific"].reason])
