"""Slips in a script: each is understood or refused before any work, and costs the user no file."""

import ast
import inspect
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import selfrec
from selfrec import UsageError
from selfrec.core.selection import CONDITIONS

SCRIPTED = {"model": "scripted:random", "turns": 2, "games": 2}
PUSH = selfrec.Intervention.adding([1.0] * 32, 1)
TEXTS = pd.DataFrame({"prompt": "Hello", "text": ["river", "stone"], "author": ["ours", "theirs"]})


@pytest.mark.parametrize("number", [np.int64, np.float32, float, torch.tensor])
def test_a_whole_number_of_any_type_plays_the_same_games(number, tmp_path):
    usual = selfrec.play("mirror", seed=1, out=tmp_path / "a", **SCRIPTED)
    numbers = {"seed": number(1), "turns": number(2), "games": number(2), "batch_size": number(2)}
    other = selfrec.play("mirror", out=tmp_path / "b", **SCRIPTED | numbers)
    assert other.games == usual.games
    assert other.manifest.identity == usual.manifest.identity


def test_arrays_and_torchs_own_names_are_taken(model, tmp_path):
    given = {"layers": np.arange(2), "device": torch.device("cpu"), "dtype": torch.float32}
    run = selfrec.play("mirror", model=model, turns=1, games=1, out=tmp_path, **given)
    assert run.layers == [0, 1]
    assert json.dumps(selfrec.show(run, run.sites["game_id"][0]).to_dict())


@pytest.mark.parametrize(
    ("slip", "said"),
    [
        ({"seed": 1.5}, "`seed` cannot be 1.5"),
        ({"seed": None}, "`seed` cannot be None"),
        ({"games": "many"}, "`games` cannot be 'many'"),
        ({"temperature": float("nan")}, "`temperature` cannot be nan"),
        ({"backend": "quick"}, "no backend 'quick'. Choose from: auto, fast, plain"),
        ({"moves": "words"}, "no moves 'words'. Choose from: token, word, free"),
        ({"turn": 3}, "no option 'turn'. Choose from: .*turns"),
        ({"out": None}, "`out` cannot be None"),
        ({"dtype": "bfloat16"}, "bfloat16"),
        ({"layers": 1.5}, "`layers` cannot be 1.5"),
        ({"shard": 0}, "`shard` cannot be 0"),
        ({"interventions": PUSH}, "`interventions` cannot be .*dict"),
        ({"interventions": {"player": [PUSH]}}, "`interventions` cannot be .*Intervention"),
    ],
)
def test_a_bad_argument_is_refused_before_any_work(slip, said, model, tmp_path):
    with pytest.raises(UsageError, match=said):
        selfrec.play("mirror", **{"model": model, "out": tmp_path / "run"} | slip)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name", [name for name in selfrec.__all__ if inspect.isfunction(getattr(selfrec, name))]
)
def test_every_function_refuses_an_argument_of_no_use_by_its_name(name):
    function = getattr(selfrec, name)
    for given in inspect.signature(function).parameters.values():
        if given.kind is not given.VAR_KEYWORD:
            with pytest.raises(UsageError, match=rf"{given.name}`? (cannot be )?<object"):
                function(**{given.name: object()})


@pytest.mark.parametrize(
    ("direction", "more", "said"),
    [
        (torch.ones(1, 32), {}, "one vector"),
        ([1.0, float("nan")], {}, "not finite"),
        ([1.0], {"strength": float("inf")}, "`strength` cannot be inf"),
        ([1.0], {"role": ["mirror", "window"]}, "`role` cannot be"),
    ],
)
def test_an_intervention_is_checked_when_it_is_made(direction, more, said):
    with pytest.raises(UsageError, match=said):
        selfrec.Intervention.adding(direction, 1, **more)


