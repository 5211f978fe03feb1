"""Models in 8 and 4 bits."""

import peft
import pytest
import torch
import transformers

import selfrec
from selfrec import UsageError
from selfrec.core.places import Place
from selfrec.models.engine.reading import Reading
from tests import tiny

pytestmark = pytest.mark.slow
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def play(model, out, **options):
    return selfrec.play("mirror", model=model, out=out, **{"turns": 1, "games": 2} | options)


def quantised(name, bits):
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}": True}, bnb_4bit_quant_type="nf4")
    return transformers.AutoModelForCausalLM.from_pretrained(
        name,
        quantization_config=config,
        dtype=torch.float32,
        device_map="cpu",
        attn_implementation="eager",
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """As in a real model, some activations are far larger than the rest."""
    path = tiny.build_model(
        tmp_path_factory.mktemp("model"), "smollm", hidden_size=64, initializer_range=0.1
    )
    network = tiny.plain_network(path)
    for block in network.model.layers:
        block.input_layernorm.weight.data[::8] = 3
    network.save_pretrained(path)
    return path


def test_a_4_bit_model_plays_as_bitsandbytes_runs_it(folder, tmp_path):
    run = play(folder, tmp_path, quantize="4bit")
    error = tiny.worst_error(run, quantised(folder, "4bit"))
    assert error < tiny.worst_error(run, tiny.plain_network(folder)) / 2


def test_an_8_bit_model_plays_as_its_weights_do_in_plain_transformers(folder, tmp_path):
    run, network = play(folder, tmp_path, quantize="8bit"), tiny.plain_network(folder)
    assert tiny.worst_error(run, network) > 1e-2
    for name, weight in quantised(folder, "8bit").named_parameters():
        if weight.dtype == torch.int8:
            network.get_parameter(name).data = weight.data * weight.SCB[:, None] / 127
    assert tiny.worst_error(run, network) < 1e-4
    estimates = selfrec.patch(run, games=1, layers="1", method="attribution").to_frame()
    assert estimates["effect"].any()


@pytest.mark.parametrize("bits", ["8bit", "4bit"])
def test_a_run_knows_its_bits(bits, folder, tmp_path):
    run = play(quantised(folder, bits), tmp_path)
    assert run.load_model().recipe.quantize == bits
    assert len(play(folder, tmp_path, quantize=bits, games=4).games) == 4
    with pytest.raises(UsageError, match="holds a different run"):
        play(folder, tmp_path)


def assert_each_token_depends_on_its_past_alone(model):
    place = Place("residual", len(model.layers) // 2)
    ids = model.chat.encode_text(tiny.corpus()[0])

    def first_tokens(backend, *rows):
        engine = model.on(backend).engine([place])
        path = engine.read([Reading(row, range(40)) for row in rows])[0]
        return engine.activations(path[:40])[place]

    alone = first_tokens("plain", ids[:40])
    for found in (
        first_tokens("plain", ids[:90]),
        first_tokens("plain", ids[:40], ids[50:90]),
        first_tokens("fast", ids[:55], ids[50:90], ids[20:80]),
    ):
        assert ((found - alone).norm(dim=-1) / alone.norm(dim=-1)).max() < 1e-4


@pytest.mark.parametrize("how", ["option", "loaded", "adapted", "saved"])
def test_in_8_bits_a_token_depends_on_neither_later_tokens_nor_the_batch(how, folder, tmp_path):
    if how == "saved":
        quantised(folder, "8bit").save_pretrained(tmp_path)
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu")
        model = selfrec.load_model(tmp_path, tokenizer=folder)
        assert selfrec.load_model(saved, tokenizer=folder).revision == model.revision
    elif how == "adapted":
        dora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, use_dora=True)
        model = selfrec.load_model(peft.get_peft_model(quantised(folder, "8bit"), dora))
    elif how == "loaded":
        model = selfrec.load_model(quantised(folder, "8bit"))
    else:
        model = selfrec.load_model(folder, quantize="8bit")
    assert_each_token_depends_on_its_past_alone(model)


@pytest.mark.real_model
@pytest.mark.long
def test_nor_does_it_in_a_real_model():
    assert_each_token_depends_on_its_past_alone(selfrec.load_model(quantised(SMOLLM, "8bit")))


@torch.no_grad()
def test_the_users_8_bit_model_is_left_as_it_was(folder):
    network, ids = quantised(folder, "8bit"), torch.arange(10, 30)[None]
    selfrec.load_model(network)
    assert network(ids).logits.equal(quantised(folder, "8bit")(ids).logits)


@pytest.mark.parametrize("bits", ["8bit", "4bit"])
@pytest.mark.parametrize("family", ["neox", "gpt2"])
def test_a_model_with_joint_layers_says_why_it_cannot_be_quantised(family, bits, tiny_folder):
    with pytest.raises(UsageError, match="splits its joint layers.*Leave out `quantize`"):
        selfrec.load_model(tiny_folder(family), quantize=bits)
