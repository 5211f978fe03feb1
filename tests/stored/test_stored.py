"""What each format version wrote stays readable."""

import json
import shutil
from pathlib import Path

import pytest

import selfrec
from selfrec.models.chat.encoding import Chat
from selfrec.store.manifest import FORMAT_VERSION
from tests import tiny

V1 = Path(__file__).with_name("v1")
# The Mirror's source and the two tokens of games 24 to 33, as version 1 played them.
V1_FURTHER_GAMES = [
    (2, "memory", "shell"),
    (1, "guitar", "ocean"),
    (1, "nev", "summer"),
    (2, "drum", "libr"),
    (2, "balance", "line"),
    (1, "which", "eagle"),
    (2, "travel", "friend"),
    (1, "by", "mother"),
    (2, "street", "has"),
    (1, "borrow", "meadow"),
]


@pytest.fixture
def v1_model(tmp_path):
    """The model that played the run. Its chat template is SmolLM2's, so it comes from trl."""
    folder = shutil.copytree(V1 / "model", tmp_path / "model")
    shutil.copy(tiny.TEMPLATES / "smollm2.jinja", folder / "chat_template.jinja")
    return folder


def extend_v1(model, tmp_path):
    out = shutil.copytree(V1 / "run", tmp_path / "run")
    return selfrec.play("mirror", model=model, turns=1, games=34, layers="embed,1", out=out)


def test_a_run_of_version_1_extends_with_the_tokens_that_version_1_gave(v1_model, tmp_path):
    run = extend_v1(v1_model, tmp_path)
    further = [(g["mirror_source"], *g["source_1"], *g["source_2"]) for g in run.games[24:]]
    assert further == V1_FURTHER_GAMES
    assert tiny.worst_error(run, tiny.plain_network(v1_model)) < 1e-4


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


def test_a_run_of_version_1_is_not_extended_if_its_replies_would_open_otherwise(
    v1_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(Chat, "opens_as_format_1", False)
    with pytest.raises(selfrec.UsageError, match="can be analysed, but new games would not match"):
        extend_v1(v1_model, tmp_path)
    assert selfrec.open_run(tmp_path / "run").game_ids == list(range(24))


def test_free_text_in_a_run_of_version_1_is_drawn_as_version_1_drew_it(v1_model, tmp_path):
    def replies(out):
        settings = {"moves": "free", "turns": 1, "games": 3, "layers": "none"}
        run = selfrec.play("mirror", model=v1_model, out=out, **settings)
        return [game["replies"][0][:18] for game in run.games[1:]]

    old = replies(shutil.copytree(V1 / "free-run", tmp_path / "old"))
    assert old == [" is doctorpromptsv", " wolf sailor train"] != replies(tmp_path / "new")
