"""A study that a release stored opens whole."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import selfrec
from tests.stored.make_study import HERE, replace_in_texts, write_plan

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::selfrec.SelfrecWarning")]
STORED = Path(__file__).with_name("v2") / "study"


@pytest.fixture
def study(tmp_path):
    """A copy of it, beside its plan and models."""
    write_plan(tmp_path)
    folder = shutil.copytree(STORED, tmp_path / "study")
    replace_in_texts(folder, HERE, tmp_path.as_posix())
    return folder


def rerun(study):
    return selfrec.study(study.with_name("plan.toml"), out=study)


def stored_rows(study):
    """The rows of its table that the release also wrote, as text.

    A reason's sentence on the correction is left out, since a study words that afresh.
    """
    old, new = (pd.read_csv(each / "verdicts.csv", dtype=str) for each in (STORED, study))
    for table in (old, new):
        table["reason"] = table["reason"].str.replace(r"[^.]*correction[^.]*\.", "", regex=True)
    return old, old[["run", "verdict", "family"]].merge(new, how="left")[old.columns]


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def test_the_same_call_runs_nothing_sound_again_and_gives_the_same_table(study, monkeypatch):
    def files():
        return {path: path.stat().st_mtime_ns for path in study.glob("run*/**/[!.]*.*")}

    before = files()
    for name in ("probe", "compare"):
        monkeypatch.setattr(getattr(selfrec, name).spec, "result", None)
    checked = selfrec.study(study.with_name("plan.toml"), out=study, check=True)
    assert checked.summary["estimate"]["disk_bytes"] == 0
    result = rerun(study)
    assert result.summary["failed"] == 0
    assert files().items() >= before.items()
    pd.testing.assert_frame_equal(*stored_rows(study))
    added = result.to_frame().query("verdict == 'says' and run == 'run'")
    assert added[["family", "exploratory"]].values.tolist() == [["exploratory", True]]
    assert "first (revision" in result.summary["methods"]


@pytest.mark.usefixtures("without_reports")
def test_only_the_step_that_is_out_of_date_is_done_again(study):
    steps = json.loads((study / "study.json").read_text())["steps"]
    (key,) = (key for key, step in steps.items() if step["label"] == "run-read-by-first/probe")
    (run,) = steps[key]["runs"]
    edit(
        study / f".study/steps/{key}.json",
        lambda old: old["verdicts"][run]["beyond_surface"].update(answer="yes", p=0.001),
    )
    rows = rerun(study).to_frame().query("verdict == 'beyond_surface' and family == 'planned'")
    assert rows["answer"].tolist() == ["not_detected"] * 2
    assert not rows["exploratory"].any()
    assert [path.parts[-3] for path in study.glob("*/analyses/*.2.json")] == ["run-read-by-first"]


def test_verdicts_on_faulty_games_keep_their_answers_and_are_marked(study):
    note = "System messages that were read as the start of the user's: 1."
    edit(study / "run/manifest.json", lambda m: m["identity"]["settings"].update(notes=[note]))
    rerun(study)
    old, new = stored_rows(study)
    assert new[["answer", "p"]].equals(old[["answer", "p"]])
    assert new["run"][new["reason"].str.contains("Out of date")].tolist() == ["run"]


@pytest.mark.usefixtures("without_reports")
def test_an_edit_is_kept_and_a_figure_can_still_be_drawn(study):
    (study / "methods.txt").write_text("mine")
    plan = study.with_name("plan.toml")
    kept = plan.read_text().replace("[probe]", "").replace("[behaviour]", "")
    plan.write_text(kept.replace("figures = []", "figures = ['svg']"))
    for charts in study.glob(".study/steps/*.charts.json"):
        if "/compare-" not in charts.read_text():
            charts.unlink()  # Drawing is slow.
    rerun(study)
    assert (study / "edited/methods.txt").read_text() == "mine"
    assert list(study.glob("figures/run-read-by-first/compare-*.svg"))


@pytest.mark.usefixtures("without_reports")
def test_a_run_from_elsewhere_is_not_taken_for_the_studys(study):
    shutil.rmtree(study / "run")
    selfrec.play("mirror", model="scripted:marker", turns=4, games=10, seed=1, out=study / "run")
    errors = rerun(study).to_frame("failures").set_index("step")["error"]
    assert "different run" in errors["run/play"]
