"""PEFT adapters, from files and in memory, against PEFT itself."""

import copy
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import selfrec
from experiments.census.families import architecture_of
from selfrec import UsageError
from tests import tiny

pytestmark = pytest.mark.slow


def play(model, out, **options):
    return selfrec.play("mirror", model=model, out=out, **{"turns": 1, "games": 2} | options)


def lora(folder, out, **options):
    """An adapter with random weights, saved, and the model that carries it."""
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    adapted = peft.get_peft_model(tiny.plain_network(folder), config).eval()
    adapted.save_pretrained(out)
    return adapted


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["smollm", "gpt2", "neox"])
def test_an_adapter_plays_as_peft_runs_it(family, tiny_folder, tmp_path):
    """TransformerLens splits the joint layers of GPT-2 and NeoX, and would miss their adapters."""
    adapted = lora(tiny_folder(family), tmp_path / "lora")
    run = play(tmp_path / "lora", tmp_path / "run")
    assert tiny.worst_error(run, adapted.get_base_model()) < 1e-4
    assert tiny.worst_error(run, tiny.plain_network(tiny_folder(family))) > 1e-2
    assert run.manifest.reader_model.recipe.adapter.name == str(tmp_path / "lora")
    assert selfrec.patch(run, games=1, layers="1").to_frame()["effect"].any()


def test_a_run_knows_its_adapter(tiny_folder, cli, tmp_path):
    base, out = tiny_folder("smollm"), tmp_path / "run"
    lora(base, tmp_path / "lora")
    command = ["play", "mirror", "--model", base, "--turns", 2, "--games", 2, "--out", out]
    cli(*command, "--adapter", tmp_path / "lora")
    assert "holds a different run" in cli(*command, status=2)
    off = selfrec.read("run", out, model=base, out=tmp_path / "off")
    assert not off.reader_played
    assert tiny.worst_error(off, tiny.plain_network(base)) < 1e-4


def test_a_loaded_peft_model_is_read_with_its_adapter_on_or_off(tiny_folder, tmp_path):
    adapted = lora(tiny_folder("smollm"), tmp_path / "lora")
    on = play(adapted, tmp_path / "on")
    with adapted.disable_adapter():
        off = selfrec.read("run", on, model=adapted, out=tmp_path / "off")
    assert tiny.worst_error(on, adapted.get_base_model()) < 1e-4
    assert tiny.worst_error(off, tiny.plain_network(tiny_folder("smollm"))) < 1e-4
    with pytest.raises(UsageError, match="adapter of this model came from no files"):
        on.load_model()


def test_an_adapter_of_another_model_is_refused(tiny_folder, tmp_path):
    lora(tiny.build_model(tmp_path / "deep", "smollm", num_hidden_layers=4), tmp_path / "lora")
    with pytest.raises(UsageError, match="does not fit this model"):
        selfrec.load_model(tiny_folder("smollm"), adapter=tmp_path / "lora")


def test_a_saved_probe_loads_its_model_as_it_was(tmp_path):
    base = tiny.build_model(tmp_path / "model", "smollm", hidden_size=64)
    lora(base, tmp_path / "lora")
    model = selfrec.load_model(base, adapter=tmp_path / "lora", quantize="4bit")
    run = play(model, tmp_path / "run", games=10)
    selfrec.probe(run, layers="1", permutations=19).probe.save(tmp_path / "probe")
    probe, texts = selfrec.load_probe(tmp_path / "probe"), (["river"], "Say a word.")
    assert probe.apply_to_texts(*texts) == probe.apply_to_texts(*texts, model)
    with pytest.raises(UsageError, match="This probe belongs to"):
        probe.apply_to_texts(*texts, selfrec.load_model(base))


def adapt(network, **options):
    torch.manual_seed(0)
    options = {"target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"} | options
    return peft.get_peft_model(network, peft.LoraConfig(init_lora_weights=False, **options)).eval()


