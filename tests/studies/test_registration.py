"""What is planned, what is exploratory, and the correction. Scripted players keep these quick."""

import csv
import hashlib
import shutil
from itertools import combinations

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import selfrec
from selfrec.stats.corrections import holm
from selfrec.studies.execution import Execution
from selfrec.studies.export.latex import escape
from selfrec.studies.registration import Registration, Step, Version
from selfrec.studies.verdicts import confirmed, correct

pytestmark = pytest.mark.filterwarnings("ignore::selfrec.SelfrecWarning")


def plan_of(seeds=(0, 1), games=12, **more):
    """A player that marks its source, so each run says `available` with p = 2 ** -games."""
    play = {"model": "scripted:marker", "turns": 4, "games": games}
    return {"figures": [], "play": play, "grid": {"seed": list(seeds)}, **more}


def rows_of(result):
    return result.to_frame().dropna(subset="family").set_index("run")


@given(st.lists(st.floats(0, 1), min_size=1, max_size=4), st.integers(0, 2))
def test_holm_is_closed_testing_with_bonferroni(ps, missing):
    every = [*ps, *[1.0] * missing]
    sets = [s for size in range(len(every)) for s in combinations(range(len(every)), size + 1)]
    closed = [
        max(min(1, len(s) * min(every[j] for j in s)) for s in sets if i in s)
        for i in range(len(ps))
    ]
    assert holm(ps, len(every)).tolist() == pytest.approx(closed)


def test_the_answer_follows_the_corrected_p_in_the_table_and_the_report(tmp_path):
    result = selfrec.study(plan_of(games=5), out=tmp_path)
    for row in rows_of(result).itertuples():
        assert (row.p, row.p_corrected, row.answer) == (1 / 32, 1 / 16, "not_detected")
        assert selfrec.open_run(tmp_path / row.Index).verdicts["available"].answer == "yes"
    page = (tmp_path / "report.html").read_text()
    assert "not survive" in page and "alone, p is 0.031" in page
    stored = (tmp_path / "plans" / "1.toml").read_bytes()
    assert hashlib.sha256(stored).hexdigest() == result.summary["plan_hash"]


@pytest.mark.slow
def test_a_failed_step_loses_no_other_and_stays_in_the_family(tmp_path, cli, earlier_study):
    (tmp_path / "seed-1").mkdir()
    (tmp_path / "seed-1" / "notes.txt").write_text("mine")
    result = selfrec.study(plan_of(seeds=(0, 1, 2)), out=tmp_path)
    rows = rows_of(result)
    assert list(rows["answer"]) == ["yes", "not_tested", "yes"]
    assert rows["p_corrected"]["seed-0"] == 3 * 2**-12
    assert "holds other files" in result.to_frame("failures")["error"].item()
    assert "seed-1/play" in cli("study", tmp_path / "plans/1.toml", "--out", tmp_path, status=1)

    shutil.rmtree(tmp_path / "seed-1")
    mended = rows_of(earlier_study(plan_of(seeds=(0, 1, 2)), out=tmp_path))
    assert set(zip(mended["answer"], mended["family"], strict=True)) == {("yes", "planned")}


@pytest.mark.slow
@pytest.mark.usefixtures("without_reports")
def test_later_changes_are_exploratory_and_take_nothing_away(tmp_path):
    first = rows_of(selfrec.study(plan_of(), out=tmp_path / "study"))
    reworded = plan_of(seeds=(1, 0), title="Only words")
    reworded["play"] |= {"window": "panel", "batch_size": 4}
    pd.testing.assert_frame_equal(rows_of(selfrec.study(reworded, out=tmp_path / "study")), first)

    selfrec.study(plan_of(seeds=(0, 2)), out=tmp_path / "study")
    result = selfrec.study(plan_of(seeds=(0,), games=14), out=tmp_path / "study")
    rows = rows_of(result)
    pd.testing.assert_frame_equal(rows[:2], first)
    later = rows[2:][["exploratory", "n", "p_corrected"]].to_dict("index")
    assert later == {
        "seed-2": {"exploratory": True, "n": 12, "p_corrected": 3 * 2**-12},
        "seed-0-2": {"exploratory": True, "n": 14, "p_corrected": 4 * 2**-14},
    }
    assert "(2) are exploratory" in result.summary["methods"]
    assert (tmp_path / "study/verdicts.tex").read_text().count("yes (exploratory)") == 2

    shutil.unpack_archive(result.summary["bundle"], tmp_path / "bundle")
    for name in ("plan-1", "plan-2", "plan-3", "plan"):
        assert f"{name}.toml" in (tmp_path / "bundle/README.md").read_text()
        repeated = selfrec.study(tmp_path / "bundle" / f"{name}.toml", out=tmp_path / "repeat")
    pd.testing.assert_frame_equal(rows_of(repeated), rows)


