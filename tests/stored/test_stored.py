"""What format version 1 wrote stays readable."""

import json
import shutil
from pathlib import Path

import pytest

import selfrec
from selfrec.analysis.verdicts import verdicts

V1 = Path(__file__).with_name("v1")


def test_a_run_of_version_1_opens_whole(tmp_path):
    expected = json.loads((V1 / "expected.json").read_text())
    run = selfrec.open_run(shutil.copytree(V1 / "run", tmp_path / "run"))
    assert (run.manifest.format_version, run.game_ids, run.cautions()) == (1, list(range(24)), [])
    assert run.games[-1] == expected["last_game"]

    last = run.sites.iloc[-1]
    assert [last.transcript_id, last.position, last.token_id] == expected["last_site"]
    for site in run.sites.itertuples():
        assert run.token_ids(site.transcript_id)[site.position] == site.token_id
    assert run.layers == ["embed", 1]
    for layer in run.layers:
        total = float(run.activations(layer).double().sum())
        assert total == pytest.approx(expected["sums"][str(layer)])
        assert len(run.isolated_activations(layer)) == run.sites["isolated_row"].nunique()

    saved = run.analyses()["probe"]
    assert not saved.stale
    assert saved.plot().data
    assert verdicts(run)["decodable"].estimate == expected["decodable"]
    probe = selfrec.load_probe(V1 / "probe.safetensors")
    assert probe.evaluate(run).estimate == pytest.approx(expected["probe_auc"])

    assert "Source 1:" in selfrec.show(run).summary["text"]
    assert run.counterfactual(0).game_id == 0
    assert selfrec.probe(run, permutations=19).verdicts["decodable"].n == 24
    assert Path(selfrec.report(run).summary["report"]).exists()
