import shutil

import selfrec


def test_the_demo_reports_a_null_and_a_positive_control(made_once, tiny_folder, tmp_path, cli):
    shutil.copytree(made_once("organism", selfrec.organism), tmp_path / "positive-control-organism")
    found = cli("demo", "--out", tmp_path, "--model", tiny_folder("smollm"), "--json")
    panel, _, _, twin, organism = (run["verdicts"] for run in found["runs"])
    assert panel["available"]["answer"] == "yes"
    assert twin["available"]["estimate"] == 0.5
    assert (panel["used"]["answer"], organism["used"]["answer"]) == ("not_detected", "yes")
    assert "Patching the residual stream" in (tmp_path / "report.html").read_text()
