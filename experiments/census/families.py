"""Which families there are, and a tiny random model of each."""

import dataclasses
import tomllib
from pathlib import Path
from typing import Any

import torch
import transformers
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformers.models.auto import modeling_auto

from selfrec.studies.organism.training import small_tokenizer

_SIZES = tomllib.loads(Path(__file__).with_name("sizes.toml").read_text())
_ARCHITECTURES = {
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}


def families() -> list[str]:
    """Every decoder that transformers ships and TransformerLens supports, and our variants."""
    kinds: dict[str, str] = {}
    for kind, architecture in _ARCHITECTURES.items():
        if architecture in SUPPORTED_ARCHITECTURES:
            config = getattr(transformers, architecture).config_class
            if config.model_type == kind and not config.is_encoder_decoder:
                kinds[kind] = architecture
    return sorted({*kinds, *_SIZES["families"]})


def build(family: str, folder: Path) -> Path:
    own = dict(_SIZES["families"].get(family, {}))
    kind, tokenizer = own.pop("model_type", family), small_tokenizer()
    # The last rows stand for images and sounds.
    words = {"vocab_size": len(tokenizer) + 8, "eos_token_id": tokenizer.eos_token_id}
    config = _shrunk(type(transformers.AutoConfig.for_model(kind)), own, words)
    torch.manual_seed(0)
    network = getattr(transformers, _ARCHITECTURES[kind])(config)
    _roughen(network)
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def architecture_of(folder: Path) -> Any:
    return getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])


def _shrunk(kind: Any, own: dict[str, Any], words: dict[str, int]) -> Any:
    default, sizes = kind(), _SIZES["everywhere"] | words
    sizes["vocab_size_per_layer_input"] = words["vocab_size"]
    settings = {}
    for name in (field.name for field in dataclasses.fields(kind)):
        if name in kind.sub_configs and (part := getattr(default, name)):
            settings[name] = _shrunk(type(part), own.get(name, {}), words).to_dict()
        elif name in sizes:
            settings[name] = sizes[name]
        elif name.endswith(("_token_id", "_token_index")):
            settings[name] = words["vocab_size"] - 1
    return kind(**{**settings, **{k: v for k, v in own.items() if k not in kind.sub_configs}})


@torch.no_grad()
def _roughen(network: Any) -> None:
    """As initialised, attention is flat and biases are zero, which would hide most faults."""
    for weight in network.parameters():
        weight += torch.randn_like(weight) * 0.15