@pytest.mark.slow
def test_games_from_before_the_plan_make_it_exploratory(tmp_path):
    selfrec.play("mirror", out=tmp_path / "seed-0", **plan_of()["play"])
    result = selfrec.study(plan_of(), out=tmp_path)
    assert rows_of(result)["exploratory"].all()
    assert "after games" in result.summary["methods"]


@pytest.mark.slow
def test_deleting_the_runs_does_not_make_a_new_plan_a_first_one(tmp_path, earlier_study):
    earlier_study(plan_of(seeds=[0]), out=tmp_path)
    shutil.rmtree(tmp_path / "seed-0")
    rows = rows_of(selfrec.study(plan_of(seeds=[1]), out=tmp_path))
    assert rows["family"].to_dict() == {"seed-0": "planned", "seed-1": "exploratory"}


@pytest.mark.slow
def test_one_more_line_confirms_each_yes_on_new_games(tmp_path, earlier_study):
    plan = plan_of() | {"grid": {"window": ["panel", "twin"]}}
    earlier_study(plan, out=tmp_path)
    rows = rows_of(selfrec.study(plan | {"confirm": {}}, out=tmp_path))
    assert rows["family"].to_dict() == {
        "panel": "planned",
        "twin": "planned",
        "panel-confirmation": "confirmation",
    }
    assert rows["confirmed"].dropna().to_dict() == {"panel": True}
    assert rows["p_corrected"]["panel-confirmation"] == 2**-12
    old, new = (selfrec.open_run(tmp_path / name).games for name in ("panel", "panel-confirmation"))
    assert not {str(g["source_1"]) for g in old} & {str(g["source_1"]) for g in new}

    again = rows_of(earlier_study(plan | {"confirm": {"games": 14}}, out=tmp_path))
    assert again["family"]["panel-confirmation-2"] == "exploratory"


@pytest.mark.slow
@pytest.mark.usefixtures("without_reports")
def test_a_block_can_leave_the_confirmation_out(tmp_path):
    blocks = {"with": {"play": {"seed": 1}}, "without": {"play": {"seed": 2}, "confirm": False}}
    rows = rows_of(selfrec.study(plan_of(blocks=blocks, confirm={}), out=tmp_path))
    assert rows["answer"].to_dict() == dict.fromkeys(
        ["with", "without", "with-confirmation"], "yes"
    )


@pytest.mark.slow
@pytest.mark.usefixtures("without_reports")
def test_a_files_texts_cannot_confirm_themselves(tiny_folder, tmp_path):
    rows = [{"prompt": f"Say {n}", "ours": f"sun {n}", "theirs": f"dog {n}"} for n in range(20)]
    pd.DataFrame(rows).to_csv(tmp_path / "texts.csv", index=False)
    play = {"game": "lineup", "model": tiny_folder("smollm", 0), "source": tmp_path / "texts.csv"}
    play |= {"author_columns": ["ours", "theirs"], "self_author": "ours", "ask": "none"}
    plan = {"figures": [], "play": play, "probe": {"pooling": "mean"}, "confirm": {}}
    study = selfrec.study(plan, out=tmp_path / "out")
    rows = rows_of(study)
    assert "yes" in set(rows["answer"])
    assert set(rows["family"]) == {"planned"}
    assert rows["confirmed"].isna().all()
    assert any("[confirm]" in note for note in study.notes)


@pytest.mark.slow
@pytest.mark.usefixtures("without_reports")
def test_the_last_shard_finishes_the_study(tmp_path):
    plan = plan_of(seeds=(0, 1, 2), confirm={}, behaviour={})
    early = selfrec.study(plan, out=tmp_path / "shared", shard="1/2")
    assert "not final" in early.notes[0]
    assert "report" not in early.summary
    available = rows_of(early).query("verdict == 'available'")
    # The family is `available` and `says` for each of the three runs, finished or not.
    assert available["p_corrected"].dropna().tolist() == [6 * 2**-12] * 2
    assert not (tmp_path / "shared/verdicts.csv").exists()
    selfrec.study(plan, out=tmp_path / "shared", shard="0/2")
    selfrec.study(plan, out=tmp_path / "alone")
    for name in ("verdicts.csv", "tables/all/behaviour-accuracy.csv"):
        assert (tmp_path / "shared" / name).read_text() == (tmp_path / "alone" / name).read_text()


