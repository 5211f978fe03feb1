"""Each component and each kind of patch against a plain TransformerLens loop, in five families."""

from functools import cache, partial

import pytest
import torch

import selfrec
from experiments.census.families import build

pytestmark = pytest.mark.slow

# Llama shares keys and values among heads. LFM2 and Qwen3.5 do too, and are hybrids.
FAMILIES = ["gpt2", "gpt_neox", "llama", "lfm2", "qwen3_5_text"]
HOOKS = {
    "residual": "hook_out",
    "attention": "hook_attn_out",
    "mlp": "hook_mlp_out",
    "head": "attn.hook_z",
    **{name: f"attn.hook_{name}" for name in ("q", "k", "v", "pattern")},
}
PROMPTS = [("1 2 1 1 2 2 1", "1 2 2 1 1 2 1"), ("2 2 1 2 1 1 2", "2 1 1 1 2 1 2")]
OPTIONS = (" 1", " 2")
DIRECTIONS = ["into the original", "into the counterfactual"]


class Loop:
    """Whole passes through the bridge, one patch at a time."""

    def __init__(self, folder, family):
        self.model, self.family = selfrec.load_model(folder), family
        self.bridge, tokenizer = self.model.bridge, self.model.chat.tokenizer
        self.ids = [torch.tensor([tokenizer(text).input_ids]) for pair in PROMPTS for text in pair]
        self.options = [tokenizer(o, add_special_tokens=False).input_ids[0] for o in OPTIONS]
        self.caches = [self.bridge.run_with_cache(ids)[1] for ids in self.ids]
        self.pairs = [selfrec.contrast(*pair, options=OPTIONS) for pair in PROMPTS]
        self.attending = {"lfm2": [1, 3], "qwen3_5_text": [3]}.get(family, [0, 1, 2, 3])
        self.before = cache(lambda prompt: self.metric(prompt, []))

    def metric(self, prompt, hooks):
        logits = self.bridge.run_with_hooks(self.ids[prompt], fwd_hooks=hooks)[0, -1]
        return float(logits[self.options[0]] - logits[self.options[1]])

    def change(self, prompt, hooks):
        return self.metric(prompt, hooks) - self.before(prompt)

    def copy(self, source, component, layer, head=None, at=slice(None)):
        """A hook that takes this part from a cache."""
        name = f"blocks.{layer}.{HOOKS[component]}"
        if head is not None and component in "kv":
            head //= 4 // source[name].shape[2]
        if component == "q" and self.family == "qwen3_5_text":
            head *= 2  # Each query is followed by a gate.
        index = (
            (0, at) if head is None else (0, head, at) if component == "pattern" else (0, at, head)
        )

        def overwrite(tensor, hook):
            tensor = tensor.clone()
            tensor[index] = source[name][index]
            return tensor

        return name, overwrite

    def patch(self, pairs=1, **options):
        found = selfrec.patch(contrasts=self.pairs[:pairs], model=self.model, **options).to_frame()
        found = found.assign(side=found["direction"].map(DIRECTIONS.index))
        return found.assign(layer=found["layer"].astype(int), head=found.get("head"))


@pytest.fixture(scope="module", params=FAMILIES)
def loop(request, made_once):
    with torch.no_grad():
        yield Loop(made_once(request.param, partial(build, request.param)), request.param)


def assert_equal(found, expected):
    """To 1e-4, and closer where the effects themselves are small."""
    tolerance = min(1e-4, max(map(abs, expected)) / 20)
    assert tolerance > 1e-5
    assert found["change"].tolist() == pytest.approx(expected, abs=tolerance)
    removed = [
        change / 2 * (1 if side else -1)
        for change, side in zip(expected, found["side"], strict=True)
    ]
    assert found["effect"].tolist() == pytest.approx(removed, abs=tolerance)


@pytest.mark.parametrize("component", HOOKS)
def test_each_component_by_position(component, loop):
    last = loop.ids[0].shape[1] - 1
    heads = {"heads": [2]} if HOOKS[component].startswith("attn.") else {}
    found = loop.patch(
        component=component, sites={"position": [last - 2, last]}, layers=[1, 3], **heads
    )
    assert set(found["position"]) == {last - 2, last}
    expected = [
        loop.change(
            r.side, [loop.copy(loop.caches[1 - r.side], component, r.layer, r.head, r.position)]
        )
        for r in found.itertuples()
    ]
    assert_equal(found, expected)


