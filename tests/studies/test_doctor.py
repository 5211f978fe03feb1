import pytest
import torch

import selfrec

pytestmark = pytest.mark.slow


def failures(result):
    checks = result.to_frame()
    return checks["check"][~checks["ok"]].tolist()


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "mistral", "neox"])
def test_a_sound_model_passes(family, tiny_model):
    assert failures(selfrec.doctor(tiny_model(family))) == []


def test_a_short_context_is_named(tiny_folder, cli):
    found = cli("doctor", "--model", tiny_folder("gpt2"), "--dtype", "bfloat16", "--json")
    checks = {row["check"]: row for row in found["tables"]["checks"]}
    assert "1,024" in checks["context"]["detail"]
    assert checks["agreement with the CPU"]["ok"]


def test_a_hook_that_depends_on_the_place_in_a_pass_is_caught(model):
    def by_place(stream, hook):
        return stream + torch.arange(stream.shape[1])[:, None] * torch.linspace(0, 0.1, 32)

    with model.bridge.hooks(fwd_hooks=[("blocks.1.hook_out", by_place)]):
        result = selfrec.doctor(model, backend="fast")
    assert "cached against fresh reading" in failures(result)
    assert not result.summary["ok"]


def test_a_device_that_computes_otherwise_is_caught(tiny_folder):
    model = selfrec.load_model(tiny_folder("llama"), device="cpu", dtype="bfloat16")
    with model.bridge.hooks(fwd_hooks=[("blocks.0.hook_out", lambda stream, hook: 1.5 * stream)]):
        assert failures(selfrec.doctor(model)) == ["agreement with the CPU"]
