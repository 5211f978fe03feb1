"""The options of loading and running a model, for every function and command that takes them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from selfrec.core.errors import UsageError
from selfrec.core.recipes import Backend, Quantize
from selfrec.core.spec import INCIDENTAL, IS_FILE, Flag, Spec, unimported

if TYPE_CHECKING:
    from torch.nn import Module
    from transformers import PreTrainedTokenizerBase

    from selfrec.core.requests import Player
    from selfrec.models.model import HookedModel

    ModelLike: TypeAlias = str | Path | HookedModel | Module
    """A name, `name@revision`, a folder, a PEFT adapter, a transformers model or a bridge."""
    PlayerLike: TypeAlias = ModelLike | Player
    """A local model, `openai:NAME` for a hosted one, or `scripted:NAME`."""
    TokenizerLike: TypeAlias = str | Path | PreTrainedTokenizerBase
    """A name, a folder or a loaded tokenizer."""
else:
    _LOADABLE = "str", "Path", "HookedModel", "Module"
    ModelLike = unimported("ModelLike", *_LOADABLE)
    PlayerLike = unimported("PlayerLike", *_LOADABLE, "Player")
    TokenizerLike = unimported("TokenizerLike", "str", "Path", "PreTrainedTokenizerBase")


class DeviceOptions(Spec):
    device: Annotated[str | None, INCIDENTAL] = None
    """`cpu`, `cuda`, `cuda:N`, `mps`, or `auto` to spread a model over all GPUs. By default, CUDA
    if there is one."""


class BatchOptions(Spec):
    batch_size: Annotated[int | None, INCIDENTAL] = None
    """Sequences in one pass. By default, as many as free memory allows."""


class RemoteCodeOptions(Spec):
    trust_remote_code: Annotated[bool, INCIDENTAL] = False
    """Run the Python code that comes with a model."""


class RunningOptions(RemoteCodeOptions, DeviceOptions):
    backend: Annotated[Backend, INCIDENTAL] = "auto"
    """`plain` reads whole sequences, and `fast` keeps a cache. `auto` takes the fast one where it
    agrees with the plain one."""


class ReloadingOptions(RunningOptions):
    """For loading a run's model again."""

    dtype: Annotated[str | None, INCIDENTAL] = None
    """`float32`, `bfloat16` or `float16`. By default, the run's."""


class PrecisionOptions(Spec):
    dtype: str | None = None
    """`float32` (the default), `bfloat16` or `float16`. A loaded model keeps its own."""


class LoadingOptions(RunningOptions, PrecisionOptions):
    """They hold for every local model of a call."""

    quantize: Quantize | None = None
    """`8bit` or `4bit`, through bitsandbytes."""


class ModelParts(Spec):
    """They hold for the one local model that a call names as its `model`."""

    revision: str | None = None
    """A Hub branch, tag or commit of the model."""
    adapter: str | Path | None = None
    """The name or folder of a PEFT adapter to put on the model."""
    tokenizer: TokenizerLike | None = None
    """A tokenizer in place of the model's own."""
    chat_template: Annotated[str | Path | None, IS_FILE] = None
    """A Jinja file, or its text, in place of the model's chat template."""


def _read_fields(items: list[str]) -> dict[str, Any]:
    """A value is JSON, or else a bare word."""
    options: dict[str, Any] = {}
    for item in items:
        name, _, text = item.partition("=")
        model, _, field = name.strip().rpartition(":")
        if not text.strip():
            raise UsageError("`request_options` takes FIELD=VALUE, or FIELD=null to omit one.")
        try:
            value = json.loads(text)
        except ValueError:
            if text.lstrip()[0] in '{["':
                raise UsageError(f"The value of `request_options` {field} is not JSON.") from None
            value = text
        if model and not model.startswith("openai:"):
            raise UsageError("For one model's option, write openai:NAME:FIELD=VALUE.")
        (options.setdefault(model, {}) if model else options)[field] = value
    return options


_FIELDS = Flag("--request-option", "[openai:NAME:]FIELD=VALUE", words=list[str], read=_read_fields)


class EndpointOptions(Spec):
    base_url: Annotated[str | None, INCIDENTAL] = None
    """The endpoint of `openai:` players."""


class HostedOptions(EndpointOptions):
    concurrency: Annotated[int, INCIDENTAL] = 8
    """How many calls to hosted models are made at once."""
    request_options: Annotated[Mapping[str, Any] | None, _FIELDS] = None
    """Fields for the requests to hosted models, such as `top_k`. A null value leaves one out. Under
    the key `openai:NAME` they go to that model alone."""
