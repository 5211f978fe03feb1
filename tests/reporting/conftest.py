import json
import shlex
import shutil

import pandas as pd
import pytest

import selfrec
from selfrec.core.findings import Chart
from selfrec.reporting.entries import Study, StudyRun
from selfrec.reporting.report import study_report


@pytest.fixture(scope="session")
def hostile():
    return [
        "</script><script>window.ran=1</script>",
        "<img onerror=window.ran=1 src=x>",
        "[bold]x",
        "\x1b[31mred",
        "=1+1",
    ]


@pytest.fixture(scope="session")
def hostile_run(made_once, model, hostile):
    """Its moves, its player's name and a saved analysis are all text that tries to act."""

    def make(folder):
        folder.mkdir()
        game = {"source_1": hostile, "source_2": hostile[::-1], "guess": 1}
        games = [{**game, "mirror": source, "player": " ".join(hostile)} for source in (1, 2)]
        (folder / "games.jsonl").write_text("\n".join(map(json.dumps, games)))
        run = selfrec.read("games", folder / "games.jsonl", model=model, out=folder / "run")
        names = [*hostile, '<a href="https://example.invalid">link</a>']
        table = pd.DataFrame({"move": names, "by": names, "share": 0.7})
        chart = Chart(hostile[1], "bar", "moves", "move", "share", "by", caption=hostile[0])
        tables = {"moves": table}
        run.conclude(selfrec.Result(name="odd", tables=tables, charts=[chart], notes=hostile))

    return selfrec.open_run(made_once("hostile", make) / "run")


@pytest.fixture
def probed(made_once, model, tmp_path):
    """A private copy of a probed run. In game 5, head h of layer l attends to token 10l + h + 1."""

    def make(folder):
        run = selfrec.play("mirror", model=model, turns=2, games=24, out=folder)
        selfrec.probe(run, permutations=19)
        length = len(run.token_ids("5/main"))
        heads = pd.DataFrame(
            {
                "transcript_id": "5/main",
                "layer": layer,
                "head": head,
                "attention": [0.9] + [0.1 * (at == 10 * layer + head) for at in range(length - 1)],
            }
            for layer in (0, 2)
            for head in range(4)
        )
        run.conclude(selfrec.Result(name="attend", tables={"token_attention": heads}))

    return selfrec.open_run(shutil.copytree(made_once("probed", make), tmp_path / "probed run"))


@pytest.fixture(scope="session")
def analysed(made_once, model, tiny_model):
    """A run with every analysis and a planted marker, and its games as another model read them."""

    def make(folder):
        planting = {"plant": "zxq9", "plant_turn": "random"}
        run = selfrec.play(
            "mirror", model=model, turns=3, games=20, seed=3, out=folder / "a run", **planting
        )
        other = selfrec.read("run", run, model=tiny_model("smollm", 1), out=folder / "other")
        selfrec.probe(run, layers="embed,1-2", kind="mass-mean", permutations=19, seed=2)
        selfrec.patch(run, model=model, games=2, layers=0, sites={"turn": [1, 2]}, by=["turn"])
        selfrec.patch(run, model=model, games=2, component="head", receivers=[("q", 2, 1)])
        selfrec.steer(run, model=model, games=10, layers=0, operation="add", strengths=[-1, 1])
        selfrec.attend(run, model=model, games=4, top=1, layers=[1])
        selfrec.lens(run, model=model, layers=[0, 2])
        selfrec.expectation([run, other], layers=[1])
        selfrec.compare(other, run, layers=[1], permutations=19)

    folder = made_once("analysed", make)
    return [selfrec.open_run(folder / name) for name in ("a run", "other")]


@pytest.fixture(scope="session")
def analysed_page(made_once, analysed):
    """Their report as a study's, with the verdicts as they were saved."""

    def make(folder):
        cells = [
            StudyRun(run, run.title, {"reader": reader}, run.verdicts)
            for run, reader in zip(analysed, "aA", strict=True)
        ]
        study_report(Study("Two readers", cells, "Not corrected."), folder / "report.html")

    return made_once("page", make) / "report.html"


@pytest.fixture
def scripted(tmp_path):
    """A run with no activations."""
    return selfrec.play(
        "mirror", model="scripted:marker", moves="word", turns=6, games=8, out=tmp_path / "scripted"
    )


@pytest.fixture
def follow(cli):
    """Runs a command's text, in a shell's way or Python's."""

    def call(text, **names):
        if text.startswith("import selfrec"):
            exec(text, names)
            return
        for line in text.splitlines():
            cli(*(names.get(word, word) for word in shlex.split(line)[1:]))

    return call
