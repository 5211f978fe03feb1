import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import selfrec
from selfrec.stats.linear import PENALTIES


def probe_of(model, pooling="last"):
    direction = torch.randn(32, generator=torch.Generator().manual_seed(0))
    return selfrec.Probe(direction, 0.5, 1, model.name, model.revision, "ridge", pooling, "author")


@pytest.mark.slow
def test_the_saved_probe_is_scikit_learns_fit_to_every_game(run, cli, tmp_path):
    cli("probe", run.path, "--layers", 1, "--save-probe", tmp_path / "probe.safetensors")
    applied = selfrec.load_probe(tmp_path / "probe.safetensors").apply(run)
    sites = run.sites.query("role in ['mirror', 'window'] and not same_token")
    x, y = run.activations(1)[sites.index.tolist()].numpy(), sites["role"] == "mirror"
    fits = (make_pipeline(StandardScaler(), Ridge(len(x) * p)).fit(x, y - 0.5) for p in PENALTIES)
    assert applied["label"].tolist() == y.tolist()
    assert any(np.allclose(applied["score"], fit.predict(x), atol=1e-4) for fit in fits)


def test_a_probes_auc_on_a_new_run_is_scikit_learns(model, twins):
    probe = probe_of(model)
    applied = probe.apply(twins)
    expected = roc_auc_score(applied["label"], applied["score"])
    assert probe.evaluate(twins).estimate == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("pooling", ["first", "last", "mean"])
def test_new_text_scores_as_it_would_in_a_run(model, tmp_path, pooling):
    texts = {"me": "a river of light ", "you": "Möbius 🪞 stone"}
    rows = [{"prompt": "Say it.", "text": text, "author": who} for who, text in texts.items()]
    (file := tmp_path / "texts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = selfrec.read("texts", file, model=model, self_author="me", out=tmp_path / "run")
    probe = probe_of(model, pooling)
    scores = probe.apply_to_texts(list(texts.values()), "Say it.", model)
    assert scores == pytest.approx(probe.apply(run)["score"].tolist(), rel=1e-3)


def test_another_models_probe_is_refused(twins, model, tiny_model):
    foreign = probe_of(tiny_model("smollm", 1))
    with pytest.raises(selfrec.UsageError, match="belongs to"):
        foreign.apply(twins)
    with pytest.raises(selfrec.UsageError, match="belongs to"):
        foreign.apply_to_texts(["stone"], "Say it.", model)


def test_a_text_longer_than_the_context_is_refused_not_cut(model):
    with pytest.raises(selfrec.UsageError, match="reads at most"):
        probe_of(model).apply_to_texts(["a " * 9000], "Say it.", model)


def test_a_file_that_is_no_probe_of_ours_is_refused(model, tmp_path):
    probe_of(model).save(tmp_path / "whole")
    (tmp_path / "cut").write_bytes((tmp_path / "whole").read_bytes()[:-8])
    save_file({"weight": torch.ones(3)}, tmp_path / "foreign")
    save_file({"direction": torch.ones(3)}, tmp_path / "newer", {"format_version": "99"})
    causes = {"cut": "damaged", "foreign": "not a selfrec", "newer": "Upgrade", "absent": "no file"}
    for name, cause in causes.items():
        with pytest.raises(selfrec.UsageError, match=cause):
            selfrec.load_probe(tmp_path / name)
