import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import selfrec
from experiments.calibration.simulate import Altered

QUICK = {"layers": [0], "permutations": 19}
V1 = Path(__file__).parents[1] / "stored" / "v1" / "run"


def claim(run, p, save=True, **settings):
    verdict = selfrec.Verdict("yes" if p <= 0.05 else "not_detected", "It was found.", p=p)
    result = selfrec.Result(name="probe", verdicts={"decodable": verdict}, settings=settings)
    return run.conclude(result, save=save)


def files(run):
    return {path.name: path.read_bytes() for path in run.path.glob("analyses/*.json")}


@pytest.mark.slow
def test_attempt_k_has_its_p_multiplied_by_k_and_is_exploratory(run, cli):
    ps = 0.4, 0.03, 0.01
    first, second, third = (claim(run, p, seed=i).verdicts["decodable"] for i, p in enumerate(ps))
    assert [(v.answer, v.p, v.exploratory) for v in (first, second, third)] == [
        ("not_detected", 0.4, False), ("not_detected", 0.06, True), ("yes", 0.03, True)
    ]  # fmt: skip
    assert "It was found" not in second.reason
    assert "The planned test said not detected" in third.reason
    assert [r.verdicts["decodable"] for r in run.history("probe")] == [first, second, third]
    assert run.verdicts == selfrec.report(run).verdicts
    assert run.verdicts["decodable"] == third
    assert "yes (exploratory)" in cli("report", run.path)
    assert '<small class="exploratory">' in (run.path / "report.html").read_text()


@pytest.mark.slow
def test_an_identical_call_is_no_new_attempt_however_it_is_spelt(run, cli):
    first = selfrec.probe(run, **QUICK)
    selfrec.probe(run, seed=1, **QUICK)
    before = files(run)
    again = selfrec.probe(run, target="author", layers="0", permutations=np.int64(19), seed=0.0)
    assert again.to_dict() == first.to_dict()
    assert cli("probe", run.path, "--layers", 0, "--permutations", 19, "--json")["attempt"] == 1
    assert files(run) == before
    assert [result.settings["seed"] for result in run.history("probe")] == [0, 1]
    assert torch.equal(run.history("probe")[0].probe.direction, first.probe.direction)


@pytest.mark.slow
def test_more_games_are_another_attempt_and_another_question_is_not(run, model):
    claim(run, 0.2)
    assert selfrec.probe(run, target="guess", **QUICK).attempt == 1
    longer = selfrec.play("mirror", model=model, turns=3, games=33, out=run.path)
    assert claim(longer, 0.2).attempt == 2
    assert [(r.stale, len(r.game_ids)) for r in longer.history("probe")] == [(1, 32), (0, 33)]


@pytest.mark.slow
def test_targets_of_one_name_that_select_other_sites_are_other_attempts(run):
    targets = [selfrec.Target("late", {"role": "move"}, {"turn": turn}) for turn in (2, 3)]
    assert [selfrec.probe(run, target=target, **QUICK).attempt for target in targets] == [1, 2]


def test_a_look_with_custom_steering_counts_against_the_preset_test(run):
    def steered(name, p, **settings):
        verdicts = {"used": selfrec.Verdict("yes" if p < 0.05 else "not_detected", "", p=p)}
        return run.conclude(selfrec.Result(name=name, verdicts=verdicts, settings=settings))

    steered("steer-custom", 0.5, placebos=1)
    steered("steer", 0.02, placebos=5)
    assert (run.verdicts["used"].p, run.verdicts["used"].exploratory) == (0.04, True)
    assert "The planned test said not detected" in run.verdicts["used"].reason
    assert steered("steer-custom", 0.5, placebos=2).attempt == 3


def test_what_was_not_tested_costs_nothing(run):
    untested = {"decodable": selfrec.Verdict.untested("No.")}
    run.conclude(selfrec.Result(name="probe", verdicts=untested))
    assert claim(run, 0.04, seed=1).verdicts["decodable"].answer == "yes"


