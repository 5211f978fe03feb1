"""Studies of tiny models, from the plan to the bundle."""

import shutil
import zipfile
from collections import Counter

import pandas as pd
import pytest

import selfrec
from selfrec.models.loading import Loading
from selfrec.store.chunks import ChunkStore
from selfrec.store.study import StudyStore

pytestmark = pytest.mark.slow
SMALL = {"games": 10, "turns": 1, "layers": [1]}


@pytest.fixture(scope="module")
def models(tiny_folder):
    return [str(tiny_folder("smollm", seed)) for seed in (0, 1)]


@pytest.fixture(scope="module")
def plan(models):
    grid = {"window": ["panel", "twin"], "model": models}
    return {"figures": [], "play": SMALL, "grid": grid, "probe": {"permutations": 19}}


@pytest.fixture(scope="module")
def whole(plan, made_once):
    return made_once("study", lambda folder: selfrec.study(plan, out=folder))


def table_in(folder):
    return (folder / "verdicts.csv").read_text()


@pytest.mark.usefixtures("without_reports")
def test_the_table_holds_what_each_run_gives_with_enough_permutations(whole, cli, models):
    said = cli("study", whole / "plans" / "1.toml", "--out", whole, "--json")
    rows = pd.DataFrame(said["tables"]["verdicts"])
    assert len(rows) == 4 * 6
    assert set(rows["model"]) == set(models)
    for row in rows.dropna(subset="family").itertuples():
        run = selfrec.open_run(whole / row.run)
        assert (run.game.window, run.manifest.reader_name) == (row.window, row.model)
        assert (row.p, row.estimate) == (
            run.verdicts[row.verdict].p,
            run.verdicts[row.verdict].estimate,
        )
        (probe,) = run.history("probe")
        assert 12 / (probe.summary["permutations"] + 1) < 0.05
    assert set(rows[rows["family"].isna()]["answer"]) == {"not_tested"}
    assert f"permutations: {probe.summary['permutations']}" in said["methods"]
    assert run.reader.revision[:12] in said["methods"]


@pytest.mark.usefixtures("without_reports")
@pytest.mark.long
def test_killed_twice_and_resumed_it_gives_the_same_table(plan, whole, tmp_path, monkeypatch):
    calls = Counter()

    def counted(owner, name, dies_at=None):
        original = getattr(owner, name)

        def call(*arguments, **keywords):
            calls[name] += 1
            if calls[name] == dies_at:
                raise KeyboardInterrupt
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, call)

    counted(ChunkStore, "commit", dies_at=1)
    counted(StudyStore, "save_record", dies_at=2)  # The probe is saved, but not yet its record.
    counted(Loading, "follow")
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            selfrec.study(plan, out=tmp_path)
    del calls["follow"]
    selfrec.study(plan, out=tmp_path)
    assert table_in(tmp_path) == table_in(whole)
    assert calls["follow"] == 2  # Though the grid lists the two models in turn.


@pytest.mark.usefixtures("without_reports")
def test_the_bundle_has_no_paths_or_activations_and_repeats_the_study(whole, tmp_path):
    with zipfile.ZipFile(whole / "bundle.zip") as bundle:
        assert not [name for name in bundle.namelist() if "activations" in name]
        assert not [n for n in bundle.namelist() if str(whole.parent).encode() in bundle.read(n)]
        bundle.extractall(tmp_path / "bundle")
    selfrec.study(tmp_path / "bundle" / "plan.toml", out=tmp_path / "repeat")
    assert table_in(tmp_path / "repeat") == table_in(tmp_path / "bundle") == table_in(whole)


@pytest.mark.usefixtures("without_reports")
def test_a_damaged_run_is_mended_and_a_deleted_result_is_made_again(plan, whole, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "study")
    (folder / "twin-smollm-0/chunks/0000000/activations.safetensors").write_text("cut short")
    (folder / "panel-smollm-0/analyses/probe.json").unlink()
    with pytest.warns(selfrec.SelfrecWarning, match="Replacing the chunk"):
        selfrec.study(plan, out=folder)
    assert table_in(folder) == table_in(whole)
    assert (folder / "panel-smollm-0/analyses/probe.json").exists()


@pytest.mark.filterwarnings("ignore::selfrec.SelfrecWarning")
def test_a_result_is_stored_once_and_is_reported_until_its_file_changes(
    plan, whole, tmp_path, earlier_study
):
    folder = shutil.copytree(whole, tmp_path / "study")
    assert not [path for path in folder.glob(".study/*/*.json") if "AUC" in path.read_text()]
    selfrec.probe(folder / "twin-smollm-0", permutations=19, seed=1)
    smaller = plan | {"grid": plan["grid"] | {"window": ["panel"]}}
    earlier_study(smaller, out=folder)
    assert table_in(folder) == table_in(whole)

    analyses = folder / "twin-smollm-0/analyses"
    (analyses / "probe.2.json").replace(analyses / "probe.json")
    rows = selfrec.study(smaller, out=folder).to_frame().set_index(["run", "verdict"])
    row = rows.loc["twin-smollm-0", "decodable"]
    assert (row["answer"], row["family"]) == ("not_tested", "planned")


