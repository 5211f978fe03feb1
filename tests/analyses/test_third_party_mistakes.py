"""What another package's analysis can get wrong, and what it must not be able to break."""

import shlex
from importlib.metadata import EntryPoint
from typing import Annotated

import pandas as pd
import pytest

import selfrec
from selfrec import SelfrecWarning, UsageError, Verdict
from selfrec.analyses.base import RunAnalysis, RunsAnalysis, SavingOptions
from selfrec.cli import make_app
from selfrec.core import registry
from selfrec.core.analysis import ANALYSES, RESERVED, analyses
from selfrec.core.findings import Findings, Question
from selfrec.core.spec import COMMAS
from selfrec.reporting.entries import Entry
from selfrec.studies.plan import Options
from tests.reporting.reading import words

pytestmark = pytest.mark.slow

YES = Verdict("yes", "It is so.", estimate=1.0, p=0.001)
MINE = Question("mine", "Is it mine?")
PLAY = {"model": "scripted:random", "turns": 1, "games": 10}


@pytest.fixture(autouse=True)
def registry_of_its_own(monkeypatch):
    analyses()
    monkeypatch.setattr(ANALYSES, "_defined", dict(ANALYSES._defined))


@pytest.fixture
def games(tmp_path):
    return selfrec.play("mirror", out=tmp_path / "games", **PLAY)


def define(found=None, bases=(RunAnalysis,), annotations=None, **declared):
    """As in a notebook, where a class has no source file."""
    found = found or Findings(verdicts={"mine": YES})
    body = {"name": "mine", "questions": (MINE,), "analyse": lambda self, *runs: found}
    body |= {"__module__": "__main__", "__annotations__": annotations or {}}
    return type("Mine", bases, body | declared)


@pytest.mark.filterwarnings("ignore::selfrec.SelfrecWarning")
@pytest.mark.parametrize(
    "declared", [{"name": "probe"}, {"questions": (Question("decodable", "Is it?"),), "order": -1}]
)
def test_it_cannot_give_another_analysiss_verdict(declared, games):
    kind = define(Findings(verdicts={"decodable": YES}), **declared)
    with pytest.raises(UsageError, match="another analysis"):
        kind.on([games]).result()
    assert games.verdicts["decodable"].answer == "not_tested"
    assert analyses()["probe"] is selfrec.probe.spec


def test_an_undeclared_verdict_is_not_taken_for_a_built_in_one(games):
    found = Findings(verdicts={"self_specific": YES, "decodable": YES})
    define(found, (RunsAnalysis, SavingOptions), subject="two readings").on([games]).result()
    entry = Entry.of(games, "")
    assert entry.shared == {} and entry.verdicts["decodable"].answer == "not_tested"


def test_a_class_that_is_renamed_in_a_notebook_takes_over_its_verdict(games):
    define()
    with pytest.warns(SelfrecWarning, match="mine is left out"):
        define(name="better").on([games]).result()
        assert games.verdicts["mine"].answer == "yes"


@pytest.mark.parametrize("name", ["read", "confirm", "probe-marker", "../up"])
def test_a_name_that_cannot_work_is_refused(name):
    with pytest.raises(UsageError, match="cannot be named"):
        define(name=name)


def test_every_command_and_key_of_a_plan_is_reserved():
    commands = {command.name for command in make_app().registered_commands}
    assert (commands | set(Options.model_fields)) - set(analyses()) <= set(RESERVED)


@pytest.mark.filterwarnings("ignore:Field name")
@pytest.mark.parametrize("option", ["name", "title", "order", "check"])
def test_an_option_cannot_hide_an_attribute(option):
    with pytest.raises(UsageError, match=f"option called '{option}'"):
        define(annotations={option: str}, **{option: "text"})


