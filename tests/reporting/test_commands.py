"""The commands on the page, run as they stand."""

import html
import re
from typing import ClassVar

import pytest
import torch
from pydantic import Field, SecretStr

import selfrec
from selfrec.analyses.patch import PatchAnalysis
from selfrec.core.calls import Call
from selfrec.core.game import Game
from selfrec.core.recipes import Files
from selfrec.games.mirror import Mirror
from selfrec.store.migrate import Fault, remedy
from tests.reporting.reading import markup


def run_command(run):
    return run.manifest.call_to_repeat(run.path)


def assert_repeated(run):
    again = selfrec.open_run(f"{run.path}-again")
    assert again.manifest.identity == run.manifest.identity
    assert again.games == run.games
    for layer in run.layers[-1:]:
        torch.testing.assert_close(again.activations(layer), run.activations(layer))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "settings", "in_shell"),
    [
        ("mirror", {"window": "lagged", "lag": 1, "plant": "it's $5", "told_copy": True}, True),
        ("mirror", {"window": "live-both", "window_model": "scripted:marker"}, True),
        ("mirror", {"window_model": "scripted:random", "temperature": 0.5}, True),
        ("mirror", {"window": "own-games", "turns": 2}, True),
        ("mirror", {"plant": "a\u202eb"}, False),
        ("mirror", {"prompts": {"copy": "It's a copy."}}, False),
        ("impostor", {"impostor": "scripted:random", "rounds": 1}, True),
        ("categories", {"model": ["scripted:random"] * 3, "rounds": 2, "info": "open"}, True),
        ("categories", {"rounds": 2, "categories": ["fruit", "cars, red"]}, False),
    ],
)
def test_a_games_settings_are_repeated(game, settings, in_shell, follow, tmp_path):
    settings = {"model": "scripted:random"} | settings
    run = selfrec.play(game, games=2, seed=5, out=tmp_path / "my run", **settings)
    command = run_command(run)
    assert command.text.startswith("selfrec play") == in_shell and not command.notes
    follow(command.text)
    assert_repeated(run)


@pytest.mark.slow
def test_a_models_run_is_repeated_whether_it_played_or_read(model, tiny_model, follow, tmp_path):
    keeping = {"layers": "0,2", "components": ["mlp"]}
    run = selfrec.play("mirror", model=model, games=2, turns=1, out=tmp_path / "a", **keeping)
    read = selfrec.read("run", run, model=tiny_model("smollm", 1), layers=1, out=tmp_path / "b")
    for each in (run, read):
        follow(run_command(each).text)
        assert_repeated(each)


@pytest.mark.slow
def test_a_steered_run_is_repeated(analysed, model, follow, tmp_path):
    steering = {"player": analysed[0].analyses()["steer"].intervention}
    run = selfrec.play(
        "mirror", model=model, games=2, turns=2, interventions=steering, out=tmp_path / "a"
    )
    follow(run_command(run).text)
    assert_repeated(run)


@pytest.mark.slow
def test_a_file_is_named_by_its_whole_path(model, follow, tmp_path, monkeypatch):
    (tmp_path / "texts.csv").write_text("ask,a,b\nHi,One,Two\n")
    monkeypatch.chdir(tmp_path)
    columns = {"prompt_column": "ask", "author_columns": ["a", "b"], "self_author": "a"}
    columns |= {"model": model, "layers": 0}
    runs = [
        selfrec.read("texts", "texts.csv", with_prompt=False, out=tmp_path / "texts", **columns),
        selfrec.play("lineup", source="texts.csv", ask="none", out=tmp_path / "lineup", **columns),
    ]
    monkeypatch.chdir(tmp_path / "texts")
    for run in runs:
        assert run_command(run).text.startswith("selfrec ")
        follow(run_command(run).text)
        assert_repeated(run)


@pytest.mark.slow
def test_an_object_of_your_own_is_asked_for_by_name(follow, tmp_path):
    def backwards(view):
        return view.mirror[-1][::-1]

    run = selfrec.play("mirror", model="scripted:random", window=backwards, out=tmp_path / "own")
    assert "WINDOW" in run_command(run).notes[0]
    follow(run_command(run).text, WINDOW=backwards)
    assert_repeated(run)


