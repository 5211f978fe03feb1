"""PEFT adapters, such as a LoRA."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from selfrec.core.errors import UsageError
from selfrec.core.recipes import Files
from selfrec.core.seeds import digest
from selfrec.models.loading.files import adapter_shapes, hub_options
from selfrec.models.loading.networks import require_extra
from selfrec.models.weights import checksum

# Where an adapter's file holds the whole of the embeddings, or of the head.
_EMBEDDINGS = r"\.{}(\.base_layer|\.modules_to_save)?\.weight$"
_TAUGHT = "selfrec_taught"
_SWITCHES = ("disable_adapters", "active_adapters", "merged_adapters", "scaling")


def base_of(adapter: Files) -> tuple[str, str | None]:
    """The name and revision of the model that the adapter was trained on."""
    config = _config(adapter)
    if not config.base_model_name_or_path:
        raise UsageError(
            f"{adapter.name} names no base model. Give the base as `model`, and this as `adapter`."
        )
    return config.base_model_name_or_path, config.revision


def attach(network: Any, adapter: Files, tokens: int) -> Any:
    """Put an adapter on. `tokens` is the size of the tokenizer saved with it, or 0."""
    config = _config(adapter)
    import peft

    _resize_embeddings(network, adapter, tokens)
    # PEFT only warns of missing or unexpected weights, so we make that warning an error.
    misfit = f".*(missing adapter keys|unexpected adapter keys.*{config.peft_type.lower()}_)"
    try:
        with warnings.catch_warnings():
            # Harmless: embeddings that were saved twice, or an adapter in its base's folder.
            warnings.filterwarnings("ignore", "Found unexpected|Already found|.*a second time")
            warnings.filterwarnings("error", misfit)
            adapted = peft.PeftModel.from_pretrained(
                network, adapter.name, config=config, **hub_options(adapter)
            )
    except (UserWarning, RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UsageError(f"The adapter {adapter.name} does not fit this model: {cause}") from None
    return adapted.eval()


def unwrap(model: Any) -> Any:
    """The transformers network inside, with its adapter's layers in place."""
    if not hasattr(model, "get_base_model"):
        return model
    for config in model.peft_config.values():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise UsageError(
                f"This {config.peft_type.value} adapter adds tokens or depends on them, which is "
                "not supported. Use one that changes weights, such as a plain LoRA."
            )
    return model.get_base_model()


def adapted_layers(network: Any) -> list[Any]:
    """The layers whose adapter is switched on and not merged."""
    return [
        part
        for part in network.modules()
        if hasattr(type(part), "get_base_layer") and not part.disable_adapters and not part.merged
    ]


def own_weights(network: Any) -> list[torch.Tensor]:
    """The weights of all its adapters, whether on or off."""
    named = (each for part in _peft_layers(network) for each in part.named_parameters())
    own = (w for name, w in named if "base_layer" not in name and "original_module" not in name)
    return list(dict.fromkeys(own))


def switches(network: Any) -> list[str]:
    """Which adapters are on, merged or scaled, in each layer."""
    return [repr([getattr(p, name, None) for name in _SWITCHES]) for p in _peft_layers(network)]


def unmerge_disabled(network: Any) -> None:
    """PEFT unmerges at the next pass. Our copy shares the weights, and would do it again."""
    for layer in _peft_layers(network):
        if layer.disable_adapters and getattr(layer, "merged", False):
            layer.unmerge()


def in_memory(network: Any) -> Files | None:
    """The adapter of a model that the user loaded, if it has one that is switched on."""
    if not (layers := adapted_layers(network)):
        return None
    revision = digest([checksum(own_weights(network)), layers[0].active_adapters])
    return Files(name=", ".join(layers[0].active_adapters), revision=revision, in_memory=True)


def note_taught(config: Any, material: Sequence[object]) -> None:
    """Record what an adapter is taught in its config, so that it is known however it is loaded.

    PEFT drops fields that it does not know. It keeps this one, and reads it only for an adapter
    that has no `task_type`.
    """
    config.auto_mapping = {_TAUGHT: material}


def taught(network: Any) -> list[list[list[str]]]:
    """The material of each game that `selfrec.teach` taught to any of its adapters.

    PEFT's `merge_and_unload` leaves no trace of an adapter, so the user moves the record into the
    model's own config.
    """
    adapters = getattr(network, "peft_config", {}).values()
    records = [vars(network.config), *(config.auto_mapping or {} for config in adapters)]
    return [game for record in records for game in record.get(_TAUGHT, ())]


def merge(network: Any) -> None:
    """Merge the adapter into copies of the weights, since the user's model may share them."""
    if getattr(network, "is_quantized", False):
        raise UsageError(
            "TransformerLens reads this architecture's weights past the adapter, and quantised "
            "weights cannot take it in. Leave out `quantize`, or merge the adapter first."
        )
    for layer in adapted_layers(network):
        base = layer.get_base_layer()
        for name, weight in list(base.named_parameters(recurse=False)):
            setattr(base, name, torch.nn.Parameter(weight.detach().clone()))
        layer.merge()
    for name, part in list(network.named_modules()):
        if hasattr(type(part), "get_base_layer"):
            network.set_submodule(name, part.get_base_layer())


def _peft_layers(network: Any) -> list[Any]:
    return [part for part in network.modules() if hasattr(type(part), "adapter_layer_names")]


def _resize_embeddings(network: Any, adapter: Files, tokens: int) -> None:
    """Match the vocabulary that the adapter was trained with, as after adding a pad token."""
    table = network.get_input_embeddings()
    ends = table, network.get_output_embeddings()
    names = [name.rpartition(".")[2] for name, part in network.named_modules() if part in ends]
    pattern = _EMBEDDINGS.format(f"({'|'.join(names)})")
    saved = [shape[0] for key, shape in adapter_shapes(adapter).items() if re.search(pattern, key)]
    rows = saved[0] if saved else max(tokens, len(table.weight))
    if rows != len(table.weight):
        with torch.random.fork_rng():  # Rows that were not saved are random, but always the same.
            torch.manual_seed(0)
            network.resize_token_embeddings(rows, mean_resizing=not saved)


def _config(adapter: Files) -> Any:
    require_extra("peft", "An adapter")
    import peft

    return peft.PeftConfig.from_pretrained(adapter.name, **hub_options(adapter))