@pytest.mark.parametrize(
    "found",
    [
        Findings(verdicts={"mine": Verdict("yes", "No test.")}),
        Findings(verdicts={"mine": Verdict("yes", "No number.", p=float("nan"))}),
        Findings(verdicts={"mine": Verdict("yes", "Too weak.", p=0.2)}),
        Findings(verdicts={"mine": Verdict("no", "No such answer.", p=0.2)}),
        selfrec.Result(name="probe", verdicts={"decodable": YES}),
    ],
)
def test_what_would_escape_the_corrections_is_not_saved(found, games):
    with pytest.raises(UsageError, match="must be|cannot be named"):
        define(found).on([games]).result()
    assert games.history() == []


def test_a_result_without_settings_is_counted_by_its_options(games):
    found = selfrec.Result(name="mine", verdicts={"mine": YES})
    kind = define(found, annotations={"layer": int}, layer=0)
    assert [kind.on([games], layer=n).result().attempt for n in (0, 1, 0)] == [1, 2, 1]


def test_its_command_is_given_only_if_it_repeats_the_call(games, cli, monkeypatch):
    kinds = {"centre": bool, "plain": list[int], "commas": Annotated[list[int], COMMAS]}
    kind = define(annotations=kinds, centre=True, plain=[0], commas=[0])
    monkeypatch.setattr(ANALYSES, "is_installed", lambda _: True)
    result = kind.on([games], centre=False, commas=[1, 2]).result()
    assert cli(*shlex.split(result.call.text)[1:], "--json") == result.to_dict()
    assert kind.on([games], plain=[1, 2]).result().call.flags is None


def test_a_wrong_entry_point_is_left_out(monkeypatch):
    given = [
        ("probe", "a_package:Probe"),
        ("probe", "selfrec.analyses.probe:ProbeAnalysis"),
        ("function", "shlex:join"),
    ]
    entries = [EntryPoint(*each, "group") for each in given]
    monkeypatch.setattr(registry, "entry_points", lambda group: entries)
    with pytest.warns(SelfrecWarning) as warned:
        assert registry.Registry("group", "analysis").all() == {"probe": selfrec.probe.spec}
    assert len(warned) == 2


def test_an_analysis_of_games_cannot_break_or_change_the_runs_in_a_report(games):
    declared = {"subject": "games", "questions": ()}
    table = Findings({"counts": pd.DataFrame({"count": [1]})})
    define(table, (RunsAnalysis,), name="no_run_column", **declared)
    define(table, (RunsAnalysis,), {"needed": int}, name="needs_an_option", **declared)
    define(table, (RunsAnalysis, SavingOptions), name="saves", **declared)
    report = selfrec.report(games)
    assert "Counts" in words(report, "analysis-no_run_column")
    assert "needed" in words(report, "analysis-needs_an_option")
    assert games.history() == []


@pytest.mark.filterwarnings("ignore::selfrec.SelfrecWarning")
def test_a_study_keeps_its_verdicts_once_it_is_uninstalled(tmp_path):
    options = {"annotations": {"batch_size": int}, "batch_size": 8}
    define(bases=(RunsAnalysis,), subject="games", **options)
    plan = {"figures": [], "play": PLAY}
    before = selfrec.study(plan | {"mine": {}}, out=tmp_path)
    assert MINE.text in words(before, "analysis-mine")
    del ANALYSES._defined["mine"]
    with pytest.raises(UsageError, match="'mine'"):
        selfrec.study(plan | {"mine": {}}, out=tmp_path)
    after = selfrec.study(plan, out=tmp_path)
    pd.testing.assert_frame_equal(after.to_frame(), before.to_frame())
    assert after.to_frame().query("verdict == 'mine'")["p_corrected"].tolist() == [0.002]


def test_a_study_withdraws_a_yes_that_has_no_p(tmp_path):
    found = Findings(verdicts={"mine": Verdict("yes", "No test.")})
    define(found, (RunsAnalysis,), subject="games")
    table = selfrec.study({"figures": [], "play": PLAY, "mine": {}}, out=tmp_path).to_frame()
    assert table.query("verdict == 'mine'")["answer"].tolist() == ["not_tested"]
