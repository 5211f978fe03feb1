"""One head's whole pattern, against plain transformers."""

import numpy as np
import pytest
import torch

import selfrec
from experiments.census import families
from selfrec import UsageError
from tests import tiny

HOSTILE = "<a href=x>$y$"


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen3", "lfm2"])
def test_a_pattern_equals_plain_transformers(family, tiny_folder, tiny_model, tmp_path):
    is_hybrid = family == "lfm2"
    folder = families.build(family, tmp_path / "model") if is_hybrid else tiny_folder(family)
    model = selfrec.load_model(folder) if is_hybrid else tiny_model(family)
    run = selfrec.play("mirror", model=model, turns=2, games=2, out=tmp_path / "run")
    layer = model.support.layers("pattern")[-1]
    for name in (None, "move-2"):
        found = selfrec.attention(run, 1, layer, 3, transcript=name, model=model)
        expected = tiny.plain_patterns(
            tiny.plain_network(folder), run.token_ids(f"1/{name or 'main'}")
        )
        torch.testing.assert_close(found.pattern, expected[-1, 3], atol=1e-4, rtol=0)
    if is_hybrid:
        without = min(set(model.layers[1:]) - set(model.support.layers("pattern")))
        with pytest.raises(UsageError, match="attention pattern"):
            selfrec.attention(run, 1, without, 0, model=model)


def test_a_steered_run_shows_the_pattern_that_it_had(model, tiny_folder, tmp_path):
    vector = torch.linspace(-3, 3, 32)
    push = {"player": selfrec.Intervention.adding(vector, 0, role="window")}
    run = selfrec.play("mirror", model=model, turns=2, games=1, interventions=push, out=tmp_path)
    network, at = tiny.plain_network(tiny_folder("smollm")), run.sites.query("role == 'window'")

    def add(_block, _inputs, stream):
        stream[0, at["position"].tolist()] += vector

    network.model.layers[0].register_forward_hook(add)
    expected = tiny.plain_patterns(network, run.token_ids("0/main"))[1, 0]
    found = selfrec.attention(run, 0, 1, 0, model=model).pattern
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_picture_names_markers_and_sources_and_text_stays_text(model, cli, tmp_path):
    run = selfrec.play("mirror", model=model, turns=3, games=1, plant=HOSTILE, out=tmp_path / "run")
    found, source = selfrec.attention(run, 0, 0, 0, model=model), run.games[0]["mirror_source"]
    for chart in ("pattern", "spans"):
        (tick,) = (text for text in found.plot(chart).layout.xaxis.ticktext if "★" in text)
        assert f"★ &lt;a href=x&gt;&#36;y&#36; (mirror, source {source}, turn 1)" in tick
    shares = found.to_frame("spans")
    np.testing.assert_allclose(shares.groupby("query")["attention"].sum(), 1, atol=1e-5)
    planted = run.sites.query("planted and role == 'mirror'")["position"].tolist()
    from_guess = shares[shares["query"].str.contains("guess") & shares["key"].str.contains("★")]
    assert from_guess["attention"].item() == pytest.approx(float(found.pattern[-1, planted].sum()))
    for chart in ("pattern", "spans"):
        assert "attention" in found.save_figure(tmp_path / f"{chart}.svg", chart).read_text()

    command = "attention", run.path, "--game", 0, "--layer", 0, "--head", 0, "--out"
    for _ in range(2):
        printed = cli(*command, tmp_path / "head.html", "--json")
    np.testing.assert_allclose(printed["pattern"], found.pattern, atol=1e-5)
    assert "manifest.json" in cli(*command, run.path / "manifest.json", status=2)
    assert selfrec.open_run(run.path).game_ids == [0]


@pytest.mark.parametrize(
    ("place", "said"),
    [((99, 0, 0), "no game 99"), ((0, 3, 0), "no layer '3'"), ((0, 0, -1), "from 0 to 3")],
)
def test_a_pattern_that_does_not_exist_is_refused(place, said, run, model):
    with pytest.raises(UsageError, match=said):
        selfrec.attention(run, *place, model=model)
