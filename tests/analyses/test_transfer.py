"""A probe that is tested on another run never scores material that it was trained on."""

from dataclasses import replace

import numpy as np
import pytest

import selfrec
from experiments.calibration.trials import texts
from experiments.calibration.trials.custom import NaiveBayes
from experiments.calibration.trials.texts import AUTHORS, marked, some
from tests.probing import QUICK, planted

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runs(model, tmp_path_factory):
    """So few texts that a probe learns them by heart, again with other prompts, and new ones."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("runs")
    first, new = (
        [
            (prompt, some(rng, 6), by)
            for prompt in [some(rng, 5) for _ in range(12)]
            for by in AUTHORS
        ]
        for _ in range(2)
    )
    tables = {
        "first": first,
        "reordered": [(f"{prompt}?", f"{text}.", by) for prompt, text, by in first[::-1]],
        "reworded": [(f"Case {i // 2}", text, by) for i, (_, text, by) in enumerate(first)],
        "new": new,
    }
    return {name: texts.read(rows, model, folder / name) for name, rows in tables.items()}


@pytest.fixture(scope="module")
def result(runs):
    return selfrec.probe(runs["first"], **QUICK)


@pytest.mark.parametrize("copy", ["first", "reordered", "reworded"])
def test_an_edited_copy_scores_as_the_held_out_original_does(runs, result, copy, tmp_path):
    result.probe.save(tmp_path / "probe")
    probe = selfrec.load_probe(tmp_path / "probe")
    with pytest.warns(UserWarning, match="12 of 12|24 of 24"):
        found = probe.evaluate(runs[copy]).estimate
    assert not probe.apply(runs[copy])["is_new"].any()
    assert found == pytest.approx(
        result.verdicts["decodable"].estimate, abs=0.15 * (copy != "first")
    )
    with pytest.warns(UserWarning, match="does not record"):
        assert replace(probe, trained_on=None).evaluate(runs[copy]).estimate > found + 0.2
    if copy != "first":
        assert selfrec.transfer([runs["first"], runs[copy]]).to_frame()["auc"][1] == pytest.approx(
            found
        )


def test_new_material_is_scored_by_the_probe_itself(runs, result):
    probe = result.probe
    assert probe.apply(runs["new"])["is_new"].all()
    table = runs["new"].examples()
    scores = probe(runs["new"].activations(probe.layer)[table["site"].tolist()]).numpy()
    ours, theirs = (scores[table["label"] == side] for side in (True, False))
    assert probe.evaluate(runs["new"]).estimate == pytest.approx((ours[:, None] > theirs).mean())


@pytest.mark.parametrize("options", [{}, {"estimator": NaiveBayes()}], ids=["ridge", "own"])
def test_a_real_effect_still_transfers_to_a_copy(runs, options):
    pair = [marked(runs[name], np.random.default_rng(1)) for name in ("first", "reordered")]
    assert selfrec.transfer(pair, **options).to_frame()["auc"].min() > 0.85


def test_steering_tests_a_given_probe_by_the_fits_that_never_saw_those_games(twins, model):
    probe = selfrec.probe(twins, layers=[0], permutations=19, save=False).probe
    options = {"model": model, "operation": "add", "strengths": [1], "games": 12, "save": False}
    held_out, seen = (
        selfrec.steer(twins, probe=each, placebos=1, **options).to_frame("parts").iloc[2]["p"]
        for each in (probe, replace(probe, trained_on=None))
    )
    assert seen < 0.05 < held_out


def test_transfer_needs_the_same_direction_and_names_shared_games(twins, run):
    opposed = planted(run, 1, 5, run.sites["role"] == "window")
    runs = [planted(twins, 1, 5), planted(run, 1, 5), opposed]
    result = selfrec.transfer(runs)
    matrix = result.to_frame()["auc"].to_numpy().reshape(3, 3)
    assert matrix[:2, :2].min() > 0.9 < matrix[2, 2]
    assert max(*matrix[:2, 2], *matrix[2, :2]) < 0.1
    assert sum("32 of 32" in note for note in result.notes) == 2


def test_transfer_between_two_models_is_refused(run, tiny_model, tmp_path):
    other = selfrec.read(
        "run", run, model=tiny_model("smollm", 1), layers=[1], out=tmp_path / "other"
    )
    with pytest.raises(selfrec.UsageError, match="different models"):
        selfrec.transfer([run, other])
