"""A study that a release stored opens whole."""

import io
import shutil
from pathlib import Path

import pandas as pd
import pytest

import selfrec
from tests.stored.make_study import HERE, replace_in_texts, write_plan

pytestmark = pytest.mark.filterwarnings("ignore::selfrec.SelfrecWarning")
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
    """The rows of its table that the release also wrote, as text."""
    old, new = ((each / "verdicts.csv").read_text() for each in (STORED, study))
    old, new = (pd.read_csv(io.StringIO(text), dtype=str) for text in (old, new))
    return old, old[["run", "verdict"]].merge(new, how="left")[old.columns]


def test_the_same_call_runs_nothing_sound_again_and_gives_the_same_table(study, monkeypatch):
    def files():
        return {path: path.stat().st_mtime_ns for path in study.glob("run*/**/[!.]*.*")}

    before = files()
    for name in ("probe", "compare"):
        monkeypatch.setattr(getattr(selfrec, name).spec, "result", None)
    result = rerun(study)
    assert result.summary["failed"] == 0
    assert files().items() >= before.items()
    pd.testing.assert_frame_equal(*stored_rows(study))
    assert "first (revision" in result.summary["methods"]
