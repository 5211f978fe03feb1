"""A local model behind a TransformerLens bridge."""

import copy
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any

import torch

from selfrec.core.arguments import checked
from selfrec.core.errors import UsageError
from selfrec.core.layers import Layer
from selfrec.core.recipes import Backend, Files, ModelRecord, Recipe
from selfrec.core.seeds import digest
from selfrec.models.backends.plain import PlainBackend, Row
from selfrec.models.backends.tuning import float32_head
from selfrec.models.chat.encoding import Chat
from selfrec.models.chat.vocabulary import Vocabulary
from selfrec.models.hooks import Hooks, hooked
from selfrec.models.support import Support
from selfrec.models.users_hooks import UsersHook, attached, hooked_modules, suspended
from selfrec.models.weights import checksum, device_of

# Runs store a model's log-probabilities of this, so it must never change.
_TRIAL_TEXT = "Is this the same model, read in pieces, as when it is read whole? Source 1: yes"
_TRIAL_TOKENS = 24
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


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
        *,
        recipe: Recipe | None = None,
        backend: Backend = "auto",
    ) -> None:
        weights = Files(name=name, revision=revision)
        self.recipe = recipe or Recipe(weights=weights, random_weights=random_weights)
        self.bridge = bridge
        """TransformerLens's `TransformerBridge`."""
        self.backend = backend
        self.chat = Chat(tokenizer, self.recipe.chat_template)
        self.name, self.revision, self.dtype = name, self.recipe.revision, dtype
        self.layers: list[Layer] = ["embed", *range(len(bridge.blocks))]
        self.context: int = bridge.cfg.n_ctx
        network = bridge.original_model
        self.config = network.config.get_text_config()
        self.embedder = network.get_input_embeddings()
        self.embedding = self.embedder.weight
        generation = getattr(network.generation_config, "eos_token_id", None)
        ends = generation if isinstance(generation, list) else [generation]
        self.end_ids = {i for i in (*ends, tokenizer.eos_token_id) if i is not None}
        self.trial_ids = trial_ids(tokenizer)
        self.support = Support(self)
        self.checksum_at_loading: str | None = None
        """Known only if the weights came straight from their files."""
        self.source: Any = None
        """The user's own model, if this one runs a twin of it."""

    def __repr__(self) -> str:
        return f"HookedModel({self.name!r}, {self.dtype}, {self.device})"

    @checked
    def on(self, backend: Backend) -> "HookedModel":
        """The same model, with its weights and hooks, on another back end.

        Args:
            backend: `auto`, `fast` or `plain`, as for `load_model`.
        """
        other = copy.copy(self)
        other.backend = backend
        return other

    @property
    def device(self) -> torch.device:
        return device_of(self.embedder)

    @property
    def precision(self) -> str:
        """The dtype whose rounding its results have. Quantised kernels may round their inputs."""
        network = self.bridge.original_model
        rounds = getattr(network, "is_quantized", False) and not getattr(
            network, "is_loaded_in_8bit", False
        )
        return "bfloat16" if rounds else self.dtype

    @property
    def has_experts(self) -> bool:
        return any(getattr(self.config, count, None) for count in _EXPERT_COUNTS)

    @property
    def modules(self) -> dict[str, torch.nn.Module]:
        """By name: the bridge's, and those of the network that it leaves unwrapped."""
        named = {part: name for name, part in self.bridge.original_model.named_modules()}
        named |= {part: name for name, part in self.bridge.named_modules()}
        return {name or type(part).__name__: part for part, name in named.items()}

    @cached_property
    def vocabulary(self) -> Vocabulary:
        head = self.bridge.unembed.original_component
        return Vocabulary(self.chat, head.out_features, device_of(head))

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Float32 logits from final hidden states `[row, d_model]`, whatever the model's dtype."""
        with float32_head(self.bridge):
            logits = self.bridge.unembed(hidden[:, None])[:, 0].float()
        logits = self.bridge.adapter.apply_output_logits_transform(logits)
        if logits.sum().isnan():
            raise self.overflow()
        return logits

    def final_norm(self, stream: torch.Tensor) -> torch.Tensor:
        """What lies between the last block and the unembedding, for `[row, d_model]`."""
        norm = getattr(self.bridge, "ln_final", None)
        if norm is None:
            return stream
        device = device_of(self.bridge.unembed.original_component)
        return norm(stream[:, None].to(device, self.embedding.dtype))[:, 0]

    def overflow(self) -> UsageError:
        return UsageError(
            f"{self.name} gave values that are not finite in {self.dtype}. "
            "Use `dtype='bfloat16'` or float32, and check any hooks."
        )

    def require_fit(self, tokens: int) -> None:
        if tokens > self.context:
            raise UsageError(
                f"This needs up to {tokens:,} tokens, but {self.name} reads at most "
                f"{self.context:,}. Use fewer turns or shorter texts, or another model."
            )

    def require_gradients(self, otherwise: str = "") -> None:
        if self.embedding.is_inference():
            raise UsageError(
                f"{self.name} was loaded under torch.inference_mode, so it has no gradients. Load "
                f"it outside{otherwise}."
            )

    def require_known(self, token: int) -> None:
        if token >= len(self.embedding):
            raise UsageError(
                f"The token {self.chat.decode([token])!r} has the id {token:,}, but {self.name} "
                f"has embeddings for {len(self.embedding):,} tokens only. Use the model's own "
                "tokenizer, or resize its embeddings."
            )

    def hooks(
        self, hooks: Iterable[UsersHook] = (), *, fwd_hooks: Iterable[UsersHook] = ()
    ) -> AbstractContextManager[None]:
        """Set hooks for the length of a `with` block. They act in play and in every analysis.

        Meanwhile the model reads whole sequences, on the plain back end.

        Args:
            hooks: Pairs of a place and a function, which run in this order. The place is a hook
                point's name, or a filter that takes a name. A function `hook(tensor, hook)` gets
                what TransformerLens gives it. A function of the tensor alone gets it before
                TransformerLens splits it into heads. Either may return a new tensor.
            fwd_hooks: The same, under TransformerLens's name for them.
        """
        return attached(self.bridge, self.name, [*hooks, *fwd_hooks])

    def our_hooks(self, hooks: Hooks) -> AbstractContextManager[None]:
        """For one pass of ours. They get TransformerLens's shapes, after the user's hooks."""
        return hooked([(self._hook_point(name), hook) for name, hook in hooks])

    def without_users_hooks(self) -> AbstractContextManager[None]:
        return suspended(self.modules)

    def has_hook(self, name: str) -> bool:
        return name in self._hook_points

    def users_hooks(self) -> list[str]:
        """Where hooks are set at the moment."""
        return hooked_modules(self.modules)

    def checksum(self) -> str:
        """Of the weights as they are now."""
        return checksum(self._weights())

    @torch.no_grad()
    def record(self) -> ModelRecord:
        """The model as it is now, for a run to know it by."""
        ids, now, then = self.trial_ids, self.checksum(), self.checksum_at_loading
        hidden = self._read_trial()[0, :-1]
        return ModelRecord(
            recipe=self.recipe,
            precision=self.precision,
            hooks=self.users_hooks(),
            layout=digest(sorted(f"{w.dtype} {list(w.shape)}" for w in self._weights())),
            checksum=now,
            edited=None if then is None else now != then,
            log_probs=self.logits(hidden).log_softmax(-1)[range(len(hidden)), ids[1:]].tolist(),
            organism=getattr(self.bridge.original_model.config, "selfrec_organism", None),
        )

    def _read_trial(self) -> torch.Tensor:
        read = partial(PlainBackend(self).forward, [Row((), self.trial_ids, ())])
        try:
            return read()
        except (IndexError, RuntimeError):
            # A hook may name a position beyond so short a text. Any other fault comes again.
            with self.without_users_hooks():
                return read()

    def _weights(self) -> Iterable[torch.Tensor]:
        parts = self.modules.values()
        return {id(weight): weight for part in parts for weight in part.parameters(False)}.values()

    def _hook_point(self, name: str) -> torch.nn.Module:
        if not self.has_hook(name):
            raise UsageError(f"{self.name} has no hook point {name!r}.")
        return self._hook_points[name]

    @cached_property
    def _hook_points(self) -> dict[str, torch.nn.Module]:
        return self.bridge.hook_dict


def trial_ids(tokenizer: Any) -> list[int]:
    return tokenizer.backend_tokenizer.encode(_TRIAL_TEXT, add_special_tokens=False).ids[
        :_TRIAL_TOKENS
    ]