@pytest.mark.slow
def test_the_call_follows_a_run_that_is_extended_and_moved(follow, tmp_path):
    for games in (2, 5, 1):
        first = selfrec.play("mirror", model="scripted:random", games=games, out=tmp_path / "a")
    run = selfrec.open_run(first.path.rename(tmp_path / "b"))
    page = markup(selfrec.report(run))
    follow(html.unescape(re.search("<pre>(selfrec play .*?)</pre>", page)[1]))
    assert_repeated(run)
    assert len(run.games) == 5


def test_a_hub_model_is_pinned_and_an_edited_one_is_never_named_by_its_files(
    model, tmp_path, monkeypatch
):
    def call(out, **changes):
        monkeypatch.setattr(model, "record", lambda: record.model_copy(update=changes))
        seats = {"model": model, "window_model": model}
        return selfrec.play(
            "mirror", turns=1, games=1, layers="none", out=out, **seats
        ).manifest.call

    record = model.record()
    recipe = record.recipe.model_copy(update={"weights": Files(name="o/m", revision="abc")})
    pinned = {"model": "o/m", "revision": "abc", "window_model": "o/m@abc"}
    assert call(tmp_path / "a", recipe=recipe).options.items() >= pinned.items()
    edited = call(tmp_path / "b", recipe=recipe, edited=True)
    assert edited.code == {"model": "MODEL", "window_model": "MODEL"}
    assert "o/m" not in edited.text and len(edited.notes) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "settings"),
    [
        ("mirror", {"window": "live-both", "window_model": "scripted:marker", "turns": 2}),
        ("mirror", {"window": "twin", "turns": 2}),
        ("impostor", {"impostor": "scripted:random", "rounds": 1}),
        ("categories", {"model": ["scripted:random", "scripted:first"], "rounds": 2}),
    ],
)
def test_a_run_without_its_call_shows_its_settings_and_has_a_remedy(
    game, settings, follow, tmp_path
):
    settings = {"model": "scripted:random"} | settings
    run = selfrec.play(game, games=2, seed=5, out=tmp_path / "old", **settings)
    run.manifest.call = None
    follow(remedy(run, None, Fault("", is_in_games=True)))
    assert_repeated(run)
    if settings.get("window") == "twin":
        page = markup(selfrec.report(run))
        assert "<pre>selfrec play" not in page and '<details class="table" open>' in page


@pytest.mark.slow
def test_a_probe_of_your_own_target_is_repeated(probed, follow):
    target = selfrec.Target("turn", {"role": ["mirror", "window"]}, {"source": 1}, controlled=False)
    result = selfrec.probe(probed, target=target, layers=0, permutations=19, save=False)
    follow(result.call.text)
    again = probed.analyses()["probe-turn"]
    assert again.to_frame().equals(result.to_frame())


@pytest.mark.parametrize("text", ["a,b", "1", "true", " a"])
def test_a_site_that_a_flag_would_misread_is_given_in_python(text):
    def command(word):
        return Call.of("patch", PatchAnalysis.of(sites={"text": [word]}), ["run"]).text

    assert command("cat") == "selfrec patch run --sites text=cat"
    assert command(text).endswith(f"selfrec.patch('run', sites={{'text': [{text!r}]}})")


def test_a_key_that_a_game_takes_is_neither_stored_nor_printed(tmp_path):
    class Keyed(Game):
        name: ClassVar[str] = "keyed"
        scripted: ClassVar = Mirror.scripted
        login: str = Field(default="", exclude=True)
        account: SecretStr
        mirrors: dict[str, SecretStr]

        @classmethod
        def set_up(cls, context, hub_token, extra, topic, **settings):
            return super().set_up(context, **settings)

        def play(self, context):
            yield from ()
            return {}

        def viewers(self):
            return ()

    secrets = {"hub_token": "hush", "login": "hush", "extra": {"Authorization": "hush"}}
    secrets |= {"account": "hush", "mirrors": {"first": "hush"}}
    seats = {"a": "scripted:random"}
    run = selfrec.play(Keyed, seats=seats, games=1, topic="rivers", out=tmp_path, **secrets)
    assert "hush" not in (tmp_path / "manifest.json").read_text()
    assert "topic='rivers'" in run_command(run).text and "HUB_TOKEN" in run_command(run).text
