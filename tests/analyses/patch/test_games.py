"""Patching against plain `run_with_hooks` loops, and against what must hold exactly."""

from dataclasses import replace

import pytest
import torch

import selfrec

pytestmark = pytest.mark.slow

HOOKS = {
    "residual": "hook_out",
    "attention": "hook_attn_out",
    "mlp": "hook_mlp_out",
    "head": "attn.hook_z",
}


def encodings(model, contrast):
    return [model.chat.encode_transcript(t) for t in (contrast.original, contrast.counterfactual)]


@torch.no_grad()
def looped(model, contrast, name, slot, head, unpatched):
    """The effect of one patch in each direction, from whole passes."""
    sides = encodings(model, contrast)
    right, wrong = (sides[0].tails[i][0] for i in (contrast.answer, 1 - contrast.answer))
    effects = []
    for into, sign in ((0, 1), (1, -1)):
        (before, _), (_, cache) = unpatched[into], unpatched[1 - into]

        def overwrite(tensor, hook, into=into, cache=cache):
            tensor, part = tensor.clone(), slice(None) if head < 0 else head
            own, other = (sides[i].spans[slot].positions for i in (into, 1 - into))
            for back in range(1, min(len(own), len(other)) + 1):
                tensor[0, own[-back], part] = cache[name][0, other[-back], part]
            return tensor

        ids = torch.tensor([sides[into].ids])
        change = (before - model.bridge.run_with_hooks(ids, fwd_hooks=[(name, overwrite)]))[0, -1]
        effects.append(sign * float(change[right] - change[wrong]) / 2)
    return effects


@pytest.mark.parametrize(
    ("family", "component"),
    [*((f, "residual") for f in ("llama", "gemma2", "gpt2", "neox")),
     ("gemma3", "attention"), ("qwen3", "mlp"), ("llama", "head"), ("gpt2", "head")],
)  # fmt: skip
def test_the_sweep_equals_a_plain_loop(family, component, tiny_model, tmp_path):
    """The planted text is several tokens long, so the slots it is swapped between are unequal."""
    model = tiny_model(family)
    run = selfrec.play("mirror", model=model, turns=2, games=1, plant="Möbius", out=tmp_path)
    contrast = run.counterfactual(0)
    sweep = {"sites": {"role": ["mirror", "window", "guess"]}, "by": ["role", "turn"]}
    sweep |= {"heads": [1, 3]} if component == "head" else {}
    effects = selfrec.patch(run, component=component, layers="0-2", model=model, **sweep).to_frame()
    sides = encodings(model, contrast)
    with torch.no_grad():
        unpatched = [model.bridge.run_with_cache(torch.tensor([side.ids])) for side in sides]
    labels = [f"{s.label.role}, turn {s.label.turn}" for s in sides[0].spans]
    assert set(effects["site"]) == set(labels)
    assert effects["effect"].abs().max() > 2e-3
    cells = effects.assign(head=effects.get("head", -1)).groupby(["layer", "site", "head"])
    for (layer, site, head), found in list(cells)[:: 2 if component == "head" else 1]:
        name = f"blocks.{layer}.{HOOKS[component]}"
        expected = looped(model, contrast, name, labels.index(site), head, unpatched)
        assert found["effect"].tolist() == pytest.approx(expected, abs=1e-4)


def test_patching_a_game_with_itself_changes_nothing(run, model):
    contrast = run.counterfactual(0)
    itself = replace(contrast, counterfactual=contrast.original)
    assert not selfrec.patch(run, itself, model=model).to_frame()["effect"].any()


def test_patching_every_site_removes_the_whole_score(run, model):
    result = selfrec.patch(run, by=[], games=3, model=model)
    score = result.summary["score"]["estimate"]
    assert abs(score) > 1e-3
    assert result.to_frame()["effect"].to_numpy() == pytest.approx(score, abs=1e-5)


def test_the_score_has_no_bias_toward_one_answer(run, model):
    def biased(logits, contrast):
        return logits[5] + 100

    scores = [
        selfrec.patch(run, metric=metric, games=2, layers=[0], model=model).summary["score"]
        for metric in (biased, lambda logits, _: float(logits[5]))
    ]
    assert scores[0]["estimate"] == pytest.approx(scores[1]["estimate"], abs=1e-4)


