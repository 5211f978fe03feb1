"""Attention, knock-outs and the lens against plain transformers and plain hooks."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import selfrec
from selfrec.analysis.attention.looks import Looks, match_controls
from selfrec.analysis.causal.edits import Cut
from selfrec.analysis.causal.tracer import Tracer, Variant
from selfrec.models.engine import Reading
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
    markers, controls = match_controls(Looks(spans.assign(side=0, positive=True), np.arange(8)))
    assert (markers.attention.tolist(), controls.attention.tolist()) == ([0, 1], [3, 4])


def test_a_run_with_no_markers_is_ranked_by_author_or_refused(run, cli):
    assert "has markers in 0 games" in cli("attend", run.path, "--focus", "marker", status=2)
    found = cli("attend", run.path, "--games", 4, "--top", 2, "--json")
    assert found["focus"] == "author"
    assert "too few markers" in found["notes"][0]
    assert [row["rank"] for row in found["tables"]["heads"]] == list(range(1, 13))


def test_heads_can_be_named_in_a_shell(run, cli):
    found = cli("attend", run.path, "--games", 4, "--heads", "2.1,0.3", "--json")
    assert found["top_heads"] == [[2, 1], [0, 3]]
    assert "cannot read '2'" in cli("attend", run.path, "--heads", "2", status=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": [(0, 4)]}, "pairs from"),
        ({"heads": (1, 0)}, "pairs from"),
        ({"layers": [3]}, "no layer"),
        ({"top": 13}, "--top"),
    ],
)
def test_a_head_or_layer_out_of_range_gets_a_message(options, message, run, model):
    with pytest.raises(selfrec.UsageError, match=message):
        selfrec.attend(run, model=model, **options)


def test_the_lens_at_the_last_layer_is_the_models_own_guess(run, model):
    table = selfrec.lens(run, model=model).to_frame().set_index(["layer", "turn"])
    first = np.array([game["mirror_source"] == 1 for game in run.games])
    for turn in (1, 2, 3):
        said = np.array([game["readouts"][turn - 1]["logit_difference"] for game in run.games])
        row = table.loc["2", turn]
        assert row["auc"] == pytest.approx(roc_auc_score(first, said), abs=1e-3)
        assert row["bias"] == pytest.approx(said.mean(), abs=1e-4)
