"""The model that is taught: a plain transformers network, with a new LoRA on it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from selfrec.core.errors import UsageError
from selfrec.core.material import Materials
from selfrec.core.recipes import Recipe
from selfrec.core.requests import NOT_LOCAL
from selfrec.models.chat.encoding import Chat
from selfrec.models.engine.editing import edit_hooks
from selfrec.models.hooks import Hook, residual_hook
from selfrec.models.loading import Loading, adapters, bridging, files
from selfrec.models.loading.load import is_model
from selfrec.models.tuning import frozen_linears
from selfrec.models.weights import device_of
from selfrec.run import Run
from selfrec.teaching.packing import Tree


@dataclass(frozen=True)
class Base:
    """A model to be taught, before its weights are loaded."""

    recipe: Recipe
    chat: Chat
    load: Callable[[], Any]

    @classmethod
    def find(cls, given: Any, run: Run, loading: Loading) -> "Base":
        """The given model, or else the run's reader."""
        if str(given).startswith(NOT_LOCAL) or not (given is None or is_model(given)):
            name = getattr(given, "name", given)
            raise UsageError(f"Only a local model can be taught, and {name} is not one.")
        if given is None:
            recipe, loading = _reader_of(run, loading)
        elif isinstance(given, str | Path):
            recipe = loading.recipe(given)
        else:
            model = loading.load(given)
            recipe = _without_adapter(model.recipe)
            if model.source:
                model.require_gradients()
                return cls(recipe, model.chat, partial(bridging.copy_of, model.source.network))
            if model.checksum() != model.checksum_at_loading or model.users_hooks():
                raise UsageError(
                    f"{model.name} has been changed in memory. Give the transformers model itself."
                )
            loading = replace(loading, device=str(model.device), dtype=model.dtype)
            return cls(recipe, model.chat, partial(loading.network, recipe))
        chat = Chat(loading.tokenizer(_without_adapter(recipe)), recipe.chat_template)
        return cls(recipe, chat, partial(loading.network, recipe))


def _reader_of(run: Run, loading: Loading) -> tuple[Recipe, Loading]:
    seated = (run.manifest.models.get(seat) for seat in run.game.viewers())
    if not (record := run.manifest.reader_model or next(filter(None, seated), None)):
        raise UsageError(
            f"No local model played or read {run.path}, and only a local one can be taught. Name "
            "one as `model`."
        )
    if record.edited or record.hooks:
        raise UsageError(f"The reader of {run.path} was changed in memory. Pass it as `model`.")
    return loading.found_again(record.recipe), replace(
        loading, dtype=loading.dtype or record.precision
    )


def _without_adapter(recipe: Recipe) -> Recipe:
    if recipe.adapter or recipe.random_weights:
        has = "an adapter already" if recipe.adapter else "random weights"
        raise UsageError(
            f"This model has {has}, so a new adapter would have no base to load on. Give a model "
            "without as `model`."
        )
    return recipe


@contextmanager
def enrolled(base: Base, rank: int, seed: int, material: Materials) -> Iterator["Student"]:
    """A copy shares its weights with the user's model, and PEFT freezes them meanwhile."""
    import peft

    network = base.load()
    was_trainable = {weight: weight.requires_grad for weight in network.parameters()}
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        fan_in_fan_out=any(type(part).__name__ == "Conv1D" for part in network.modules()),
    )
    adapters.note_taught(config, material)
    try:
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            adapted = peft.get_peft_model(network, config).eval()
        with frozen_linears(adapted):
            yield Student(base, adapted)
    finally:
        for weight, flag in was_trainable.items():
            weight.requires_grad_(flag)


