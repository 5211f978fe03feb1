"""Finding a model, fingerprinting it and putting it behind a TransformerLens bridge."""

from pathlib import Path
from typing import Any

import torch
import xxhash
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError

from selfrec.core.errors import UsageError
from selfrec.models.engine import check_cache
from selfrec.models.model import HookedModel

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_MODEL_FILES = ("*.safetensors", "*.json", "*.jinja", "*.model", "merges.txt")


def load_model(
    name: str | Path,
    *,
    device: str | None = None,
    dtype: str = "float32",
    revision: str | None = None,
    random_weights: bool = False,
    trust_remote_code: bool = False,
) -> HookedModel:
    """Load a causal language model from the Hugging Face Hub or a folder.

    `device` defaults to CUDA if there is one, else the CPU; `mps` is used only when named, and
    `auto` spreads the model over all GPUs. `random_weights` gives the same architecture and
    tokenizer, untrained. Weights are read from safetensors files only.
    """
    if dtype not in DTYPES:
        raise UsageError(f"There is no dtype {dtype!r}. Choose from: {', '.join(DTYPES)}.")
    device = usable_device(device)
    local = Path(name).expanduser().is_dir()
    folder = Path(name).expanduser().resolve() if local else _download(str(name), revision)
    if not (folder / "config.json").exists():
        raise UsageError(f"{name} has no config.json, so it is not a model's folder.")
    name, revision = (str(folder), _fingerprint(folder)) if local else (str(name), folder.name)

    # Imported late: they take seconds, and a mistyped name should not wait for them.
    import transformers
    from transformer_lens.model_bridge import TransformerBridge

    transformers.logging.disable_progress_bar()
    trust = {"trust_remote_code": trust_remote_code}
    source = name if trust_remote_code else folder  # The download above fetches no code.
    try:
        config = transformers.AutoConfig.from_pretrained(source, **trust)
        _refuse_recurrent(name, config)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, **trust)
        if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer.tokenize("A word"):
            raise ValueError("it has no tokenizer that gives offsets. It needs a tokenizer.json.")
        builder = transformers.AutoModelForCausalLM
        options = {"dtype": DTYPES[dtype], "attn_implementation": "eager", **trust}
        if random_weights:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                network = builder.from_config(config, **options)
            network.to("cuda" if device == "auto" else device)
        else:
            network, loaded = builder.from_pretrained(
                source, use_safetensors=True, device_map=device, output_loading_info=True, **options
            )
            if missing := loaded["missing_keys"]:  # transformers would fill them in at random.
                raise ValueError(f"its files lack {len(missing)} weights, such as {min(missing)}.")
        bridge = TransformerBridge.boot_transformers(
            str(source),
            hf_model=network.eval(),
            # The bridge edits its tokenizer's special tokens, so it gets a copy of its own.
            tokenizer=transformers.AutoTokenizer.from_pretrained(source, **trust),
            **trust,
        )
    except UsageError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UsageError(f"Cannot load {name} as a causal language model: {cause}") from error
    model = HookedModel(bridge.eval(), tokenizer, name, revision, dtype, random_weights)
    check_cache(model)
    return model


def usable_device(device: str | None) -> str:
    if device is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.zeros(1, device="cuda" if device == "auto" else device)
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"The device {device!r} cannot be used here: {cause}") from None
    return device


def _download(name: str, revision: str | None) -> Path:
    try:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=list(_MODEL_FILES),
                ignore_patterns=["*/*", "consolidated*"],
            )
        )
    except (OSError, HFValidationError) as error:
        raise UsageError(
            f"The model {name!r} is neither a folder nor a model that the Hugging Face Hub would "
            "give us. Check the name and the network; a gated model needs `hf auth login`."
        ) from error


def _fingerprint(folder: Path) -> str:
    fingerprint = xxhash.xxh3_128()
    for path in sorted(path for pattern in _MODEL_FILES for path in folder.glob(pattern)):
        with path.open("rb") as file:
            while block := file.read(2**24):
                fingerprint.update(block)
    return fingerprint.hexdigest()


def _refuse_recurrent(name: str, config: Any) -> None:
    text = config.get_text_config()
    kinds = set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS
    if kinds or not getattr(text, "num_attention_heads", None):
        raise UsageError(
            f"{name} ({config.model_type}) keeps a recurrent state, which cannot be rewound for "
            "side branches. Use a model whose layers are all attention layers."
        )
