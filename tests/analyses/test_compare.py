import shutil

import pytest

import selfrec
from experiments.calibration.probing import swept
from selfrec import UsageError
from selfrec.analyses.probe import verdicts
from tests.probing import planted

pytestmark = pytest.mark.filterwarnings("ignore:Possible leak")
QUICK = {"layers": [1], "permutations": 39}


@pytest.fixture
def copies(twins, tmp_path):
    return [selfrec.open_run(shutil.copytree(twins.path, tmp_path / name)) for name in "ab"]


@pytest.mark.slow
@pytest.mark.parametrize("effect", ["decodable", "beyond_surface"])
def test_the_difference_is_that_of_the_two_probes(copies, effect):
    weak, strong = planted(copies[0], strength=0.5), planted(copies[1], strength=3)
    found = selfrec.compare(weak, strong, effect=effect, **QUICK).verdicts["differs"]
    alone = [getattr(verdicts, effect)(swept(run)).estimate for run in (weak, strong)]
    assert found.estimate == pytest.approx(alone[0] - alone[1])
    assert (found.answer, found.high < 0) == ("yes", True)
    assert found.reason.split(":")[0].endswith(" b")


@pytest.mark.slow
def test_pairing_finds_a_difference_that_overlapping_intervals_hide_in_either_order(copies):
    pair = planted(copies[0], strength=1.4), planted(copies[1], strength=1.2)
    result, swapped = (selfrec.compare(*runs, **QUICK) for runs in (pair, pair[::-1]))
    readers = result.to_frame("readers")
    assert readers["low"][0] < readers["estimate"][1] < readers["estimate"][0]
    forth, back = result.verdicts["differs"], swapped.verdicts["differs"]
    assert forth.answer == "yes"
    assert (back.estimate, back.p, back.attempt) == (-forth.estimate, forth.p, 1)
    assert all(verdict.reason.split(":")[0].endswith(" a") for verdict in (forth, back))


def test_equal_readings_do_not_differ(copies):
    verdict = selfrec.compare(*(planted(run, strength=3) for run in copies), **QUICK).verdicts[
        "differs"
    ]
    assert (verdict.answer, verdict.estimate, verdict.p) == ("not_detected", 0, 1)


@pytest.mark.slow
def test_the_command_compares_two_models_and_counts_its_attempts(run, tiny_model, tmp_path, cli):
    other = selfrec.read("run", run, model=tiny_model("gpt2"), layers=[1], out=tmp_path / "other")
    assert "differs" in cli("compare", run.path, other.path, "--layers", 1)
    printed = cli("compare", other.path, run.path, "--layers", 1, "--seed", 1, "--json")
    assert (printed["attempt"], printed["verdicts"]["differs"]["exploratory"]) == (2, True)
    assert [len(each.history("compare")) for each in (run, other)] == [2, 2]


def test_runs_that_cannot_be_paired_are_refused(run, twins):
    with pytest.raises(UsageError, match="different games"):
        selfrec.compare(run, twins)
    with pytest.raises(UsageError, match="Both runs"):
        selfrec.compare(run, run.path)
