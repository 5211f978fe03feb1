"""What is kept at each place, and what steering there does, against a TransformerLens loop."""

import warnings

import pytest
import torch

import selfrec
from selfrec import Intervention, SelfrecWarning, UsageError
from selfrec.analyses.causal.conditions import score_conditions, steering
from selfrec.analyses.causal.pairs import Pair
from selfrec.analyses.causal.tracer import Tracer
from selfrec.models.engine import reading as engine

HOOKS = {
    "residual": "hook_resid_post",
    "attention": "hook_attn_out",
    "mlp": "hook_mlp_out",
    "head": "attn.hook_z",
}
# Llama shares keys among heads, Gemma 2 norms what a block adds, and the last two are hybrids.
FAMILIES = ["gpt2", "llama", "gemma2", "qwen3_5_text", "lfm2"]
# For the hybrids, the census edits what attention and the MLP add.
STEERED = [(f, c) for f in FAMILIES for c in (HOOKS if f in FAMILIES[:3] else ["residual", "head"])]


def play(model, out, **options):
    settings = {"window": "lagged", "turns": 2, "games": 1, "components": "all"}
    with warnings.catch_warnings(action="ignore", category=SelfrecWarning):
        return selfrec.play("mirror", model=model, out=out, **settings | options)


@torch.no_grad()
def worst_gap(run, model, names, edit=None):
    """Over every kept place, as a share of the norm. `edit` gives a transcript's hooks."""
    worst = 0.0
    for name in names:
        sites = run.sites[run.sites["transcript_id"] == name]
        with model.bridge.hooks(fwd_hooks=edit(name) if edit else []):
            _, cache = model.bridge.run_with_cache(torch.tensor([run.token_ids(name)]))
        for component, layers in run.components.items():
            for layer in set(layers) - {"embed"}:
                expected = cache[f"blocks.{layer}.{HOOKS[component]}"][
                    0, sites["position"].tolist()
                ]
                found = run.activations(layer, component)[sites.index.tolist()]
                gaps = (found.flatten(1) - expected.flatten(1)).norm(dim=1)
                worst = max(worst, float((gaps / expected.flatten(1).norm(dim=1)).max()))
    return worst


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_every_component_is_what_transformer_lens_caches(name, census_model, tmp_path):
    family = census_model(name).on("fast")
    run = play(family, tmp_path, games=2)
    assert list(run.components) == list(HOOKS)
    assert worst_gap(run, family, ["0/main", "1/main", "1/move-2", "1/guess-1"]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("name", "component"), STEERED)
def test_steering_is_what_a_hook_there_does(name, component, census_model, tmp_path):
    family = census_model(name).on("fast")
    layer, head = next(n for n in family.support.layers(component) if n != "embed"), None
    width = family.bridge.cfg.d_model
    if component == "head":
        head, width = 1, family.bridge.cfg.d_head
    push = torch.randn(width, generator=torch.Generator().manual_seed(0))
    steer = Intervention.adding(push, layer, 2, component=component, head=head, role="mirror")
    run = play(family, tmp_path, interventions={"player": steer})
    mirror = run.sites.query("role == 'mirror'")["position"]

    def pushing(positions):
        def add(value, hook):
            value = value.clone()
            (value[0] if head is None else value[0, :, head])[positions] += 2 * push
            return value

        return [(f"blocks.{layer}.{HOOKS[component]}", add)]

    def edit(name):
        shared = run.transcripts.loc[name, "shared"] or len(run.token_ids(name))
        return pushing(mirror[mirror < shared].tolist())

    assert worst_gap(run, family, ["0/main", "0/move-2"], edit) < 1e-4
    assert worst_gap(run, family, ["0/main"]) > 1e-2
    assert run.intervention == steer

    # `steer` edits a finished game, where play edited it as it grew.
    pair = Pair.of(family, run.game.contrast(run.games[0]))  # Without the seat's edit.
    found = score_conditions(
        Tracer(family, pair.readings[0]), [pair], steering({"push": steer}), ""
    )
    margins = []
    for side in pair.sides:
        dosed = [p for s in side.encoding.spans if s.label.role == "mirror" for p in s.positions]
        ids = torch.tensor([side.encoding.ids])
        logits = family.bridge.run_with_hooks(ids, fwd_hooks=pushing(dosed))[0, -1].detach()
        margins.append(float(logits[side.encoding.tails[0][0]] - logits[side.encoding.tails[1][0]]))
    expected = (margins[0] - margins[1]) / 2 * (1 - 2 * pair.contrast.answer)
    assert found["push"]["score"][0] == pytest.approx(expected, abs=1e-4)
    assert (found["push"]["damage"][0] > 1e-6) == (layer != family.layers[-1])


