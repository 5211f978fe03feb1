import shutil
import tomllib
from importlib import import_module

import tomli_w

import selfrec
from selfrec.studies.organism.keyed import KeyedTeacher


def test_the_demo_reports_a_null_and_a_positive_control(
    made_once, tiny_folder, tmp_path, cli, monkeypatch
):
    """The keyed pair goes through the motions only: training it would take a minute."""
    module = import_module("selfrec.studies.demo")
    plan = tomllib.loads(module.PLAN.read_text()) | {"figures": []}
    plan["blocks"]["keyed"]["play"] = {"turns": 2, "games": 10, "layers": [1]}
    (tmp_path / "demo.toml").write_text(tomli_w.dumps(plan))
    monkeypatch.setattr(module, "PLAN", tmp_path / "demo.toml")
    monkeypatch.setattr(KeyedTeacher, "steps", 1)
    shutil.copytree(made_once("organism", selfrec.organism), tmp_path / "positive-control-organism")

    found = cli(
        "demo", "--out", tmp_path, "--model", tiny_folder("smollm"), "--games", 16, "--json"
    )
    panel, twin, organism, *keyed = (run["verdicts"] for run in found["runs"])
    assert panel["available"]["answer"] == "yes"
    assert twin["available"]["estimate"] == 0.5
    assert [organism[name]["answer"] for name in ("available", "decodable", "used")] == ["yes"] * 3
    assert [run["self_specific"]["n"] for run in keyed] == [10, None, None, None]
    assert found["analysis"] == "report"
    assert "Patching" in (tmp_path / "report.html").read_text()