@torch.no_grad()
def assert_same_logits(model, network):
    ids = torch.arange(10, 30)[None]
    torch.testing.assert_close(model.bridge(ids), network(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("multiple", "options"),
    [(None, {}), (64, {}), (None, {"modules_to_save": ["embed_tokens", "lm_head"]})],
)
def test_an_adapter_with_a_new_pad_token_loads(multiple, options, tiny_folder, tmp_path):
    tokenizer, network = tiny.build_tokenizer("smollm"), tiny.plain_network(tiny_folder("smollm"))
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    network.resize_token_embeddings(len(tokenizer), multiple, mean_resizing=False)
    adapted = adapt(network, **options)
    adapted.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert_same_logits(selfrec.load_model(tmp_path), adapted)


def test_new_embeddings_that_were_not_saved_are_the_same_each_time(tiny_folder, tmp_path):
    lora(tiny_folder("smollm"), tmp_path)
    tokenizer = tiny.build_tokenizer("smollm")
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(tmp_path)
    first, second = (selfrec.load_model(tmp_path).embedding for _ in range(2))
    assert len(first) == len(tokenizer)
    assert first.equal(second)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_an_adapter_of_the_text_side_of_a_multimodal_model_loads(family, census_folder, tmp_path):
    folder = census_folder(family)
    whole = architecture_of(folder).from_pretrained(folder)
    text = transformers.AutoModelForCausalLM.from_config(whole.config.get_text_config())
    text.model, text.lm_head = whole.model.language_model, whole.lm_head
    text.name_or_path = str(folder)
    adapted = adapt(text)
    adapted.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    assert_same_logits(selfrec.load_model(tmp_path / "lora"), adapted)


def test_a_gemma_3_adapter_with_the_names_of_transformers_4_loads(census_folder, tmp_path):
    folder = census_folder("gemma3")
    adapted = adapt(architecture_of(folder).from_pretrained(folder), target_modules=["down_proj"])
    adapted.save_pretrained(tmp_path / "lora")
    weights = load_file(file := tmp_path / "lora" / "adapter_model.safetensors")
    old = {k.replace("model.language_model", "language_model.model"): v for k, v in weights.items()}
    assert not old.keys() & weights.keys()
    save_file(old, file)
    assert_same_logits(selfrec.load_model(tmp_path / "lora"), adapted)


def test_an_adapter_for_each_expert_as_transformers_4_saved_it_loads(census_folder, tmp_path):
    folder, rank = census_folder("qwen3_moe"), 2
    weights, saved = load_file(folder / "model.safetensors"), {}
    for key in [key for key in weights if ".experts." in key]:
        rows, columns = weights[key].shape
        a, b = torch.randn(rank, columns) / 4, torch.randn(rows, rank) / 4
        stem = f"base_model.model.{key.removesuffix('.weight')}"
        saved |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
        weights[key] += b @ a
    merged = shutil.copytree(folder, tmp_path / "merged")
    save_file(weights, merged / "model.safetensors")
    targets = ["gate_proj", "up_proj", "down_proj"]
    peft.LoraConfig(
        r=rank, lora_alpha=rank, target_modules=targets, base_model_name_or_path=str(folder)
    ).save_pretrained(tmp_path / "lora")
    save_file(saved, tmp_path / "lora" / "adapter_model.safetensors")
    assert_same_logits(selfrec.load_model(tmp_path / "lora"), tiny.plain_network(merged))


@pytest.mark.parametrize("beside", ["config", "merged weights", "its base"])
def test_an_adapter_counts_once_whatever_lies_beside_it(beside, tiny_folder, tmp_path):
    base, out = tiny_folder("smollm"), tmp_path / "lora"
    if beside == "its base":
        base = shutil.copytree(base, out)
    adapted = lora(base, out)
    if beside == "config":
        adapted.config.save_pretrained(out)
    if beside == "merged weights":
        copy.deepcopy(adapted).merge_and_unload().save_pretrained(out)
    run = play(out, tmp_path / "run")
    assert tiny.worst_error(run, adapted.get_base_model()) < 1e-4
    assert run.load_model(shutil.move(out, tmp_path / "moved")).revision == run.reader.revision


def test_an_adapter_that_lacks_some_of_its_weights_is_refused(tiny_folder, tmp_path):
    short = tiny.build_model(tmp_path / "short", "smollm", num_hidden_layers=2)
    adapt(tiny.plain_network(short)).save_pretrained(tmp_path / "lora")
    with pytest.raises(UsageError, match="does not fit this model"):
        selfrec.load_model(tiny_folder("smollm"), adapter=tmp_path / "lora")


def other_adapter(adapted):
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    adapted.add_adapter("other", config)
    adapted.set_adapter("other")


def block_of(adapted):
    return adapted.get_base_model().model.layers[1]


CHANGES = {
    "off": lambda adapted: adapted.disable_adapter_layers(),
    "merged": lambda adapted: adapted.merge_adapter(),
    "merged and off": lambda adapted: (adapted.merge_adapter(), adapted.disable_adapter_layers()),
    "unloaded": lambda adapted: adapted.merge_and_unload(),
    "another": other_adapter,
    "scaled": lambda adapted: block_of(adapted).mlp.down_proj.set_scale("default", 0.5),
    "hook": lambda adapted: block_of(adapted).mlp.register_forward_hook(lambda _, __, x: x * 2),
    "new weight": lambda adapted: setattr(
        block_of(adapted).input_layernorm, "weight", torch.nn.Parameter(torch.rand(32))
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_load_model_is_refused_until_it_is_loaded_again(
    change, tiny_folder, tmp_path
):
    adapted = adapt(tiny.plain_network(tiny_folder("smollm")))
    loaded = selfrec.load_model(adapted)
    CHANGES[change](adapted)
    with pytest.raises(UsageError, match="changed after selfrec.load_model"):
        play(loaded, tmp_path)
    again = selfrec.load_model(adapted)
    assert_same_logits(again, adapted.eval())
    assert change in ("scaled", "hook") or again.revision != loaded.revision


def test_using_or_training_a_model_after_load_model_is_followed(tiny_folder, tmp_path):
    adapted = adapt(tiny.plain_network(tiny_folder("smollm")))
    loaded = selfrec.load_model(adapted)
    with adapted.disable_adapter():
        adapted(torch.tensor([[5, 6]]), output_hidden_states=True)
    block_of(adapted).mlp.down_proj.lora_B["default"].weight.data += 0.1
    assert tiny.worst_error(play(loaded, tmp_path), adapted.get_base_model()) < 1e-4


@pytest.mark.parametrize("part", ["base_layer", "lora_B.default"])
def test_an_edit_of_weights_that_the_bridge_had_to_copy_is_refused(part, tiny_folder, tmp_path):
    adapted = adapt(tiny.plain_network(tiny_folder("neox")), target_modules=["query_key_value"])
    loaded, layers = selfrec.load_model(adapted), adapted.get_base_model().gpt_neox.layers
    layers[0].mlp.dense_4h_to_h.weight.data += 0.1
    assert_same_logits(selfrec.load_model(loaded), adapted)
    layers[0].attention.query_key_value.get_submodule(part).weight.data += 0.1
    with pytest.raises(UsageError, match="weights of your model .* changed after"):
        play(loaded, tmp_path)
