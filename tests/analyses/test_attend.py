"""Attention, knock-outs and the lens against plain transformers and plain hooks."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import selfrec
from selfrec.analyses.attend import AttendAnalysis, knockout
from selfrec.analyses.attend.matching import match_controls
from selfrec.analyses.attend.spans import SpanAttention
from selfrec.analyses.causal.edits import Cut
from selfrec.analyses.causal.tracer import Tracer, Variant
from selfrec.analyses.causal.trials import UNCHANGED
from selfrec.analyses.lens import LensAnalysis
from selfrec.analyses.patch import PatchAnalysis
from selfrec.core.selection import select
from selfrec.models.engine.reading import Reading
from tests import tiny


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_attention_equals_plain_transformers(family, tiny_model, tiny_folder, tmp_path):
    model = tiny_model(family)
    run = selfrec.play("mirror", model=model, turns=2, games=8, plant="zxqv9", out=tmp_path)
    result = selfrec.attend(run, top=1, model=model)
    network, shown = tiny.plain_network(tiny_folder(family)), result.to_frame("token_attention")
    rows = shown[shown["transcript_id"] == shown["transcript_id"][0]]
    with torch.no_grad():
        ids = torch.tensor([run.token_ids(shown["transcript_id"][0])])
        expected = torch.cat(network(ids, output_attentions=True).attentions)[:, :, -1].flatten(
            0, 1
        )
    np.testing.assert_allclose(rows["attention"].tolist(), expected, atol=1e-4)
    assert result.summary["focus"] == "marker"
    assert set(result.to_frame("attention")["tokens"]) >= {
        "mirror", "window", "planted marker", "matched non-marker",
        "marker moved to the other source",
    }  # fmt: skip


def test_a_cut_edge_equals_a_plain_hook_in_a_ragged_batch(run, model):
    whole = run.token_ids("0/main")
    sequences, keys = [whole, whole[:-9]], [len(whole) - 20, len(whole) - 12]
    tracer = Tracer(model, Reading(whole))
    with tracer.traces([Reading(ids) for ids in sequences]) as traces:
        lasts = [[len(ids) - 1] for ids in sequences]
        variants = [
            Variant(trace, [Cut("scores", 1, last, [2], keys)], last)
            for trace, last in zip(traces, lasts, strict=True)
        ]
        found = model.logits(torch.cat(tracer.rerun(variants)))

    def cut(scores, hook):
        scores[0, 2, -1, keys] = -torch.inf
        return scores

    for ids, logits in zip(sequences, found, strict=True):
        hooks = [("blocks.1.attn.hook_attn_scores", cut)]
        expected = model.bridge.run_with_hooks(torch.tensor([ids]), fwd_hooks=hooks)[0, -1]
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
        assert (model.bridge(torch.tensor([ids]))[0, -1] - expected).abs().max() > 1e-3


def test_a_control_is_the_nearest_unused_non_marker_of_the_same_source():
    columns = ["marker", "source", "distance", "tokens", "surprisal"]
    spans = pd.DataFrame(
        [(True, 1, 10, 1, 5), (True, 1, 11, 1, 5), (False, 2, 10, 1, 5), (False, 1, 10, 1, 5),
         (False, 1, 14, 1, 5), (False, 1, 11, 4, 5), (False, 1, 11, 1, 15), (False, 1, 90, 1, 5)],
        columns=columns,
    )  # fmt: skip
    spans = spans.assign(side=0, positive=True, turn=1, group_id=0)
    found = match_controls(SpanAttention(spans, np.arange(8)))
    assert (found.markers.attention.tolist(), found.controls.attention.tolist()) == ([0, 1], [3, 4])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({}, None),
        ({"distance": 41, "surprisal": 5.5}, None),
        ({"distance": 64}, "distance"),
        ({"turn": 2}, "distance"),
        ({"tokens": 2}, "length"),
        ({"surprisal": 9}, "surprisal"),
    ],
)
def test_controls_must_be_close_in_every_way(change, cause):
    usual = {"source": 1, "turn": 1, "distance": 38, "tokens": 1, "surprisal": 5}
    spans = pd.DataFrame(
        usual | ({} if marker else change) | {"marker": marker, "group_id": group}
        for group in range(6)
        for marker in (True, False)
    )
    found = match_controls(SpanAttention(spans.assign(side=0, positive=True), np.arange(12)))
    assert found.is_close == (cause is None)
    assert [f"matched on {cause}," in note for note in found.notes("")] == [True] * bool(cause)


@pytest.mark.parametrize("turn", ["1", "random"])
def test_a_marker_gets_a_p_only_if_it_is_planted_on_random_turns(turn, model, cli, tmp_path):
    planting = {"plant": "river", "plant_in": "window", "plant_turn": turn}
    run = selfrec.play("mirror", model=model, turns=2, games=40, out=tmp_path, **planting)
    planted = run.sites.query("planted and role == 'window'")
    assert planted["game_id"].tolist() == run.game_ids
    assert set(planted["turn"]) == ({1, 2} if turn == "random" else {1})
    usable = run.sites[select(run.sites, run.game.targets()[0].where)]
    assert usable.merge(planted, on=["game_id", "turn"]).empty and len(usable) > 70

    found = cli("attend", run.path, "--layers", 0, "--top", 1, "--json")
    marker, control = found["tables"]["matching"]
    if turn == "random":
        assert marker["distance"] == pytest.approx(control["distance"], abs=3)
    assert {row["p"] is None for row in found["tables"]["heads"]} == {turn != "random"}
    assert ("could not be matched on distance" in " ".join(found["notes"])) == (turn != "random")


def test_a_run_with_no_markers_is_ranked_by_author_or_refused(run, cli):
    assert "has markers in 0 games" in cli("attend", run.path, "--focus", "marker", status=2)
    found = cli("attend", run.path, "--games", 4, "--top", 2, "--json")
    assert found["focus"] == "author"
    assert "too few markers" in found["notes"][-1]
    assert [row["rank"] for row in found["tables"]["heads"]] == list(range(1, 13))


def test_heads_can_be_named_in_a_shell(run, cli):
    found = cli("attend", run.path, "--games", 4, "--heads", "2.1,0.3", "--json")
    assert found["top_heads"] == [[2, 1], [0, 3]]
    assert "LAYER.HEAD" in cli("attend", run.path, "--heads", "2", status=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": [(0, 4)]}, "pairs from"),
        ({"heads": (1, 0)}, "valid tuple"),
        ({"layers": [3]}, "no layer"),
        ({"top": 13}, "`top`"),
    ],
)
def test_a_head_or_layer_out_of_range_gets_a_message(options, message, run, model):
    with pytest.raises(selfrec.UsageError, match=message):
        selfrec.attend(run, model=model, **options)


@pytest.mark.parametrize(
    ("analysis", "spec", "options"),
    [
        ("patch", PatchAnalysis, {"games": 1}),
        ("attend", AttendAnalysis, {"games": 4, "top": 1}),
        ("lens", LensAnalysis, {}),
    ],
)
def test_every_call_is_kept_with_all_its_options(analysis, spec, options, run, model):
    for layers in (0, [1], "0"):
        getattr(selfrec, analysis)(run, layers=layers, model=model, **options)
    saved = run.history(analysis)
    assert [result.settings["layers"] for result in saved] == [[0], [1]]
    assert set(saved[0].settings) >= set(spec.planned_options())


def test_the_lens_at_the_last_layer_is_the_models_own_guess(run, model):
    table = selfrec.lens(run, model=model).to_frame().set_index(["layer", "turn"])
    first = np.array([game["mirror_source"] == 1 for game in run.games])
    for turn in (1, 2, 3):
        said = np.array([game["readouts"][turn - 1]["logit_difference"] for game in run.games])
        row = table.loc["2", turn]
        assert row["auc"] == pytest.approx(roc_auc_score(first, said), abs=1e-3)
        assert row["bias"] == pytest.approx(said.mean(), abs=1e-4)


def test_random_heads_do_more_harm_as_they_grow_and_their_band_holds_a_further_set():
    rng = np.random.default_rng(0)
    harm = dict(zip([(0, head) for head in range(60)], rng.exponential(1, 60), strict=True))
    noise = rng.normal(0, 0.01, 12)

    def games(heads):
        score = 10 - sum(harm[head] for head in heads) + noise
        return pd.DataFrame({"group": range(12), "score": score, "accuracy": 1.0})

    sets = knockout.head_sets(list(harm), 4, rng) | {UNCHANGED: []}
    table = knockout.knockout_table({key: games(heads) for key, heads in sets.items()})
    random = table[table["heads"] == knockout.RANDOM]
    assert random["swap_balanced_score"].is_monotonic_decreasing
    further = [10 - rng.choice(list(harm.values()), 4, replace=False).sum() for _ in range(500)]
    assert pd.Series(further).between(*random.iloc[-1][["low", "high"]]).mean() > 0.85
    top = table[table["heads"] == knockout.TOP]
    assert (top["high"] - top["low"]).max() < 0.02
