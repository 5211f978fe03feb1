"""The example of docs/adding-an-analysis.md, as another package would install it."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import pytest

import selfrec
from selfrec.core.analysis import ANALYSES
from selfrec.stats.corrections import holm
from tests.reporting.reading import words

PAGE = (Path(__file__).parents[2] / "docs" / "adding-an-analysis.md").read_text()
SOURCE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[0]
PROJECT = tomllib.loads(re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)[0])["project"]


@pytest.fixture
def package(tmp_path):
    """The file, and what pip leaves beside it."""
    (info := tmp_path / "site" / "norms-1.0.dist-info").mkdir(parents=True)
    (info.parent / "norms.py").write_text(SOURCE)
    (info / "METADATA").write_text("Name: norms\nVersion: 1.0\n")
    ((group, entries),) = PROJECT["entry-points"].items()
    lines = [f"[{group}]", *(f"{name} = {value}" for name, value in entries.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    return info.parent


@pytest.fixture
def norms(package, monkeypatch):
    monkeypatch.syspath_prepend(package)
    monkeypatch.setattr(ANALYSES, "_defined", dict(ANALYSES._defined))
    yield import_module("norms").norms
    del sys.modules["norms"]


def shell(package, code):
    path = os.pathsep.join([str(package), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", f"import sys; from selfrec.cli import main\n{code}"]
    return subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )


@pytest.mark.slow
def test_its_command_has_help_that_imports_nothing_heavy(package):
    heavy = "print(sorted({'torch', 'pandas', 'scipy'} & set(sys.modules)))"
    shown = shell(package, f"try: main(['norms', '--help'])\nfinally: {heavy}")
    assert shown.returncode == 0, shown.stderr
    assert re.search(r"--layer .*The block after which", shown.stdout)
    assert shown.stdout.endswith("[]\n")


@pytest.mark.slow
def test_a_package_that_fails_to_load_breaks_no_other_command(package):
    (package / "norms.py").write_text("import a_library_that_is_missing")
    shown = shell(package, "main(['probe', '--help'])")
    assert shown.returncode == 0 and "--permutations" in shown.stdout
    assert "a_library_that_is_missing" in shown.stderr


def test_its_result_is_saved_with_its_call_and_counted(norms, run, cli):
    first = norms(run, layer=1).verdicts["longer"]
    sites = run.examples()
    sites["norm"] = run.activations(1)[sites["site"].tolist()].norm(dim=1)
    other, own = (rows.groupby("group")["norm"].mean() for _, rows in sites.groupby("label"))
    assert first.estimate == pytest.approx((own - other).mean(), abs=1e-5)
    assert run.verdicts["longer"] == first

    second = cli("norms", run.path, "--json")["verdicts"]["longer"]
    assert (second["attempt"], second["p"]) == (2, min(2 * second["p_uncorrected"], 1))
    calls = [result.call.text for result in run.history("norms")]
    assert calls[1].endswith(f"norms.Norms.on([{str(run.path)!r}]).result()")
    shutil.rmtree(run.path / "analyses")
    exec(calls[0], {})  # It is not installed, so it has no command.
    assert selfrec.open_run(run.path).verdicts["longer"] == first


@pytest.mark.slow
def test_it_runs_from_a_plan_joins_the_family_and_is_in_the_report(norms, tiny_folder, tmp_path):
    play = {"model": tiny_folder("smollm"), "games": 12, "turns": 2, "layers": "1"}
    plan = {"figures": [], "play": play, "grid": {"seed": [0, 1]}, "norms": {"layer": 1}}
    study = selfrec.study(plan, out=tmp_path / "study")

    family = study.to_frame().query("family == 'planned'")
    assert family["verdict"].tolist() == ["available", "longer"] * 2
    assert family["p_corrected"].tolist() == pytest.approx(holm(family["p"], 4))
    section = words(study, "analysis-norms")
    assert "Is the stream longer at its own tokens?" in section and "after block 1" in section
    assert "compared the stream's norm" in study.summary["methods"]

    with pytest.raises(selfrec.UsageError, match=r"\[norms\].*no layer"):
        selfrec.study(plan | {"norms": {"layer": 2}}, out=tmp_path / "other", check=True)
