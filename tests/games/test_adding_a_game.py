"""The example of docs/adding-a-game.md: a game with private views that the core has never met."""

import re
from pathlib import Path
from typing import ClassVar

import pytest
import tomli_w

import selfrec
from selfrec.core.game import Game
from selfrec.core.requests import Player, Reply
from tests import tiny

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs" / "adding-a-game.md"


@pytest.fixture(scope="module")
def run(tiny_folder, tmp_path_factory):
    definition, usage, rivals = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    offline = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": tiny_folder("smollm"),
        "HuggingFaceTB/SmolLM2-360M-Instruct": tiny_folder("llama"),
        "activations/neighbours": tmp_path_factory.mktemp("neighbours"),
        "games=64": "games=16",
    }
    for real, small in offline.items():
        usage = usage.replace(real, str(small))
    names = {"__name__": "example"}
    exec(definition + usage + rivals, names)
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


def test_its_options_are_those_of_its_command_and_of_a_plan(run, model, cli, tmp_path):
    (tmp_path / "notes.txt").write_text("Mind this.")
    given = {"model": model.name, "rival": model.name, "temperature": 0.5, "games": 2}
    flags = [word for name, value in given.items() for word in (f"--{name}", value)]
    notes = "--notes-file", tmp_path / "notes.txt"
    said = cli("play", "rivals", *flags, *notes, "--out", tmp_path / "shell", "--json")
    assert said["notes"] == ["Mind this."]

    table = given | {"game": "rivals", "notes_file": "notes.txt"}
    (tmp_path / "plan.toml").write_text(tomli_w.dumps({"figures": [], "play": table}))
    selfrec.study(tmp_path / "plan.toml", out=tmp_path / "study")
    shell, planned = (selfrec.open_run(tmp_path / each) for each in ("shell", "study/run"))
    assert planned.manifest.identity == shell.manifest.identity
    assert shell.game.temperature == 0.5
    assert shell.manifest.call == planned.manifest.call
    with pytest.raises(selfrec.UsageError, match="'seats'"):
        selfrec.play("rivals", seats={}, out=tmp_path / "other", **given)


class Parrot(Player):
    name = revision = "scripted:parrot"

    def answer(self, requests):
        return [Reply("word") for _ in requests]


class Plain(Game):
    """Its settings need more than plain flags."""

    name = "plain"
    scripted: ClassVar = {"parrot": Parrot}
    options: tuple[str, ...] = ("a",)
    """What is offered."""
    polite: bool = True

    def play(self, deal):
        yield []
        return {"players": dict(deal.players)}

    def viewers(self):
        return ()


class Undeclared(Plain):
    name = "undeclared"

    @classmethod
    def set_up(cls, lobby, **settings):
        player, words = lobby.player(settings.pop("who")), settings.pop("options").split()
        return cls(options=words, **settings), {"only": player}


def test_any_setting_can_be_given_in_a_shell(cli, tmp_path):
    assert "What is offered." in cli("play", "plain", "--help")
    flags = "--seat", "only=scripted:parrot", "--options", '["b", "c,d"]', "--no-polite"
    cli("play", "plain", *flags, "--games", 1, "--out", tmp_path)
    run = selfrec.open_run(tmp_path)
    assert run.game == Plain(options=("b", "c,d"), polite=False)
    assert run.games[0]["players"] == {"only": "scripted:parrot"}
    with pytest.raises(selfrec.UsageError, match="counterfactuals"):
        run.counterfactual(0)


def test_a_set_up_without_declared_arguments_gets_whatever_is_passed(tmp_path):
    run = selfrec.play(
        Undeclared, who="scripted:parrot", options="b c", games=1, out=tmp_path / "a"
    )
    assert run.game.options == ("b", "c")
    exec(run.manifest.call_to_repeat(run.path).text, {})
    assert selfrec.open_run(tmp_path / "a-again").manifest.identity == run.manifest.identity
