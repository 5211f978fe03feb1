"""What the causal analyses share: the tracer, its edits, and the rank among random read-outs."""

import numpy as np
import pytest
import torch

import selfrec
from selfrec.analyses.causal.conditions import UNCHANGED, score_conditions
from selfrec.analyses.causal.edits import Cut, Overwrite
from selfrec.analyses.causal.pairs import Pair
from selfrec.analyses.causal.random_readouts import rank_among_random_readouts
from selfrec.analyses.causal.tracer import Tracer, Variant
from selfrec.core.analysis import analysis_of
from selfrec.models.engine.reading import Reading
from tests import tiny


@pytest.mark.parametrize("layer", ["embed", 0, 1, 2])
def test_a_pass_given_every_position_of_another_ends_in_its_logits(layer, run, model, tiny_folder):
    own, other = (reading.ids for reading in Pair.of(model, run.counterfactual(1)).readings)
    tracer, everywhere = Tracer(model, Reading(own)), range(len(own))
    name = "blocks.0.hook_in" if layer == "embed" else f"blocks.{layer}.hook_out"
    network = tiny.plain_network(tiny_folder("smollm"))
    with tracer.traces([Reading(own), Reading(other)]) as traces:
        for ids, origin in zip((own, other), traces, strict=True):
            edit = Overwrite("residual", layer, everywhere, origin.kept[name])
            (hidden,) = tracer.rerun([Variant(traces[0], [edit], everywhere)])
            expected = tiny.plain_streams(network, ids)[1]
            torch.testing.assert_close(model.logits(hidden), expected, atol=1e-4, rtol=0)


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


def test_the_answer_is_ranked_among_all_pairs_of_tokens(run, model, tiny_folder):
    pairs = [Pair.of(model, run.counterfactual(game)) for game in range(6)]
    network, shift = tiny.plain_network(tiny_folder("smollm")), 0
    for pair in pairs:
        original, other = (tiny.plain_streams(network, r.ids)[1][-1] for r in pair.readings)
        shift += (original - other) * (1 - 2 * pair.contrast.answer)
    rows = network.lm_head.weight.detach()
    scores = ((shift[:, None] - shift) / torch.cdist(rows, rows)).fill_diagonal_(0)
    (one,), (two,) = pairs[0].sides[0].encoding.tails
    unchanged = score_conditions(Tracer(model, pairs[0].readings[0]), pairs, {}, "")[UNCHANGED]
    found = rank_among_random_readouts(pairs, unchanged["shift"], np.random.default_rng(0))
    assert found.beaten == pytest.approx((scores < scores[one, two]).numpy().mean(), abs=0.04)


@pytest.mark.parametrize("analysis", ["patch", "steer", "attend", "lens"])
def test_another_model_than_the_runs_is_refused(analysis, run, tiny_model):
    with pytest.raises(selfrec.UsageError, match="read by"):
        getattr(selfrec, analysis)(run, model=tiny_model("llama"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("analysis", "options"),
    [("patch", {"games": 1}), ("attend", {"games": 4, "top": 1}), ("lens", {})],
)
def test_every_call_is_kept_with_all_its_options(analysis, options, run, model):
    for layers in (0, [1], "0"):
        getattr(selfrec, analysis)(run, layers=layers, model=model, **options)
    saved = run.history(analysis)
    assert [result.settings["layers"] for result in saved] == [[0], [1]]
    assert set(saved[0].settings) >= set(analysis_of(analysis).planned_options())


@pytest.mark.slow
@pytest.mark.parametrize(("analysis", "games"), [("attend", 3), ("steer", 3), ("steer", 8)])
def test_too_few_groups_are_refused_before_the_model_is_loaded(analysis, games, model, tmp_path):
    run = selfrec.play("mirror", model=model, turns=1, games=games, out=tmp_path)
    with pytest.raises(selfrec.UsageError, match="independent groups"):
        getattr(selfrec, analysis)(run, model="never-loaded")