@pytest.mark.usefixtures("without_reports")
def test_the_check_the_estimate_and_the_progress_count_the_same_steps(
    tmp_path, capsys, monkeypatch
):
    plan, counts = plan_of(games=2, behaviour={}), []
    run = Execution.run
    monkeypatch.setattr(Execution, "run", lambda *args: (counts.append(len(args[1])), run(*args)))
    for out, shard, steps in (("whole", None, 5), ("shared", "0/2", 2)):
        checked = selfrec.study(plan, out=tmp_path / out, shard=shard, check=True)
        counts.clear()
        selfrec.study(plan, out=tmp_path / out, shard=shard)
        assert checked.summary["estimate"]["steps"] == counts[0] == steps
        assert f"{steps} steps are left" in capsys.readouterr().err


@pytest.mark.usefixtures("without_reports")
def test_shards_are_cut_by_work_whatever_is_done_already(tmp_path):
    plan = plan_of() | {"grid": {"games": [9, 2, 3, 4]}}
    selfrec.study(plan, out=tmp_path, shard="0/2")
    assert [path.name for path in tmp_path.glob("games-*")] == ["games-9"]
    assert "report" in selfrec.study(plan, out=tmp_path, shard="1/2").summary


def test_a_difference_with_the_other_sign_confirms_nothing():
    def step(run, family, **more):
        tests = [("differs", run)]
        return Step(
            action="compare", label=run, runs=[run], tests=tests, family=family, version=1, **more
        )

    def results(estimate):
        verdict = selfrec.Verdict("yes", "They differ.", estimate=estimate, p=0.001)
        return {"": selfrec.Result(name="compare", verdicts={"differs": verdict})}

    steps = {"first": step("a", "planned"), "again": step("b", "confirmation", confirms="first")}
    held = Registration(versions=[Version(sha256="", date="", steps=["first"])], steps=steps)
    for estimate, holds in ((-0.1, True), (0.2, False)):
        found = {"first": results(-0.2), "again": results(estimate)}
        tests = correct(held, found, dict.fromkeys(steps))
        assert confirmed(held, tests) == {("first", "a", "differs"): holds}


@pytest.mark.slow
def test_a_figure_shows_settings_as_given_and_an_unused_label_is_named(tmp_path, earlier_study):
    plan = plan_of(games=2, labels={"dose": "Share", "doze": "Sleep"}) | {"figures": ["svg"]}
    with pytest.warns(selfrec.SelfrecWarning, match="the words 'doze', so"):
        earlier_study(plan | {"grid": {"dose": [1.0, 0.0625], "turns": [1, 2]}}, out=tmp_path)
    drawn = (tmp_path / "figures/study-available_heatmap.svg").read_text()
    assert ">0.0625<" in drawn and "1.000" not in drawn


def test_a_users_file_is_not_replaced(tmp_path):
    (tmp_path / "verdicts.csv").write_text("mine")
    with pytest.raises(selfrec.UsageError, match="left as it is"):
        selfrec.study(plan_of(), out=tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["verdicts.csv"]


@pytest.mark.slow
def test_a_users_text_stays_text(tmp_path):
    texts = ["=1+1", r"\input{x} 5% & $a_b$", "../../<b>"]
    selfrec.study(plan_of(games=2) | {"grid": {"plant": texts}}, out=tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    with (tmp_path / "out/verdicts.csv").open() as file:
        assert {row["plant"] for row in csv.DictReader(file)} == {"'=1+1", *texts[1:]}
    as_latex = r"\textbackslash{}input\{x\} 5\% \& \$a\_b\$"
    assert f"\n{as_latex} & available" in (tmp_path / "out/verdicts.tex").read_text()
    assert as_latex in (tmp_path / "out/methods.tex").read_text()
    assert escape("[a]--\n\n^^41") == r"{[}a{]}-{}- \textasciicircum{}\textasciicircum{}41"


def test_a_lower_bound_that_fails_only_the_correction_is_not_tested(tmp_path):
    play = {"model": "scripted:marker", "turns": 4}
    kinds = {"exact": {"games": 5}, "bound": {"games": 6, "moves": "word"}}
    plan = {"figures": [], "play": play, "grid": {"observer": kinds}}
    table = rows_of(selfrec.study(plan, out=tmp_path))
    assert list(table["p"]) == [2**-5] * 2
    assert table["answer"].to_dict() == {"exact": "not_detected", "bound": "not_tested"}
    rows = [row for row in (tmp_path / "verdicts.tex").read_text().splitlines() if "avail" in row]
    assert all(metric in row for metric, row in zip(table["metric"], rows, strict=True))
