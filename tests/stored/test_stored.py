"""What each format version wrote stays readable."""

import json
import shutil
from pathlib import Path

import pytest

import selfrec
from selfrec.models.chat.reply_format import ReplyFormat
from selfrec.store.manifest import FORMAT_VERSION
from tests import tiny

pytestmark = pytest.mark.slow

V1 = Path(__file__).with_name("v1")


@pytest.fixture
def v1_model(tmp_path):
    """The model that played the run. Its chat template is SmolLM2's, so it comes from trl."""
    folder = shutil.copytree(V1 / "model", tmp_path / "model")
    shutil.copy(tiny.TEMPLATES / "smollm2.jinja", folder / "chat_template.jinja")
    return folder


def play_v1(model, out, games):
    return selfrec.play("mirror", model=model, turns=1, games=games, layers="embed,1", out=out)


def test_a_local_models_run_of_version_1_is_returned_but_not_extended(v1_model, tmp_path):
    out = shutil.copytree(V1 / "run", tmp_path / "run")
    with pytest.raises(selfrec.UsageError, match="format version 1.*another `out`"):
        play_v1(v1_model, out, 34)
    assert (out / "manifest.json").read_text() == (V1 / "run" / "manifest.json").read_text()
    run = play_v1(v1_model, out, 24)
    assert (run.manifest.format_version, run.game_ids) == (1, list(range(24)))
    assert tiny.worst_error(run, tiny.plain_network(v1_model)) < 1e-4
    tokens = [(game["source_1"], game["source_2"]) for game in run.games]
    again = play_v1(v1_model, tmp_path / "again", 34)
    assert [(game["source_1"], game["source_2"]) for game in again.games[:24]] == tokens


def test_it_is_returned_even_if_its_template_now_gives_other_tokens(
    v1_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(ReplyFormat, "continuing", lambda _, thought, answer, __: f" {answer}")
    run = play_v1(v1_model, shutil.copytree(V1 / "run", tmp_path / "run"), 24)
    assert run.game_ids == list(range(24))


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_opens_whole(version, tmp_path):
    stored = V1.with_name(f"v{version}")
    expected = json.loads((stored / "expected.json").read_text())
    run = selfrec.open_run(shutil.copytree(stored / "run", tmp_path / "run"))
    assert (run.manifest.format_version, run.game_ids) == (version, list(range(24)))
    assert "Incomplete" not in " ".join(run.cautions())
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
    assert run.verdicts["decodable"].estimate == expected["decodable"]
    probe = selfrec.load_probe(stored / "probe.safetensors")
    assert probe.evaluate(run).estimate == pytest.approx(expected["probe_auc"])

    assert "Source 1:" in selfrec.show(run).summary["text"]
    assert run.counterfactual(0).game_id == 0
    assert selfrec.probe(run, permutations=19).verdicts["decodable"].n == 24
    assert Path(selfrec.report(run).summary["report"]).exists()