def test_one_swapped_turn_leaves_earlier_turns_without_effect(run, model):
    contrasts = [run.counterfactual(game, swap_turns=[2]) for game in range(2)]
    effects = selfrec.patch(run, contrasts, by=["turn"], model=model).to_frame()
    largest = effects.groupby("site")["effect"].apply(lambda x: x.abs().max())
    assert largest["turn 1"] == 0 < largest["turn 2"]


def test_the_answer_position_is_never_pooled_with_moves(run, model):
    for sites, cells in ((None, {"turn 3", "guess"}), ({"turn": 3}, {"turn 3"})):
        effects = selfrec.patch(run, by=["turn"], sites=sites, games=2, model=model).to_frame()
        last = effects[effects["layer"] == "2"].groupby("site")["effect"].mean()
        assert set(last.index) & {"turn 3", "guess"} == cells
        assert last["turn 3"] == 0


def test_bfloat16_patches_as_float32_does(run, model):
    exact, rounded = (
        selfrec.patch(run, games=2, **how).to_frame()["effect"]
        for how in ({"model": model}, {"dtype": "bfloat16"})
    )
    assert 0 < (exact - rounded).abs().max() < 0.5 * exact.abs().max()


def test_a_probe_reads_out_only_what_comes_before_it(run, model):
    direction = torch.randn(32, generator=torch.Generator().manual_seed(0))
    probe = selfrec.Probe(direction, 0.3, 1, model.name, model.revision, "ridge", "last", "author")
    result = selfrec.patch(run, run.counterfactual(0), metric=probe, by=[], model=model)
    by_layer = result.to_frame().groupby("layer")["effect"].mean()
    score = result.summary["score"]["estimate"]
    assert by_layer["2"] == pytest.approx(0, abs=1e-5)
    assert by_layer[["embed", "0", "1"]].to_numpy() == pytest.approx(score, abs=1e-4)
    assert abs(score) > 0.01


def test_patching_repeats_what_was_done_to_the_reader_in_play(model, tmp_path):
    steering = selfrec.Intervention.adding(torch.linspace(-2, 2, 32), 0, role="mirror")
    run = selfrec.play(
        "mirror", model=model, turns=2, games=1, interventions={"player": steering}, out=tmp_path
    )
    played = []
    one, two = (tail[0] for tail in encodings(model, run.counterfactual(0))[0].tails)

    def difference(logits, _):
        played.append(float(logits[one] - logits[two]))
        return played[-1]

    selfrec.patch(run, metric=difference, model=model)
    assert played[0] == pytest.approx(run.games[0]["readouts"][-1]["logit_difference"], abs=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--sites", "role=nobody"], "nobody"),
        (["--sites", "role=guess", "--sites", "turn=1"], "No site"),
        (["--sites", "marker=true"], "marker"),
        (["--by", "colour"], "colour"),
        (["--layers", "7"], "no layer '7'"),
        (["--component", "mlp", "--layers", "embed"], "no layer 'embed'"),
        (["--component", "head", "--heads", "4"], "0 to 3"),
        (["--heads", "0"], "--component"),
        (["--component", "neuron"], "neuron"),
        (["--games", "0"], "--games"),
    ],
)
def test_a_mistake_gets_a_message(options, message, run, cli):
    assert message in cli("patch", run.path, *options, status=2)


@pytest.mark.parametrize("options", [{}, {"method": "attribution"}, {"receivers": "output"}])
def test_a_function_that_takes_the_other_side_is_the_usual_patch(options, run, model):
    options = options | {"component": "head", "layers": [1], "games": 1, "model": model}
    own = selfrec.patch(run, replace_with=lambda own, other, place: other, **options).to_frame()
    usual = selfrec.patch(run, **options).to_frame()["effect"]
    assert usual.any() and own["effect"].tolist() == pytest.approx(usual.tolist(), abs=1e-6)


def test_two_functions_are_two_attempts_though_only_their_weights_differ(run, model):
    def through(network):
        return lambda own, other, place: network(own)

    first, second = (torch.nn.Linear(32, 32) for _ in range(2))
    functions = through(first), through(second), lambda own, other, place: own, through(first)
    results = [
        selfrec.patch(run, replace_with=f, layers=1, games=1, model=model) for f in functions
    ]
    assert [result.attempt for result in results] == [1, 2, 3, 1]
    assert "replace_with=REPLACE_WITH" in run.history("patch-function")[0].call.text
