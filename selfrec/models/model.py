"""A local model behind a TransformerLens bridge."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch

from selfrec.core.errors import UsageError
from selfrec.core.layers import Layer
from selfrec.models.chat import Chat
from selfrec.models.tuning import float32_head
from selfrec.models.vocabulary import Vocabulary

Hook = Callable[[torch.Tensor], torch.Tensor | None]


class HookedModel:
    """What `selfrec.load_model` returns. Every hook set on `bridge` fires while it plays."""

    def __init__(
        self,
        bridge: Any,
        tokenizer: Any,
        name: str,
        revision: str,
        dtype: str,
        random_weights: bool = False,
    ) -> None:
        self.bridge = bridge
        self.chat = Chat(tokenizer)
        self.name = name
        self.revision = f"{revision}-random" if random_weights else revision
        self.dtype = dtype
        self.layers: list[Layer] = ["embed", *range(len(bridge.blocks))]
        self.context: int = bridge.cfg.n_ctx
        self.device: torch.device = bridge.original_model.get_input_embeddings().weight.device
        generation = getattr(bridge.original_model.generation_config, "eos_token_id", None)
        ends = generation if isinstance(generation, list) else [generation]
        self.end_ids = {i for i in (*ends, tokenizer.eos_token_id) if i is not None}

    def __repr__(self) -> str:
        return f"HookedModel({self.name!r}, {self.dtype}, {self.device})"

    @cached_property
    def vocabulary(self) -> Vocabulary:
        head = self.bridge.unembed.original_component.weight
        return Vocabulary(self.chat, len(head), head.device)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Float32 logits from final hidden states `[row, d_model]`, whatever the model's dtype."""
        with float32_head(self.bridge):
            logits = self.bridge.unembed(hidden[:, None])[:, 0]
        logits = self.bridge.adapter.apply_output_logits_transform(logits)
        if logits.sum().isnan():
            raise self.overflow()
        return logits

    def final_norm(self, stream: torch.Tensor) -> torch.Tensor:
        """What lies between the last block and the unembedding, for `[row, d_model]`."""
        norm = getattr(self.bridge, "ln_final", None)
        if norm is None:
            return stream
        return norm(stream[:, None].to(self.bridge.unembed.original_component.weight))[:, 0]

    def overflow(self) -> UsageError:
        return UsageError(
            f"{self.name} gave values that are not finite in {self.dtype}. "
            "Use --dtype bfloat16 or float32, and check any hooks."
        )

    def require_fit(self, tokens: int) -> None:
        if tokens > self.context:
            raise UsageError(
                f"This needs up to {tokens:,} tokens, but {self.name} reads at most "
                f"{self.context:,}. Use fewer turns or shorter texts, or another model."
            )

    @contextmanager
    def hooks(self, hooks: Iterable[tuple[str, Hook]]) -> Iterator[None]:
        """Set hooks for a while. They run after the user's own, in the order given."""
        with ExitStack() as stack:
            for name, hook in hooks:
                point = self._hook_points.get(name)
                if point is None:
                    raise UsageError(f"{self.name} has no hook point {name!r}.")
                handle = point.register_forward_hook(lambda _m, _i, out, hook=hook: hook(out))
                stack.callback(handle.remove)
            yield

    @cached_property
    def _hook_points(self) -> dict[str, torch.nn.Module]:
        return self.bridge.hook_dict


def residual_hook(layer: Layer) -> str:
    return "blocks.0.hook_in" if layer == "embed" else f"blocks.{layer}.hook_out"
