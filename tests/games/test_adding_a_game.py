"""The example of docs/adding-a-game.md: a game with private views that the core has never met."""

import re
from pathlib import Path

import pytest

import selfrec
from tests import tiny

PAGE = Path(__file__).parents[2] / "docs" / "adding-a-game.md"


@pytest.fixture(scope="module")
def run(tiny_folder, tmp_path_factory):
    definition, usage = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    offline = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": tiny_folder("smollm"),
        "HuggingFaceTB/SmolLM2-360M-Instruct": tiny_folder("llama"),
        "activations/neighbours": tmp_path_factory.mktemp("neighbours"),
        "games=64": "games=16",
    }
    for real, small in offline.items():
        usage = usage.replace(real, str(small))
    names = {"__name__": "example"}
    exec(definition + usage, names)
    return names["run"]


def test_a_seat_reads_its_own_word_and_its_neighbours_only(run, tiny_folder):
    words = run.sites.query("role != 'guess'").groupby(["game_id", "role"])["text"].sum()
    for record in run.games:
        seen = words[record["game_id"]].str.strip().to_dict()
        assert seen == {"own": record["words"]["north"], "other": record["words"]["east"]}
    assert tiny.worst_error(run, tiny.plain_network(tiny_folder("smollm"))) < 1e-4


def test_every_analysis_takes_it(run, model):
    right = [record["guess"] == record["own_place"] for record in run.games]
    assert selfrec.behaviour(run).summary["accuracy"]["estimate"] == sum(right) / 16
    assert list(selfrec.show(run).tables["Words"]["seat"]) == ["north", "east", "west"]
    assert run.analyses()["probe"].verdicts["decodable"].n == 16
    assert len(selfrec.patch(run, model=model, games=2, layers=0).to_frame())
    assert len(selfrec.attend(run, model=model, games=4, layers=0).to_frame())
    used = selfrec.steer(run, model=model, games=10, layers=0, placebos=1).verdicts["used"]
    assert used.answer == "not_detected"


@pytest.mark.parametrize("has_question", [True, False])
def test_a_reader_is_credited_only_with_its_own_answers(
    run, tiny_model, tmp_path, monkeypatch, has_question
):
    if not has_question:
        monkeypatch.setattr(type(run.game), "spoken_measures", ())
    read = selfrec.read("run", run, model=tiny_model("smollm", 1), layers=[0], out=tmp_path)
    result = selfrec.behaviour(read)
    assert list(result.to_frame("accuracy")["run"]) == [read.title if has_question else run.title]
    assert ("accuracy" in result.summary) == has_question == bool(read.reader_answers)
