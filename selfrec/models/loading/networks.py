"""Loading a network and its tokenizer with transformers, and refusing incomplete files."""

import re
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from selfrec.core.errors import UsageError
from selfrec.core.recipes import Files, Recipe
from selfrec.models.loading import quantised
from selfrec.models.loading.files import adapter_shapes, hub_options

# From the names in a multimodal checkpoint to those of its text side alone.
_TEXT_SIDE = {r"^language_model\.": "", r"^model\.language_model\.": "model."}


def load_network(recipe: Recipe, device: str, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    name, options = recipe.weights.name, hub_options(recipe.weights)
    config = transformers.AutoConfig.from_pretrained(
        name, trust_remote_code=trust_remote_code, **options
    )
    builder = _builder(name, config)
    running = {"dtype": dtype, "attn_implementation": "eager"}
    if recipe.random_weights:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            network = builder.from_config(config, trust_remote_code=trust_remote_code, **running)
        return network.to("cuda" if device == "auto" else device).eval()

    method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    # transformers would load the bare numbers of a method that it does not know.
    if method and method not in (*AUTO_QUANTIZER_MAPPING, "bitsandbytes"):
        raise UsageError(f"{name} is quantised with {method}, which transformers cannot read.")
    if recipe.quantize and method:
        raise UsageError(f"{name} is quantised already, with {method}. Leave out `quantize`.")
    if recipe.quantize or method == "bitsandbytes":
        require_extra("bitsandbytes", "A model in 8 or 4 bits")
    if recipe.quantize:
        running["quantization_config"] = quantised.config_of(recipe.quantize, dtype)
    if recipe.adapter and _is_for_text_side(recipe.adapter, config):
        text = config.get_text_config()
        if method:
            text.quantization_config = config.quantization_config
        builder = transformers.AutoModelForCausalLM
        running |= {"config": text, "key_mapping": _TEXT_SIDE}
    try:
        network, report = builder.from_pretrained(
            name,
            use_safetensors=True,
            device_map=device,
            trust_remote_code=trust_remote_code,
            # So that the report names them. They are refused below.
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
            **running,
        )
    except (ImportError, RuntimeError, ValueError) as error:
        if not method:
            raise
        raise UsageError(
            f"{name} is quantised with {method}, which cannot be loaded here: "
            f"{' '.join(str(error).split())[:300]} Or load its unquantised original, with "
            "`quantize` if memory is short."
        ) from error
    _require_whole(network, report)
    return network.eval()


def load_tokenizer(files: Files, trust_remote_code: bool) -> Any:
    return transformers.AutoTokenizer.from_pretrained(
        files.name, trust_remote_code=trust_remote_code, **hub_options(files)
    )


def require_extra(package: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise UsageError(f"{purpose} needs the `{package}` extra: pip install {package}")


def _builder(name: str, config: Any) -> Any:
    """The auto class that loads it. A multimodal checkpoint is loaded whole, and given text."""
    if getattr(config, "is_encoder_decoder", False):
        raise UsageError(f"{name} ({config.model_type}) is an encoder-decoder, not a causal model.")
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _is_for_text_side(adapter: Files, config: Any) -> bool:
    """Whether it was trained on a multimodal checkpoint that was loaded as a text model."""
    text = config.get_text_config()
    can_be_alone = text is not config and type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    keys = adapter_shapes(adapter)
    return can_be_alone and any(key.startswith("base_model.model.model.layers.") for key in keys)


def _require_whole(network: Any, report: dict[str, Any]) -> None:
    """transformers fills in at random what is missing, and drops what is left over."""
    if mismatched := report["mismatched_keys"]:
        key, saved, expected = min(mismatched)
        raise ValueError(
            f"its config.json disagrees with its weights: {key} is {list(saved)}, and the config "
            f"makes it {list(expected)}. Use the config that they were saved with."
        )
    if missing := report["missing_keys"]:
        raise ValueError(f"its files lack {len(missing)} weights, such as {min(missing)}.")
    # Other leftovers, such as the value head of a training run, are no part of the model.
    kinds = {_unnumbered(key) for key, _ in network.named_parameters()}
    # Anything beside a linear layer's weight, such as a bias or a scale, changes what it computes.
    linears = {name for name, part in network.named_modules() if isinstance(part, torch.nn.Linear)}
    if unused := [
        key
        for key in report["unexpected_keys"]
        if _unnumbered(key) in kinds or key.rpartition(".")[0] in linears
    ]:
        raise ValueError(
            f"its config.json disagrees with its weights: it has no place for {len(unused)} of "
            f"them, such as {min(unused)}. Use the config that they were saved with."
        )


def _unnumbered(key: str) -> str:
    return re.sub(r"\.\d+\.", ".", key)