def test_a_block_without_heads_is_left_out_with_a_note(census_model, tmp_path):
    model = census_model("lfm2")
    with pytest.warns(SelfrecWarning, match="heads .* left out"):
        run = selfrec.play("mirror", model=model, turns=1, games=1, components="head", out=tmp_path)
    lacking = min(set(run.layers[1:]) - set(run.components["head"]))
    with pytest.raises(UsageError, match="Choose from"):
        run.activations(lacking, "head")


@pytest.mark.slow
def test_reading_keeps_components_and_leaves_the_stream_as_it_was(run, model, tmp_path, cli):
    out = tmp_path / "read"
    flags = ["--components", "head,mlp", "--layers", "embed,1", "--model", model.name, "--json"]
    printed = cli("read", "run", run.path, "--out", out, *flags)
    assert printed["components"] == {"residual": ["embed", 1], "mlp": [1], "head": [1]}
    read = selfrec.open_run(out)
    torch.testing.assert_close(read.activations(1), run.activations(1), atol=1e-4, rtol=1e-4)
    heads = read.isolated_activations(1, "head")
    assert heads.shape[1:] == (model.bridge.cfg.n_heads, model.bridge.cfg.d_head)
    assert read.isolated_activations(1, "head", head=2).equal(heads[:, 2])
    with pytest.raises(UsageError, match="head must be from 0 to 3"):
        read.activations(1, "head", head=-1)
    with pytest.raises(UsageError, match="--components attention"):
        read.activations(1, "attention")
    with pytest.raises(UsageError, match=r"reader\.components\.mlp"):
        selfrec.read("run", run, model=model, out=out, layers="embed,1", components=["head"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"components": ["mlps"]}, "no component 'mlps'"),
        ({"layers": "embed"}, "embed has no attention"),
        ({"layers": "none"}, "`components` needs"),
    ],
)
def test_components_that_cannot_be_kept_are_refused(model, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        play(model, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_steer_chooses_one_head_and_takes_a_probes_place(run, model, tmp_path):
    read = selfrec.read("run", run, model=model, components="head", out=tmp_path / "read")
    quick = {"model": model, "games": 10, "placebos": 1, "strengths": [1], "operation": "ablate"}
    result = selfrec.steer(read, component="head", heads=[1, 3], layers=[0], **quick)
    assert result.to_frame("choice")["head"].tolist() == [1, 3]
    assert result.intervention.head == result.summary["head"]
    assert len(result.intervention.write) == model.bridge.cfg.d_head

    probe = selfrec.probe(read, component="head", heads=2, layers=[1], permutations=19).probe
    steered = selfrec.steer(read, probe=probe, **quick)
    assert (steered.intervention.place, steered.attempt) == (probe.place, 2)
    with pytest.raises(UsageError, match="reads head 2 of block 1"):
        selfrec.steer(read, probe=probe, component="mlp", **quick)


def test_the_audit_covers_components(model, tmp_path, monkeypatch):
    activations = engine.Engine.activations

    def faulty(self, nodes):
        off = 1.01 if self.backend.shares(1) else 1
        found = activations(self, nodes).items()
        return {place: rows * (off if place.component == "mlp" else 1) for place, rows in found}

    assert model.support.fast_fault is None
    monkeypatch.setattr(engine.Engine, "activations", faulty)
    with pytest.raises(UsageError, match=r"audit .* the MLP output of block 0"):
        play(model, tmp_path)
