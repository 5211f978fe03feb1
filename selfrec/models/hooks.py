"""The names of hook points, and setting, finding and suspending the user's own hooks."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from selfrec.core.errors import UsageError
from selfrec.core.layers import Layer

Hook = Callable[[Tensor], Tensor | None]
Hooks = Iterable[tuple[str, Hook]]
UsersHook = tuple[str | Callable[[str], bool], Callable[..., Tensor | None]]
"""A hook point's name or a filter of names, and `hook(tensor, hook)` or `hook(tensor)`."""

_IN_BLOCK = {
    "residual": "hook_out",
    "attention": "hook_attn_out",
    "mlp": "hook_mlp_out",
    "head": "attn.hook_z",
    "q": "attn.hook_q",
    "k": "attn.hook_k",
    "v": "attn.hook_v",
    "scores": "attn.hook_attn_scores",
    "pattern": "attn.hook_pattern",
    "edited pattern": "attn.hook_pattern",
}
# Hooks that these libraries set are part of the model, and do not count as the user's.
_LIBRARIES = (
    "transformer_lens.model_bridge",
    "transformer_lens.hook_points",
    "transformers.",
    "accelerate.",
    "peft.",
    "bitsandbytes.",
)


def hook_name(component: str, layer: Layer) -> str:
    return "blocks.0.hook_in" if layer == "embed" else f"blocks.{layer}.{_IN_BLOCK[component]}"


def residual_hook(layer: Layer) -> str:
    return hook_name("residual", layer)


@contextmanager
def attached(bridge: Any, model_name: str, hooks: Iterable[UsersHook]) -> Iterator[None]:
    """Set the user's hooks with TransformerLens's `hooks`, so names and shapes are its own."""
    points = bridge.hook_dict
    with ExitStack() as stack:
        for where, function in hooks:
            matches = where if callable(where) else partial(str.__eq__, where)
            if not (matched := {points[name] for name in points if matches(name)}):
                what = "that the filter accepts" if callable(where) else repr(where)
                raise UsageError(f"{model_name} has no hook point {what}. See `bridge.hook_dict`.")
            is_bare = not _takes_hook_point(function)
            try:
                # Some hook points fire only when they know of a hook, so register a dummy too.
                stack.enter_context(bridge.hooks([(where, _ignore if is_bare else function)]))
            except ValueError as error:
                raise UsageError(f"{error} That is a method of `model.bridge`.") from None
            for point in matched if is_bare else ():
                stack.enter_context(point.register_forward_hook(partial(_bare, function)))
        yield


def hooked_modules(modules: Mapping[str, Any]) -> list[str]:
    """The names of the modules that have a hook of the user's."""
    return list(dict.fromkeys(name for name, _, _ in _find(modules)))


def hook_keys(modules: Mapping[str, Any]) -> list[int]:
    """An id for each of the user's hooks on these modules. Global hooks are left out."""
    return [key for name, _, key in _find(modules) if name in modules]


@contextmanager
def suspended(modules: Mapping[str, Any]) -> Iterator[None]:
    """Remove the user's hooks for a `with` block, and restore them in their old order."""
    with ExitStack() as stack:
        for _, table, key in list(_find(modules)):
            stack.callback(_restore, table, dict(table))
            del table[key]
        yield


def _find(modules: Mapping[str, Any]) -> Iterator[tuple[str, dict[int, Any], int]]:
    """For each of the user's hooks: its module's name, the dict that holds it, and its key."""
    everywhere = torch.nn.modules.module
    tables = {
        "every module": [everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]
    }
    for name, module in modules.items():
        tables[name] = [module._forward_hooks, module._forward_pre_hooks]
        for handle in vars(module).get("fwd_hooks", ()):
            # TransformerLens wraps each hook in a function of its own, which hides who wrote it.
            is_own = handle.is_permanent and _is_from_library(handle.user_hook)
            if not is_own and handle.hook.id in module._forward_hooks:
                yield name, module._forward_hooks, handle.hook.id
    for name, kinds in tables.items():
        for table in kinds:
            yield from ((name, table, key) for key in table if not _is_from_library(table[key]))


def _is_from_library(hook: Any) -> bool:
    function = hook.func if isinstance(hook, partial) else hook
    return str(getattr(function, "__module__", "")).startswith(_LIBRARIES)


def _takes_hook_point(function: Callable[..., Any]) -> bool:
    """Whether it takes the hook point, which TransformerLens passes by the name `hook`."""
    called = function.forward if isinstance(function, torch.nn.Module) else function
    try:
        signature = inspect.signature(called)
    except (TypeError, ValueError):  # A built-in, such as torch.relu.
        return False
    if "hook" in signature.parameters:
        return True
    try:
        signature.bind(None)
    except TypeError:
        raise UsageError(
            f"A hook takes (tensor, hook), or the tensor alone, but this one takes {signature}."
        ) from None
    return False


def _bare(function: Callable[[Tensor], Any], _module: Any, _inputs: Any, output: Tensor) -> Any:
    return function(output)


def _ignore(tensor: Tensor, hook: Any) -> None:
    return None


def _restore(table: dict[int, Any], before: dict[int, Any]) -> None:
    table.clear()
    table.update(before)
