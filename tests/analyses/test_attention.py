"""Whole patterns, and attention between selections of sites, against plain transformers."""

import numpy as np
import pytest
import torch

import selfrec
from experiments.calibration.trials.edges import invented_edges
from experiments.census import families
from selfrec import UsageError
from selfrec.analyses.attend.edges import match_edges
from tests import tiny

HOSTILE = "<a href=x>$y$"


@torch.no_grad()
def plain_patterns(network, ids):
    """`[layer, head, query, key]`, of the layers that have attention."""
    return torch.cat(network(torch.tensor([ids]), output_attentions=True).attentions)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen3", "lfm2"])
def test_a_pattern_equals_plain_transformers(family, tiny_folder, tiny_model, tmp_path):
    is_hybrid = family == "lfm2"
    folder = families.build(family, tmp_path / "model") if is_hybrid else tiny_folder(family)
    model = selfrec.load_model(folder) if is_hybrid else tiny_model(family)
    run = selfrec.play("mirror", model=model, turns=2, games=2, out=tmp_path / "run")
    layer = model.support.layers("pattern")[-1]
    for name in (None, "move-2"):
        found = selfrec.attention(run, 1, layer, 3, transcript=name, model=model)
        expected = plain_patterns(tiny.plain_network(folder), run.token_ids(f"1/{name or 'main'}"))
        torch.testing.assert_close(found.pattern, expected[-1, 3], atol=1e-4, rtol=0)
    if is_hybrid:
        without = min(set(model.layers[1:]) - set(model.support.layers("pattern")))
        with pytest.raises(UsageError, match="has no attention pattern.*Choose from block"):
            selfrec.attention(run, 1, without, 0, model=model)


def test_a_steered_run_shows_the_pattern_that_it_had(model, tiny_folder, tmp_path):
    vector = torch.linspace(-3, 3, 32)
    push = {"player": selfrec.Intervention.adding(vector, 0, role="window")}
    run = selfrec.play("mirror", model=model, turns=2, games=1, interventions=push, out=tmp_path)
    network, at = tiny.plain_network(tiny_folder("smollm")), run.sites.query("role == 'window'")

    def add(_block, _inputs, stream):
        stream[0, at["position"].tolist()] += vector

    network.model.layers[0].register_forward_hook(add)
    expected = plain_patterns(network, run.token_ids("0/main"))[1, 0]
    found = selfrec.attention(run, 0, 1, 0, model=model).pattern
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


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
    assert "left as it is" in cli(*command, run.path / "manifest.json", status=2)


@pytest.mark.parametrize(
    ("place", "said"),
    [((99, 0, 0), "no game 99"), ((0, 3, 0), "no layer '3'"), ((0, 0, -1), "from 0 to 3")],
)
def test_a_pattern_that_does_not_exist_is_refused(place, said, run, model):
    with pytest.raises(UsageError, match=said):
        selfrec.attention(run, *place, model=model)


def test_attention_between_sites_equals_plain_transformers(model, tiny_folder, tmp_path):
    """One game is played again and again, so it does not matter which half is tested."""
    settings = {"turns": 3, "games": 8, "window": "echo", "temperature": 0}
    run = selfrec.play("mirror", model=model, out=tmp_path, **settings)
    found = selfrec.attend(run, queries={"role": "move"}, keys={"source": 1}, model=model)
    network, edges = tiny.plain_network(tiny_folder("smollm")), []
    keys = run.sites.query("game_id == 0 and source == 1")["position"].tolist()
    for turn in (2, 3):
        pattern = plain_patterns(network, run.token_ids(f"0/move-{turn}"))
        edges += [pattern[:, :, -1, key].flatten() for key in keys[: turn - 1]]
    table = found.to_frame("attention").query("tokens == 'all keys'")
    np.testing.assert_allclose(table["attention"], torch.stack(edges).mean(0), atol=1e-5)
    assert found.to_frame()["p"].isna().all()
    assert "not in the transcript that ends in the answer" in found.notes[-1]


def test_cutting_the_edges_between_sites_equals_a_plain_hook(model, tmp_path):
    settings = {"turns": 2, "games": 8, "window": lambda view: "river", "temperature": 0}
    run = selfrec.play("mirror", model=model, out=tmp_path, **settings)
    sites = {"queries": {"role": "mirror"}, "keys": {"role": "window"}}
    found = selfrec.attend(run, heads=[(0, 1)], model=model, **sites).to_frame("edges")
    leads = {}
    for game in (0, 1):  # The same tokens, in either column.
        ids, own = run.token_ids(f"{game}/main"), run.sites.query(f"game_id == {game}")
        query, key = (np.array(own["position"][own["role"] == r]) for r in ("mirror", "window"))

        def cut(scores, hook, query=query, key=key):
            scores[0, 1, query[:, None], key] = -torch.inf
            return scores

        hooks = [("blocks.0.attn.hook_attn_scores", cut)]
        logits = model.bridge.run_with_hooks(torch.tensor([ids]), fwd_hooks=hooks)[0, -1].detach()
        one, two = model.chat.encode_transcript(run.counterfactual(game).original).tails
        leads[run.games[game]["mirror_source"]] = float(logits[one[0]] - logits[two[0]])
    scores = found.set_index("edges_cut")["swap_balanced_score"]
    assert scores["top heads to keys"] == pytest.approx((leads[1] - leads[2]) / 2, abs=1e-4)
    assert abs(scores["top heads to keys"] - scores["unchanged"]) > 1e-4


def test_own_tokens_get_a_p_and_a_whole_source_does_not(model, cli, tmp_path):
    run = selfrec.play("mirror", model=model, window="twin", turns=2, games=48, out=tmp_path)
    options = "--layers", 0, "--top", 1, "--json"
    own = cli("attend", run.path, "--keys", "role=mirror", *options)
    assert all(row["p"] is not None for row in own["tables"]["heads"])
    column = selfrec.attend(run, keys={"source": 2}, layers=0, top=1, model=model)
    assert column.to_frame()["p"].isna().all()
    assert any(note.startswith("No head gets a p-value") for note in column.notes)
    assert selfrec.report(run).summary["report"].exists()


def test_matching_finds_a_planted_head_and_not_one_that_follows_surprisal():
    rng = np.random.default_rng(0)
    table = invented_edges(rng)
    heads = table[["is_key", "surprisal"]].to_numpy(float) + rng.normal(size=(len(table), 2)) / 2
    planted, confounded = match_edges(table, rng).excess(heads)
    assert planted.p_above() < 0.001
    assert confounded.interval().low < 0 < confounded.interval().high


def test_controls_that_are_all_a_little_nearer_give_no_test():
    rng = np.random.default_rng(0)
    table = invented_edges(rng)
    table["distance"] = 150 - 30 * table["turn"] + table["is_key"]
    assert "differ steadily from the keys in distance, by 1" in match_edges(table, rng).fault


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"keys": {"role": ["mirror", "windw"]}}, "No site has role 'windw'"),
        ({"queries": {"colour": 1}}, "no column 'colour'"),
        ({"keys": {"role": "mirror"}, "focus": "author"}, "takes no `queries` or `keys`"),
        ({"queries": {"role": "mirror", "turn": 1}, "keys": {"turn": 3}}, "comes after a key"),
    ],
)
def test_a_selection_that_cannot_work_is_refused(options, said, run):
    with pytest.raises(UsageError, match=said):
        selfrec.attend(run, model="never-loaded", **options)
