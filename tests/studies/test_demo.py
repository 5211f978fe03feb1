"""The demo without its organisms. tests/manual runs it whole."""

import tomllib

import pytest
import tomli_w

import selfrec
from selfrec.studies import study


def test_its_plan_is_sound(tiny_folder, tmp_path):
    plan = tomllib.loads(study.DEMO_PLAN.read_text())
    plan["play"]["model"] = tiny_folder("smollm")
    runs = selfrec.study(plan, out=tmp_path, check=True).to_frame()
    assert runs["block"].tolist() == ["panel", "twin", "control", *["keyed"] * 4]


@pytest.mark.slow
def test_it_reports_an_easy_window_and_a_null(model, tmp_path, monkeypatch):
    plan = tomllib.loads(study.DEMO_PLAN.read_text()) | {"figures": [], "probe": False}
    plan["blocks"] = {name: plan["blocks"][name] for name in ("panel", "twin")}
    (tmp_path / "demo.toml").write_text(tomli_w.dumps(plan))
    monkeypatch.setattr(study, "DEMO_PLAN", tmp_path / "demo.toml")
    report = selfrec.demo(tmp_path / "demo", model=model, games=16)
    panel, twin = (run["verdicts"]["available"] for run in report.summary["runs"])
    assert (panel.answer, twin.estimate) == ("yes", 0.5)
    assert report.summary["report"].exists()
