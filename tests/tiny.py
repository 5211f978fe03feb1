"""Tiny random-weight models, built offline, with the real chat templates that trl ships."""

import json
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import selfrec.games

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}
# Fewer key heads than query heads, and a head width that is not d_model / n_heads.
GROUPED = {**SHAPE, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 8192}
WINDOWED = {**GROUPED, "sliding_window": 24}
CHATML = ["<|im_end|>", "<|im_start|>", "<think>", "</think>"]
GEMMA = ["<end_of_turn>", "<start_of_turn>"]

# Model type, configuration, chat template, and control tokens with the end of a turn first.
FAMILIES = {
    "llama": (
        "llama",
        GROUPED,
        "llama3_2",
        ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"],
    ),
    "smollm": ("llama", GROUPED, "smollm2", CHATML[:2]),
    "qwen2": ("qwen2", GROUPED, "qwen2_5", CHATML[:2]),
    "qwen3": ("qwen3", GROUPED, "qwen3", CHATML),
    "gemma2": ("gemma2", WINDOWED, "gemma", GEMMA),
    "gemma3": ("gemma3_text", WINDOWED, "gemma3", GEMMA),
    "mistral": ("mistral", WINDOWED, "mistral", ["</s>", "[INST]", "[/INST]"]),
    "gpt2": (
        "gpt2",
        {"n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 1024},
        None,
        ["</s>"],
    ),
    "neox": ("gpt_neox", SHAPE, None, ["</s>"]),
}
SENTENCEPIECE = {"mistral", "gemma2", "gemma3"}


def corpus():
    games = Path(selfrec.games.__file__).parent / "mirror"
    words = (games / "words.txt").read_text()
    return [
        (games / "prompts.toml").read_text(),
        *[f" {words} 1 2 Source: zxqv9".replace("\n", " ")] * 3,
    ]


def build_tokenizer(family):
    _, _, template, controls = FAMILIES[family]
    specials = ["<s>", "</s>", *controls]
    if family in SENTENCEPIECE:
        backend = Tokenizer(models.BPE(byte_fallback=True))
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Metaspace(prepend_scheme="first"),
                pre_tokenizers.Split("\n", "isolated"),
            ]
        )
        backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
        trainer = trainers.BpeTrainer(vocab_size=1200, show_progress=False)
        backend.train_from_iterator(corpus(), trainer)
        saved = json.loads(backend.to_str())
        vocabulary = saved["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        backend = Tokenizer.from_str(json.dumps(saved))
    else:
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=1400, initial_alphabet=alphabet, show_progress=False
        )
        backend.train_from_iterator(corpus(), trainer)
    backend.add_special_tokens(specials)
    # As real tokenizers do, it adds a BOS of its own unless it is told not to.
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = template and (TEMPLATES / f"{template}.jinja").read_text()
    return tokenizer


def build_model(folder, family="llama", seed=0, **changes):
    """Save a model in the folder. Its end of turn is known to `generation_config` alone."""
    kind, shape, _, controls = FAMILIES[family]
    tokenizer = build_tokenizer(family)
    ids = {
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    }
    settings = {**shape, **ids, "vocab_size": len(tokenizer), "initializer_range": 0.2, **changes}
    torch.manual_seed(seed)
    network = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **settings)
    )
    network.generation_config.eos_token_id = [tokenizer.convert_tokens_to_ids(controls[0])]
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def plain_network(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).eval()


@torch.no_grad()
def plain_streams(network, ids):
    """The input of block 0 and each block's output, in plain transformers, and the logits."""
    blocks = getattr(network.base_model, "layers", None) or network.base_model.h
    streams = {}
    handles = [
        blocks[0].register_forward_pre_hook(lambda _, args: streams.update(embed=args[0][0]))
    ]
    for layer, block in enumerate(blocks):

        def keep(_module, _inputs, output, layer=layer):
            streams[layer] = (output[0] if isinstance(output, tuple) else output)[0]

        handles.append(block.register_forward_hook(keep))
    logits = network(torch.tensor([ids])).logits[0]
    for handle in handles:
        handle.remove()
    return streams, logits


def worst_error(run, network, transcript_ids=None):
    """The largest gap between stored and plain activations, as a share of the vector's norm."""
    stored, worst = {layer: run.activations(layer) for layer in run.layers}, 0.0
    for transcript_id, sites in run.sites.groupby("transcript_id"):
        if transcript_ids is None or transcript_id in transcript_ids:
            streams, _ = plain_streams(network, run.token_ids(transcript_id))
            for layer, rows in stored.items():
                expected = streams[layer][sites["position"].tolist()]
                gaps = (rows[sites.index.tolist()] - expected).norm(dim=-1) / expected.norm(dim=-1)
                worst = max(worst, float(gaps.max()))
    return worst


@torch.no_grad()
def plain_patterns(network, ids):
    """`[layer, head, query, key]`, of the layers that have attention."""
    return torch.cat(network(torch.tensor([ids]), output_attentions=True).attentions)