class Student:
    def __init__(self, base: Base, adapted: Any) -> None:
        self.base, self.adapted, self.network = base, adapted, adapted.get_base_model()
        self.weights = {name: w for name, w in adapted.named_parameters() if w.requires_grad}
        self.config = config = self.network.config.get_text_config()
        self.embedder = self.network.get_input_embeddings()
        # PyTorch's fused attention is faster, but cannot cap the scores.
        if self.network._supports_sdpa and not getattr(config, "attn_logit_softcapping", None):
            self.network.set_attn_implementation("sdpa")

    @property
    def context(self) -> float:
        return getattr(self.config, "max_position_embeddings", None) or math.inf

    @torch.no_grad()
    def longest_in_a_tree(self, tree: Tree) -> float:
        """The longest example that may share a pass. A tree's mask knows no sliding window.

        Recurrent layers ignore the mask, so the last example is also read alone, and compared.
        """
        limits = ("sliding_window", "window_size", "attention_chunk_size")
        window = min(getattr(self.config, name, None) or math.inf for name in limits)
        tree = Tree(example for example in tree.examples if len(example.ids) <= window)
        if not tree:
            return 0
        try:
            shared = self.log_probs(tree)[-1]
        except (RuntimeError, ValueError, IndexError):  # It takes no mask of this shape.
            return 0
        tolerance = 1e-3 if self.embedder.weight.dtype == torch.float32 else 0.1
        alone = self.log_probs(Tree(tree.examples[-1:]))[0]
        return window if abs(shared - alone) <= tolerance else 0

    def log_probs(self, tree: Tree) -> Tensor:
        """Of each example's option, over the whole vocabulary."""
        nodes, tokens, examples = (list(column) for column in zip(*tree.targets, strict=True))
        inputs = {}
        if tree.branches:
            inputs["attention_mask"] = tree.mask(self.embedder.weight.dtype)
            inputs["position_ids"] = torch.tensor([tree.positions])
        with self._editing(tree):
            each = self.distributions(tree.ids, nodes, **inputs)[range(len(nodes)), tokens].cpu()
        return torch.zeros(len(tree.examples)).index_add(0, torch.tensor(examples), each)

    def distributions(self, ids: Sequence[int], at: Sequence[int], **inputs: Tensor) -> Tensor:
        """Log-probabilities `[position, vocabulary]`. Only these positions are unembedded."""
        device, head = device_of(self.embedder), self.network.get_output_embeddings()
        inputs = {
            name: x.to(device) for name, x in {"input_ids": torch.tensor([ids]), **inputs}.items()
        }
        with head.register_forward_pre_hook(lambda _, given: given[0][:, list(at)]):
            return self.network(**inputs, use_cache=False).logits[0].float().log_softmax(-1)

    def drift(self, ids: Sequence[int], at: Sequence[int]) -> Tensor:
        """The KL divergence of the next token from the base's, in nats, at each position."""
        with torch.no_grad(), self.adapted.disable_adapter():
            base = self.distributions(ids, at)
        return (base.exp() * (base - self.distributions(ids, at))).sum(-1).cpu()

    def save(self, folder: Path) -> None:
        """As PEFT saves an adapter, with the base's exact revision and any tokenizer of its own."""
        recipe, config = self.base.recipe, self.adapted.active_peft_config
        weights = recipe.weights
        # A name would load other weights than those that were taught.
        config.base_model_name_or_path = "" if weights.in_memory else weights.name
        config.revision = None if weights.in_memory else files.hub_options(weights).get("revision")
        config.target_modules = sorted(config.target_modules)
        with files.saving_into(folder) as draft:
            self.adapted.save_pretrained(draft, save_embedding_layers=False)
            (draft / "README.md").unlink(missing_ok=True)  # PEFT's model card is all blanks.
            if recipe.tokenizer or recipe.chat_template:
                self.base.chat.tokenizer.save_pretrained(draft)
            if recipe.chat_template:
                (draft / "chat_template.jinja").write_text(recipe.chat_template, encoding="utf-8")

    @contextmanager
    def _editing(self, tree: Tree) -> Iterator[None]:
        """Apply the transcripts' own edits, which must be in the residual stream."""
        hooks = dict(edit_hooks([tree.edits], ()))
        with ExitStack() as stack:
            for layer, block in enumerate(self._blocks() if hooks else ()):
                if layer == 0 and (hook := hooks.pop(residual_hook("embed"), None)):
                    stack.enter_context(block.register_forward_pre_hook(partial(_before, hook)))
                if hook := hooks.pop(residual_hook(layer), None):
                    stack.enter_context(block.register_forward_hook(partial(_after, hook)))
            if hooks:
                raise UsageError(
                    f"These games edit {min(hooks)}. Teaching applies edits only to the residual "
                    "stream, at layers that this model has."
                )
            yield

    def _blocks(self) -> torch.nn.ModuleList:
        stacks = (x for x in self.network.get_decoder().modules() if type(x) is torch.nn.ModuleList)
        return next(stack for stack in stacks if len(stack) == self.config.num_hidden_layers)


def _before(hook: Hook, _block: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return hook(inputs[0]), *inputs[1:]


def _after(hook: Hook, block: Any, _inputs: Any, output: Any) -> Any:
    return _before(hook, block, output) if isinstance(output, tuple) else hook(output)
