"""Plans that teach."""

import shutil
import zipfile

import pandas as pd
import pytest

import selfrec
from selfrec import UsageError
from selfrec.games.mirror.lists import builtin_words
from selfrec.store.study import StudyStore
from tests.reporting.reading import words

SMALL = {"games": 10, "turns": 4, "layers": [1], "window": "panel"}
BRIEF = {"games": 10, "steps": 2}


@pytest.fixture(scope="module")
def base(tiny_folder):
    return str(tiny_folder("smollm", 0))


@pytest.fixture(scope="module")
def peer(tiny_folder):
    return str(tiny_folder("smollm", 1))


@pytest.fixture
def checked(base, tmp_path):
    """The runs of a plan, by name."""

    def check(play=(), **tables):
        plan = {"play": SMALL | {"model": base} | dict(play), **tables}
        return selfrec.study(plan, out=tmp_path / "out", check=True)

    return check


@pytest.fixture(scope="module")
def plan(base, peer):
    teach = BRIEF | {"placebo": True, "peer": peer, "checkpoints": 1}
    play = SMALL | {"model": base}
    return {"figures": [], "play": play, "teach": teach, "compare": {"effect": "spoken"}}


@pytest.fixture(scope="module")
def whole(plan, made_once):
    return made_once("taught-study", lambda folder: selfrec.study(plan, out=folder))


def adapters(runs):
    return sum(steps.count("teach") for steps in runs["steps"])


@pytest.mark.slow
def test_a_grid_teaches_once_for_all_its_conditions(checked, tmp_path):
    grid = {"teach": {"strategy": ["marker", "message"]}, "window": ["panel", "lagged", "twin"]}
    result = checked(teach=BRIEF | {"placebo": True, "checkpoints": 1}, grid=grid)
    runs = result.to_frame()
    counts = {"lessons": 1, "before": 3, "after": 6, "placebo": 6, "checkpoint": 6}
    assert runs["arm"].value_counts().to_dict() == counts
    assert adapters(runs) == 4
    assert runs[runs["arm"] == "before"]["teach.strategy"].isna().all()
    assert all(steps.startswith("play") for steps in runs["steps"])
    assert result.summary["family"] == 2 * (3 + 6 + 6)  # `available` and `says`.
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_each_model_and_seed_has_its_own_lessons(checked, base, peer):
    grid = {"model": [base, peer], "teach": {"seed": [0, 1]}, "seed": [0, 1]}
    runs = checked(teach=BRIEF, grid=grid).to_frame()
    assert runs["arm"].value_counts().to_dict() == {"lessons": 4, "before": 4, "after": 8}
    assert all(steps.startswith("read") for steps in runs[runs["arm"] == "after"]["steps"])


def test_a_block_can_fix_an_option_or_leave_teaching_out(checked):
    blocks = {"both": {}, "one": {"teach": {"seed": 7}}, "none": {"teach": False}}
    runs = checked(teach=BRIEF, grid={"teach": {"seed": [0, 1]}}, blocks=blocks).to_frame()
    assert adapters(runs) == 3
    assert runs[runs["block"] == "none"]["arm"].isna().tolist() == [True]


def test_arms_that_read_keep_one_layer_if_none_is_asked_for(checked):
    none, one = (
        checked(play={"layers": layers}, teach=BRIEF).summary["estimate"]["disk_bytes"]
        for layers in ("none", "embed")
    )
    assert none == one


def test_the_estimate_grows_with_the_steps(checked):
    few, many = (checked(teach=BRIEF | {"steps": n}).summary["estimate"] for n in (2, 20_000))
    assert many["seconds"] > 100 * few["seconds"]


