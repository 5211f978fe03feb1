"""A study's folder beside the user's own files, and with parts that were copied or replaced."""

import shutil
import zipfile

import pytest

import selfrec
from selfrec import UsageError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::selfrec.SelfrecWarning")]
PLAY = {"model": "scripted:marker", "turns": 4, "games": 8}
PLAN = {"figures": [], "play": PLAY, "grid": {"window": ["twin"]}, "behaviour": {}}
AMENDED = PLAN | {"grid": {"window": ["panel"]}}


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    ("name", "before"), [("plans/1.toml", None), ("plans/2.toml", "0/1"), ("methods.txt", "0/2")]
)
@pytest.mark.usefixtures("without_reports")
def test_a_users_file_stops_a_study_that_needs_its_name(name, before, tmp_path):
    if before:
        selfrec.study(PLAN, out=tmp_path, shard=before)
    mine = put(tmp_path / name)
    with pytest.raises(UsageError, match=f"{name} exists.*left as it is"):
        selfrec.study(AMENDED, out=tmp_path)
    assert mine.read_text() == "mine"
    mine.unlink()
    assert not selfrec.study(AMENDED, out=tmp_path).summary["failed"]


@pytest.mark.usefixtures("without_reports")
def test_the_users_tables_and_figures_stay(tmp_path):
    plan = PLAN | {"figures": ["svg"]}
    selfrec.study(plan, out=tmp_path / "clean")
    figure, table = (
        min((tmp_path / "clean").glob(f"{kind}/all/*")).relative_to(tmp_path / "clean")
        for kind in ("figures", "tables")
    )
    names = table, figure, figure.with_suffix(".tex"), figure.with_suffix(".png"), "plans/a.toml"
    mine = [put(tmp_path / "out" / name) for name in names]
    failures = selfrec.study(plan, out=tmp_path / "out").to_frame("failures")
    assert table.name in failures["error"].item()
    assert mine[0].read_text() == "mine"
    mine.pop(0).unlink()
    assert not selfrec.study(plan, out=tmp_path / "out").summary["failed"]
    assert {path.read_text() for path in mine} == {"mine"}


@pytest.mark.usefixtures("without_reports")
def test_each_edit_is_kept_when_a_file_is_written_afresh(tmp_path):
    methods = selfrec.study(PLAN, out=tmp_path).summary["methods"]
    for edit in ("first", "second"):
        put(tmp_path / "methods.txt", edit)
        selfrec.study(PLAN, out=tmp_path)
    assert (tmp_path / "methods.txt").read_text().strip() == methods
    assert {path.read_text() for path in tmp_path.glob("edited/*.txt")} == {"first", "second"}


@pytest.mark.usefixtures("without_reports")
def test_a_copy_without_hidden_folders_is_whole_again_or_is_refused(tmp_path):
    def copy(name):
        hidden = shutil.ignore_patterns(".*")
        return shutil.copytree(tmp_path / "study", tmp_path / name, ignore=hidden)

    selfrec.study(PLAN, out=tmp_path / "study")
    selfrec.study(PLAN, out=copy("copy"))
    for name in ("verdicts.csv", "bundle.zip"):
        assert (tmp_path / "copy" / name).read_bytes() == (tmp_path / "study" / name).read_bytes()
    selfrec.study(AMENDED, out=tmp_path / "copy")
    assert not (tmp_path / "copy/edited").exists()

    selfrec.study(AMENDED, out=tmp_path / "study")
    with pytest.raises(UsageError, match="lacks its hidden folder"):
        selfrec.study(AMENDED, out=copy("amended"))


def test_a_run_from_elsewhere_is_not_the_studys(tmp_path):
    selfrec.study(PLAN, out=tmp_path)
    shutil.rmtree(tmp_path / "twin")
    other = selfrec.play("mirror", out=tmp_path / "twin", **PLAY)
    result = selfrec.study(PLAN, out=tmp_path)
    errors = result.to_frame("failures").set_index("step")["error"]
    assert "holds a different run" in errors["twin/play"]
    assert "needs the run twin" in errors["all/behaviour"]
    assert set(result.to_frame()["answer"]) == {"not_tested"}
    assert selfrec.open_run(other.path).games == other.games


def test_another_model_in_an_organisms_place_is_not_taken_for_it(tiny_folder, tmp_path):
    shutil.copytree(tiny_folder("smollm"), tmp_path / "marker")
    plan = {"figures": [], "play": PLAY | {"model": "organism:marker"}, "organisms": {"marker": {}}}
    failures = selfrec.study(plan, out=tmp_path).to_frame("failures")
    assert "holds another model" in failures["error"].item()


def test_no_text_file_holds_a_terminal_escape(tmp_path):
    plan = PLAN | {"figures": ["svg"], "grid": {"plant": ["a\x1b[31mb\x9b0m\u202e"]}}
    result = selfrec.study(plan, out=tmp_path / "study")
    assert "a\\x1b[31mb" in (tmp_path / "study/methods.txt").read_text()
    zipfile.ZipFile(result.summary["bundle"]).extractall(tmp_path / "bundle")
    kinds = (".txt", ".tex", ".csv", ".md", ".svg", ".html")
    for path in (path for path in tmp_path.rglob("*") if path.suffix in kinds):
        assert not set("\x1b\x9b\u202e") & set(path.read_text()), path
    assert (tmp_path / "study/study.json").read_text().isascii()
