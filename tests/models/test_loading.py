"""Loaded models against plain transformers, and what is refused."""

import json
import shutil
import subprocess
from functools import partial

import pandas as pd
import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformer_lens.model_bridge import TransformerBridge

import selfrec
from selfrec import UsageError
from selfrec.models.loading import devices, networks, usable_device
from tests import tiny

pytestmark = pytest.mark.slow


def play(model, out, **options):
    return selfrec.play("mirror", model=model, out=out, **{"turns": 1, "games": 2} | options)


@pytest.mark.parametrize("family", ["smollm", "gpt2"])
def test_a_loaded_model_plays_and_is_left_as_it_was(family, tiny_folder, tmp_path):
    network = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder(family)).train()
    before = repr(network)
    run = play(network, tmp_path)
    assert (repr(network), network.training) == (before, True)
    assert tiny.worst_error(run, tiny.plain_network(tiny_folder(family))) < 1e-4
    assert run.load_model().revision == run.reader.revision


def test_a_bridge_plays_with_the_hooks_that_are_on_it(tiny_folder, tmp_path):
    bridge = TransformerBridge.boot_transformers(str(tiny_folder("smollm")), device="cpu")
    bridge.add_hook("blocks.2.hook_out", lambda stream, hook: stream * 0 + 1)
    assert (play(bridge, tmp_path).activations(2) == 1).all()


def test_a_model_from_no_files_needs_its_tokenizer(tiny_folder, tmp_path):
    network = transformers.LlamaForCausalLM(tiny.plain_network(tiny_folder("smollm")).config)
    network.name_or_path = ""
    with pytest.raises(UsageError, match="tokenizer=tokenizer"):
        selfrec.load_model(network)
    model = selfrec.load_model(network, tokenizer=tiny.build_tokenizer("smollm"))
    assert tiny.worst_error(play(model, tmp_path), network) < 1e-4


@pytest.mark.parametrize("option", [{"dtype": "bfloat16"}, {"device": "meta"}, {"adapter": "."}])
def test_an_option_that_a_loaded_model_cannot_take_is_refused(option, model, tmp_path):
    with pytest.raises(UsageError, match="loaded"):
        play(model, tmp_path, **option)


def test_a_multimodal_model_starts_no_installer(census_folder, monkeypatch):
    folder = census_folder("gemma3")
    monkeypatch.setattr(subprocess, "Popen", lambda *command, **_: pytest.fail(f"Ran {command}"))
    assert len(selfrec.load_model(folder).layers) == 5


def test_an_unknown_model_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name in (str(tmp_path / "missing"), "nobody/nothing"):
        with pytest.raises(UsageError, match=f"{name!r} is neither a folder nor a model"):
            selfrec.load_model(name)
    with pytest.raises(UsageError, match="has no config.json"):
        selfrec.load_model(tmp_path)


def lose_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file({k: v.clone() for k, v in weights.items()}, folder / "model.safetensors")


def pickle_the_weights(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def to_fp8(folder):
    weights = load_file(folder / "model.safetensors")
    for key in [key for key in weights if key.endswith("_proj.weight")]:
        weights[key] = (weights[key] * 100).to(torch.float8_e4m3fn)
        weights[f"{key}_scale"] = torch.tensor(0.01)
    save_file({k: v.clone() for k, v in weights.items()}, folder / "model.safetensors")


def configured(**changes):
    def spoil(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))

    return spoil


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lose_a_weight, "lack 1 weights"),
        (pickle_the_weights, "model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "header"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (configured(intermediate_size=48), "disagrees with its weights: model.layers.0.mlp"),
        (configured(num_hidden_layers=2), "disagrees with its weights: it has no place"),
        (configured(quantization_config={"quant_method": "gptq", "bits": 4}), "with gptq.*install"),
        (configured(quantization_config={"quant_method": "awq"}), "with awq.*install"),
        (configured(quantization_config={"quant_method": "novel"}), "with novel"),
        (to_fp8, "scale"),
    ],
)
def test_a_broken_model_folder_is_refused(spoil, cause, tiny_folder, tmp_path):
    spoil(folder := shutil.copytree(tiny_folder("smollm"), tmp_path / "model"))
    with pytest.raises(UsageError, match=cause):
        selfrec.load_model(folder)


def test_a_missing_extra_is_named(tiny_folder, monkeypatch):
    monkeypatch.setattr(networks, "find_spec", lambda _: None)
    with pytest.raises(UsageError, match="pip install bitsandbytes"):
        selfrec.load_model(tiny_folder("smollm"), quantize="4bit")


def test_a_token_without_an_embedding_is_named(tiny_folder, tmp_path):
    tokenizer = tiny.build_tokenizer("smollm")
    tokenizer.add_tokens(["Source 2"])
    with pytest.raises(UsageError, match="'Source 2' has the id"):
        play(tiny_folder("smollm"), tmp_path, tokenizer=tokenizer)


def test_an_emulated_dtype_gets_a_note(tiny_folder, monkeypatch):
    monkeypatch.setattr(devices, "speed_of", lambda _, dtype=None: 1 if dtype else 30)
    with pytest.warns(selfrec.SelfrecWarning, match="30 times as slowly.*`dtype='float32'`"):
        selfrec.load_model(tiny_folder("smollm"), dtype="bfloat16", device="cpu")


def test_mps_is_used_only_when_it_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert usable_device(None) == "cpu"


@pytest.mark.parametrize("offloaded", [["lm_head"], ["lm_head", "model.embed_tokens"]])
def test_an_offloaded_model_gives_the_results_of_a_whole_one(offloaded, tmp_path):
    folder = tiny.build_model(tmp_path / "model", tie_word_embeddings=len(offloaded) > 1)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], "cpu")
    places |= dict.fromkeys([*offloaded, "model.layers.1", "model.layers.2", "model.norm"], "disk")
    network = transformers.AutoModelForCausalLM.from_pretrained(
        folder, device_map=places, offload_folder=tmp_path / "disk"
    )
    model, whole = selfrec.load_model(network), selfrec.load_model(folder)
    run = play(model, tmp_path / "run")
    assert tiny.worst_error(run, tiny.plain_network(folder)) < 1e-4
    for analysis in (selfrec.lens, partial(selfrec.patch, layers="1", games=1)):
        found, expected = (analysis(run, model=each, save=False) for each in (model, whole))
        assert found.notes == expected.notes
        pd.testing.assert_frame_equal(found.to_frame(), expected.to_frame(), atol=1e-4)