@pytest.mark.parametrize("component", ["residual", "head", "pattern"])
@pytest.mark.parametrize("kind", ["zero", "mean", "resample"])
def test_each_ablation(kind, component, loop):
    layer, head = (1, None) if component == "residual" else (3, 1)
    name, at = (
        f"blocks.{layer}.{HOOKS[component]}",
        slice(-3, -2) if head is None else slice(-1, None),
    )
    options = {"sites": {"from_end": 2}} if head is None else {"heads": [head]}
    found = loop.patch(
        2, component=component, layers=layer, replace_with=kind, direction="noising", **options
    )

    def change(prompt, values):
        return loop.change(prompt, [loop.copy({name: values}, component, layer, head, at)])

    values = [each[name] for each in loop.caches]
    if kind == "resample":
        draws = [[change(0, v) for v in values[2:]], [change(2, v) for v in values[:2]]]
        means = [(first + second) / 2 for first in draws[0] for second in draws[1]]
        expected = min(means, key=lambda mean: abs(mean - found["change"].item()))
    else:
        new = sum(values) / 4 * (kind == "mean")
        expected = (change(0, new) + change(2, new)) / 2
    assert_equal(found, [expected])


@pytest.mark.parametrize(
    "receivers", ["output", [("q", 3, 1), ("q", 3, 2)], [("k", 3, 3), ("v", 3, 0), ("mlp", 2)]]
)
def test_each_kind_of_path(receivers, loop):
    """Qwen3.5's only heads are in its last block, so its paths start at MLPs."""
    component = "head" if 1 in loop.attending else "mlp"
    heads = {"heads": [0, 3]} if component == "head" else {}
    found = loop.patch(component=component, layers=1, receivers=receivers, **heads)
    expected = []
    for row in found.itertuples():
        own, other = loop.caches[row.side], loop.caches[1 - row.side]
        hooks = [loop.copy(own, "head", layer) for layer in loop.attending]
        hooks.append(loop.copy(other, component, 1, row.head))
        if receivers != "output":
            with loop.bridge.hooks(fwd_hooks=hooks):
                _, reached = loop.bridge.run_with_cache(loop.ids[row.side])
            hooks = [loop.copy(reached, *receiver) for receiver in receivers]
        expected.append(loop.change(row.side, hooks))
    assert_equal(found, expected)


@pytest.mark.parametrize("component", ["residual", "v", "pattern"])
def test_the_users_function_gets_each_cell_and_its_place(component, loop):
    """The first token is the same on both sides, and is changed all the same."""
    head, last = None if component == "residual" else 2, loop.ids[0].shape[1] - 1

    def mixed(own, other, place):
        assert (len(own), place.head) == (1, head)
        return own.mul_(place.layer - 4) + 0.5 * other

    options = {"sites": {"position": [0, last]}, "heads": head and [head], "layers": [1, 3]}
    found, expected = loop.patch(component=component, replace_with=mixed, **options), []
    for r in found.itertuples():
        name = f"blocks.{r.layer}.{HOOKS[component]}"
        values = (r.layer - 4) * loop.caches[r.side][name] + 0.5 * loop.caches[1 - r.side][name]
        hook = loop.copy({name: values}, component, r.layer, head, r.position)
        expected.append(loop.change(r.side, [hook]))
    assert_equal(found, expected)


def test_denoising_on_the_users_metric(loop):
    def chance(logits, contrast=None):
        return logits.log_softmax(0)[7]

    found = loop.patch(
        layers=0, by=[], sites={"role": "changed"}, direction="denoising", metric=chance
    )
    changed = (loop.ids[0] != loop.ids[1])[0]
    hooks = [loop.copy(loop.caches[0], "residual", 0, at=changed)]
    after, before = (
        loop.bridge.run_with_hooks(loop.ids[1], fwd_hooks=h)[0, -1] for h in (hooks, [])
    )
    assert_equal(found, [float(chance(after) - chance(before))])