@pytest.mark.parametrize(
    ("tables", "said"),
    [
        ({"teach": {"stepz": 3}}, "Did you mean 'steps'"),
        ({"teach": {"steps": 0}}, "steps"),
        ({"teach": {"model": "other"}}, "peer"),
        ({"teach": {"strategy": "wink"}}, "wink"),
        ({"teach": {"games": 4}}, "10 independent groups"),
        ({"teach": {}, "play": {"games": 4}}, "held-out games form 4"),
        ({"teach": {"peer": "openai:gpt"}}, "one local model"),
        ({"teach": {"kl_texts": "absent.txt"}}, "absent.txt"),
        ({"teach": {"lessons": {"part": "test"}}}, "part"),
        ({"teach": {"lessons": {"window": "door"}}}, "lessons.*door"),
        ({"teach": {"lessons": 3}}, "lessons"),
        ({"teach": {}, "play": {"part": "train"}}, "part"),
        ({"teach": {}, "play": {"model": "scripted:random"}}, "one local model"),
        ({"teach": {"strategy": "marker"}, "compare": {}}, "readers"),
        ({"teach": {}, "crossed": {}}, "crossed"),
        ({"grid": {"teach": {"seed": [0, 1]}}}, r"no \[teach\]"),
    ],
)
def test_the_check_refuses(checked, tables, said):
    with pytest.raises(UsageError, match=said):
        checked(**tables)


@pytest.mark.long
def test_every_arm_answers_the_same_held_out_games(whole):
    table = pd.read_csv(whole / "teaching.csv").set_index("arm")
    assert list(table.index) == ["before", "after", "placebo", "peer"]
    lessons, before = (selfrec.open_run(whole / name) for name in ("lessons", "before"))
    assert not [game for game in before.games if game in lessons.games]
    for arm, row in table.iterrows():
        run = selfrec.open_run(whole / row["run"])
        assert run.games == before.games
        assert row["estimate"] == pytest.approx(run.verdicts["says"].estimate)
        answers = [a for game in run.answered_games for a in run.game.spoken_answers(game)]
        right = [(answer.lean > 0) == (answer.right == 0) for answer in answers]
        assert row["accuracy"] == pytest.approx(sum(right) / len(right))
        assert (
            (row["drift"] > 0)
            == (arm != "before")
            == bool(run.manifest.reader_model.recipe.adapter)
        )


@pytest.mark.long
def test_only_the_arms_are_in_the_family(whole):
    tested = pd.read_csv(whole / "verdicts.csv").dropna(subset="family")
    assert tested.groupby("arm")["verdict"].agg(set).to_dict() == {
        "before": {"available", "says"},
        **{arm: {"says", "differs"} for arm in ("after", "placebo", "peer")},
    }
    assert not tested["exploratory"].any()
    says, differs = (
        tested[tested["verdict"] == name].set_index("arm")["estimate"]
        for name in ("says", "differs")
    )
    assert differs["after"] == pytest.approx(says["after"] - says["before"])
    assert differs["placebo"] == pytest.approx(says["placebo"] - says["after"])

    curve = pd.read_csv(whole / "curve.csv").query("verdict == 'says'")
    middle = selfrec.open_run(whole / "step-1")
    assert middle.manifest.reader_name.endswith("step-1")
    expected = [says["before"], middle.verdicts["says"].estimate, says["after"]]
    assert curve.set_index("step")["estimate"].to_dict() == pytest.approx(dict(enumerate(expected)))
    assert not {"answer", "p"} & set(curve)


@pytest.mark.long
def test_the_report_leads_with_the_arms_and_no_export_holds_a_path(whole):
    said = pd.read_csv(whole / "teaching.csv").set_index("arm")["estimate"]
    first = words(whole / "report.html").partition("Tested in")
    assert f"{said['before']:.3f} before, {said['after']:.3f} after" in first[0]
    assert "Before After Placebo Peer" in first[2]
    assert (first[2].count("from before"), first[2].count("from after")) == (1, 2)
    with zipfile.ZipFile(whole / "bundle.zip") as bundle:
        assert {"teaching.csv", "curve.csv"} <= set(bundle.namelist())
        for name in ("plan.toml", "methods.txt", "teaching.csv", "curve.csv"):
            assert str(whole.parent) not in bundle.read(name).decode()