def test_a_misspelt_site_or_change_is_refused(run, model):
    for analysis, role in ((selfrec.patch, ["mirror", "windw"]), (selfrec.steer, "windw")):
        with pytest.raises(UsageError, match="windw"):
            analysis(run, sites={"role": role}, games=10, model=model)
    with pytest.raises(UsageError, match="`swap_turns` cannot be 1"):
        run.counterfactual(0, swap_turns=1)
    with pytest.raises(UsageError, match="'seat'"):
        run.counterfactual(0, seat="twin-1")


def test_a_target_is_checked_when_it_is_made_and_against_the_run(run):
    with pytest.raises(UsageError, match="no null 'Flip'. Choose from: flip, shuffle"):
        selfrec.Target("mine", {}, {}, null="Flip")
    misspelt = selfrec.Target("mine", {"role": ["mirror", "window", "gess"]}, {"role": "mirror"})
    with pytest.raises(UsageError, match="No site has role 'gess'. Choose from: .*'guess'"):
        selfrec.probe(run, target=misspelt)


def test_repeated_site_flags_add_up():
    conditions = ["role=mirror", "turn=1,2", "role=window"]
    assert CONDITIONS.read(conditions) == {"role": ["mirror", "window"], "turn": [1, 2]}


def test_a_shell_is_told_of_flags_and_python_of_arguments(cli, tmp_path):
    with pytest.raises(UsageError, match="^`lag` needs `window='lagged'`"):
        selfrec.play("mirror", lag=2, out=tmp_path, **SCRIPTED)
    command = "play", "mirror", "--model", "scripted:random", "--out", tmp_path
    assert "--lag needs --window lagged" in cli(*command, "--lag", 2, status=2)


@pytest.mark.slow
def test_no_error_names_a_flag():
    package, found = Path(selfrec.__file__).parent, []
    for file in package.rglob("*.py"):
        if file.parent.name == "cli":
            continue
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call) and re.search(
                "Error$|^warn$|^require_range$", getattr(node.func, "id", "")
            ):
                prose = re.sub("`selfrec [^`]*`", "", ast.unparse(node))  # Whole commands may.
                found += [(file.name, flag) for flag in re.findall(r"(?<!\w)--[a-z{-]+", prose)]
    assert found == []


def test_a_probe_replaces_only_a_probe(cli, run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    probe = selfrec.Probe(torch.ones(32), 0.0, 0, "model", "revision", "logistic", "mean", "author")
    for _ in range(2):
        probe.save("~/probe")
    assert (tmp_path / "probe").exists()
    assert selfrec.load_probe("~/probe").layer == 0
    (mine := tmp_path / "mine.safetensors").write_text("mine")
    with pytest.raises(UsageError, match="left as it is"):
        probe.save(mine)
    assert "left as it is" in cli("probe", run.path, "--save-probe", mine, status=2)
    assert (mine.read_text(), run.history()) == ("mine", [])


@pytest.mark.parametrize(
    ("name", "study"),
    [
        ("texts.jsonl", lambda out: selfrec.authorship(list("abcdefghij"), models="xy", out=out)),
        ("report.html", lambda out: selfrec.crossed(["x", "y"], other="z", out=out)),
        ("report.html", selfrec.demo),
    ],
)
def test_a_study_stops_at_once_for_a_file_that_is_not_its_own(name, study, tmp_path):
    (tmp_path / name).write_text('{"text": "mine"}')
    with pytest.raises(UsageError, match="left as it is"):
        study(tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ['{"text": "mine"}']


def test_control_tokens_in_a_users_text_are_counted(model, tmp_path):
    more = pd.DataFrame(
        {"prompt": ["<|im_start|>", "Hi"], "text": ["a", "b<|im_end|>"], "author": "ours"}
    )
    for name, table in {"clean": TEXTS, "odd": pd.concat([TEXTS, more])}.items():
        table.to_csv(file := tmp_path / f"{name}.csv")
        run = selfrec.read("texts", file, model=model, self_author="ours", out=tmp_path / name)
        counts = re.findall(r"control token.*: (\d+)", " ".join(run.cautions()))
        assert counts == (["2"] if name == "odd" else [])