def test_figures_can_be_asked_for_and_relabelled_later(models, tmp_path, earlier_study):
    plan = {"figures": [], "play": SMALL | {"model": models[0], "window": "twin"}, "lens": {}}
    earlier_study(plan, out=tmp_path)
    result = selfrec.study(plan | {"figures": ["svg"]}, out=tmp_path)
    figure = min(tmp_path.glob("figures/run/lens-*.svg"))
    assert "smollm-0 against itself (twin)" in figure.read_text()
    assert list(tmp_path.glob("figures/study-*.svg"))
    assert not result.to_frame()["exploratory"].any()
    earlier_study(plan | {"figures": ["svg"], "labels": {"smollm-0": "Ours"}}, out=tmp_path)
    drawn = [figure.read_text() for figure in tmp_path.glob("figures/run/*.svg")]
    assert drawn and all("Ours" in text and "smollm-0" not in text for text in drawn)


def test_texts_beside_the_plan_are_read_by_two_models_and_bundled(models, tmp_path):
    words = ["river", "stone", "garden", "window", "candle", "forest"]
    rows = [
        (f"Say word {n}", f"{words[n % 6]} {words[(n // 6 + shift) % 6]}", author)
        for n in range(12)
        for shift, author in enumerate(("ours", "theirs"), start=2)
    ]
    pd.DataFrame(rows, columns=["prompt", "text", "author"]).to_csv(tmp_path / "my texts.csv")
    (tmp_path / "plan.toml").write_text(f"""
        figures = []
        [read]
        source = "my texts.csv"
        self_author = "ours"
        model = '{models[0]}'
        readers = ['{models[1]}']
        layers = [1]
        [expectation]
        [compare]
    """)
    result = selfrec.study(tmp_path / "plan.toml", out=tmp_path / "out")
    tested = result.to_frame().dropna(subset="p")
    assert list(tested["verdict"]) == ["expectation", "differs"]
    for fact in ("effect: decodable", "target: author", "kind: ridge", "1 layer.", "1 pair of"):
        assert fact in result.summary["methods"]
    with zipfile.ZipFile(result.summary["bundle"]) as bundle:
        (name,) = (name for name in bundle.namelist() if name.endswith("my texts.csv"))
        assert name in bundle.read("plan.toml").decode()


@pytest.mark.usefixtures("without_reports")
def test_the_methods_name_the_users_own_inputs_and_no_others(models, tmp_path):
    (tmp_path / "mine.txt").write_text("Say one?\nSay two?")
    play = {"game": "prefill", "model": models[0], "games": 2, "max_tokens": 1, "layers": "none"}
    own = {"questions": tmp_path / "mine.txt", "prompts": {"chosen": "Mine."}}
    blocks = {"own": {"play": own}, "built-in": {"play": {"part": "test"}}}
    methods = selfrec.study({"figures": [], "play": play, "blocks": blocks}, out=tmp_path / "out")
    _, first, second = methods.summary["methods"].split("We made")
    assert "questions: from mine.txt" in first and "prompts" in first
    assert "part: test" in second and "questions" not in second and "prompts" not in second


@pytest.mark.usefixtures("without_reports")
def test_behaviour_takes_in_a_reader_that_is_added_later(models, tmp_path):
    play = {"model": str(models[0]), "turns": 2, "games": 4, "layers": [1]}
    for readers in ([], [str(models[1])]):
        plan = {"figures": [], "play": play | {"readers": readers}, "behaviour": {}}
        selfrec.study(plan, out=tmp_path)
        (table,) = (tmp_path / "tables").glob("*/behaviour-accuracy.csv")
        assert set(pd.read_csv(table)["model"]) == {f"smollm-{n}" for n in range(1 + len(readers))}


@pytest.mark.usefixtures("without_reports")
def test_each_planned_comparison_of_several_readers_is_a_first_attempt(tiny_folder, tmp_path):
    player, *readers = (str(tiny_folder("smollm", seed)) for seed in range(3))
    play = SMALL | {"model": player, "readers": readers}
    plan = {"figures": [], "play": play, "expectation": {}}
    plan["compare"] = [{}, {"effect": "spoken"}]
    rows = selfrec.study(plan, out=tmp_path).to_frame().query("verdict != 'available'")
    rows = rows.dropna(subset="p")
    assert Counter(rows["verdict"]) == {"differs": 4, "expectation": 2}
    assert not rows["exploratory"].any()
    # What is tried afterwards is still counted.
    later = selfrec.compare(tmp_path / "run", tmp_path / "run-read-by-smollm-2", seed=1)
    assert later.verdicts["differs"].exploratory