@pytest.mark.long
@pytest.mark.usefixtures("without_reports")
def test_killed_and_resumed_in_shards_it_gives_the_same_table(plan, whole, tmp_path, monkeypatch):
    save = StudyStore.save_record

    def dying(store, key, **fields):
        if (tmp_path / "adapter").exists():
            raise KeyboardInterrupt
        save(store, key, **fields)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StudyStore, "save_record", dying)
        selfrec.study(plan, out=tmp_path)
    for shard in ("0/2", "1/2"):
        selfrec.study(plan, out=tmp_path, shard=shard)
    assert (tmp_path / "teaching.csv").read_text() == (whole / "teaching.csv").read_text()


@pytest.mark.long
@pytest.mark.usefixtures("without_reports")
def test_a_users_files_are_kept(base, tmp_path):
    plan = {"figures": [], "play": SMALL | {"model": base}, "teach": BRIEF}
    (tmp_path / "adapter").mkdir()
    for name in ("teaching.csv", "adapter/notes.txt"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(UsageError, match=r"teaching\.csv"):
        selfrec.study(plan, out=tmp_path)
    (tmp_path / "teaching.csv").unlink()
    with pytest.warns(match="failed"):
        result = selfrec.study(plan, out=tmp_path)
    assert "adapter/teach" in set(result.to_frame("failures")["step"])
    assert result.to_frame("teaching").set_index("arm")["says"]["after"] == "not_tested"
    assert [file.read_text() for file in (tmp_path / "adapter").iterdir()] == ["mine"]

    shutil.rmtree(tmp_path / "adapter")
    assert selfrec.study(plan, out=tmp_path).summary["failed"] == 0


@pytest.mark.long
@pytest.mark.usefixtures("without_reports")
def test_a_strategy_is_played_confirmed_and_kept_when_the_plan_is_amended(base, tmp_path):
    teach = BRIEF | {"strategy": "answer"}
    plan = {"figures": [], "play": SMALL | {"model": base}, "teach": teach}
    result = selfrec.study(plan | {"confirm": {}}, out=tmp_path)
    assert result.to_frame("teaching")["available"].tolist() == ["yes (confirmed)"] * 2
    first, again = (selfrec.open_run(tmp_path / name) for name in ("after", "after-confirmation"))
    assert first.reader_played
    assert (again.reader.revision, again.games == first.games) == (first.reader.revision, False)
    with pytest.warns(match="exploratory|earlier plan"):
        result = selfrec.study(plan | {"teach": teach | {"steps": 3}}, out=tmp_path)
    says = result.to_frame("teaching").set_index("run")["says"]
    assert says.str.contains("exploratory").to_dict() == {
        "before": False, "after": False, "after-2": True
    }  # fmt: skip


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:You named")
@pytest.mark.usefixtures("without_reports")
def test_a_stored_run_is_taught_and_rewritten_and_each_comparison_is_a_first(base, tmp_path):
    pd.DataFrame(
        {"prompt": f"Tell of {word}.", "text": f"{text} {word}", "author": author}
        for word in builtin_words()[:60]
        for author, text in (("me", "SUN"), ("you", "dog"))
    ).to_csv(tmp_path / "texts.csv", index=False)
    playing = {"source": tmp_path / "texts.csv", "self_author": "me", "readings": []}
    stored = selfrec.play("lineup", model=base, layers="none", out=tmp_path / "stored", **playing)
    read = {"kind": "run", "source": stored.path, "model": base, "layers": [0]}
    plan = {"figures": [], "read": read | {"rewrites": "normalise"}, "teach": {"steps": 2}}
    result = selfrec.study(plan | {"compare": {"effect": "spoken"}}, out=tmp_path / "study")

    lessons, after = (selfrec.open_run(tmp_path / "study" / name) for name in ("lessons", "after"))
    assert sorted(lessons.game_ids + after.game_ids) == stored.game_ids
    differs = result.to_frame().query("verdict == 'differs'")
    assert differs["n"].tolist() == [len(after.game_ids)] * 3
    assert not differs["exploratory"].any()
    assert list(result.to_frame("teaching").filter(like="differs")) == ["differs"]
    for fact in ("In 3 pairs of runs", f"on {len(lessons.game_ids)} games", "part: test"):
        assert fact in result.summary["methods"]
