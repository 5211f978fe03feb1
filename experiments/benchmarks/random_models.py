"""Llamas with random weights, for benchmarks that need no download."""

import json
from itertools import islice, product
from string import ascii_lowercase
from typing import Any

import tokenizers
import torch
import transformers

from selfrec.studies.organism.training import small_tokenizer

# Width, the MLP's width, blocks, heads, and heads of keys and values.
SHAPES = {"tiny": (64, 128, 2, 4, 2), "8b": (4096, 14336, 32, 32, 8)}
_CONTEXT = 8192


def tokenizer_of(size: int) -> Any:
    """The organisms' tokenizer, filled up with made-up words."""
    small = small_tokenizer()
    described = json.loads(small.backend_tokenizer.to_str())
    vocabulary = described["model"]["vocab"]
    space = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"  # In a vocabulary of bytes.
    words = (f"{space}zz{''.join(letters)}" for letters in product(ascii_lowercase, repeat=4))
    for word in list(islice(words, max(0, size - len(vocabulary)))):
        vocabulary[word] = len(vocabulary)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(described)),
        eos_token=small.eos_token,
        chat_template=small.chat_template,
    )


@torch.no_grad()
def endless_llama(shape: str, tokenizer: Any, device: str = "cpu", dtype: str = "float32") -> Any:
    """It never writes a control token, so every reply runs to its limit."""
    width, mlp, blocks, heads, key_heads = SHAPES[shape]
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=blocks,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        max_position_embeddings=_CONTEXT,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    with torch.device(device):
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    # The stream's first coordinate stays positive, and the control tokens' logits read it alone.
    network.model.embed_tokens.weight[:, 0] = 0.1
    for block in network.model.layers:
        block.self_attn.o_proj.weight[0] = block.mlp.down_proj.weight[0] = 0
    controls = list(tokenizer.added_tokens_decoder)
    network.lm_head.weight[controls] = 0
    network.lm_head.weight[controls, 0] = -100 * blocks**2
    return network