def test_an_unsaved_result_is_corrected_and_says_that_it_was_not_counted(run):
    claim(run, 0.2)
    unsaved = claim(run, 0.04, save=False, seed=1)
    assert unsaved.verdicts["decodable"].p == 0.08
    assert "not counted" in unsaved.notes[-1]
    assert len(run.history("probe")) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Possible leak")
def test_a_strong_effect_survives_many_attempts_since_it_gets_more_permutations(run):
    for earlier in range(15):
        claim(run, 0.5, seed=earlier)
    marked = torch.tensor((run.sites["role"] == "mirror").to_numpy())[:, None]
    result = selfrec.probe(Altered(run, {0: run.activations(0) + 9 * marked}), **QUICK)
    assert (result.attempt, result.summary["permutations"]) == (16, 639)
    assert result.verdicts["decodable"].p == 16 / 640


def test_attempts_at_the_same_moment_get_different_numbers(run):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: claim(selfrec.open_run(run.path), 0.5, seed=i), range(6)))
    assert [result.attempt for result in run.history("probe")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("copy", ["probe_old.json", "probe.9.json"])
def test_a_copy_of_a_result_does_not_shadow_it(run, copy):
    claim(run, 0.01)
    claim(run, 0.4, seed=1)
    shutil.copy(run.path / "analyses" / "probe.json", run.path / "analyses" / copy)
    with pytest.warns(selfrec.SelfrecWarning, match="is a copy"):
        assert run.verdicts["decodable"].answer == "not_detected"


@pytest.mark.slow
def test_another_readers_result_gives_no_verdict_and_is_no_attempt(run, tiny_model, tmp_path):
    claim(run, 0.01)
    other = selfrec.read("run", run, model=tiny_model("smollm", 1), out=tmp_path / "other")
    shutil.copytree(run.path / "analyses", other.path / "analyses")
    with pytest.warns(selfrec.SelfrecWarning, match="another run or reader"):
        assert other.verdicts["decodable"].answer == "not_tested"
        assert claim(other, 0.4, seed=1).attempt == 1
    assert files(other)["probe.json"] == files(run)["probe.json"]


@pytest.mark.slow
def test_a_result_of_the_first_release_is_the_first_attempt(tmp_path):
    run = selfrec.open_run(shutil.copytree(V1, tmp_path / "run"))
    stored = files(run)["probe.json"]
    assert selfrec.probe(run, permutations=19).attempt == 1, "It is the same call."
    assert selfrec.probe(run, permutations=19, seed=1).attempt == 2
    old, redone, _ = run.history("probe")
    assert (old.attempt, old.version, bool(redone.version)) == (1, None, True)
    assert old.verdicts["decodable"].p == json.loads(stored)["verdicts"]["decodable"]["p"]
    assert files(run)["probe.json"] == stored


def test_metrics_that_differ_only_in_what_they_close_over_are_two_attempts(run, model):
    def attempt(token):
        def metric(logits, contrast):
            return logits[token].sum()

        return selfrec.patch(run, metric=metric, games=1, layers=0, model=model).attempt

    assert [attempt(each) for each in (3, torch.tensor([4]), 3)] == [1, 2, 1]
    (run.path / "analyses/patch-custom.2.json").unlink()
    saved = json.loads((file := run.path / "analyses/patch-custom.json").read_text())
    del saved["settings"]["metric_data"]  # As format 2 stored it.
    file.write_text(json.dumps(saved | {"format_version": 2}))
    assert attempt(3) == 1


def test_a_contrast_has_the_digest_that_format_2_stored(model):
    pair = selfrec.contrast("the river", "the stone", (" is", " was"))
    found = selfrec.patch(contrasts=pair, layers=0, model=model)
    assert found.settings["contrasts"] == "cf30e55eb5eaca8b"
