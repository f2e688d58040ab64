"""Finds the hooks that users have put on a model, and notices when one needs the logits."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

# Their hooks move, gather and record tensors, and leave the values alone.
_LIBRARIES = ("torch", "deepspeed", "accelerate", "transformers", "peft", "openrlhf_actor")


def user_hooks(modules: Iterable[nn.Module]) -> set[int]:
    """The ids of users' hooks that see the output of one of `modules`, or its gradient. Global hooks count."""
    everywhere: Any = nn.modules.module
    tables = [
        everywhere._global_forward_hooks,
        everywhere._global_backward_hooks,
        everywhere._global_backward_pre_hooks,
    ]
    for module in modules:
        tables += [module._forward_hooks, module._backward_hooks, module._backward_pre_hooks]
    return {key for table in tables for key in user_keys(table)}


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of the module runs any hook of its own, a user's or a library's."""
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())


@contextmanager
def watching_logits(modules: Iterable[nn.Module]) -> Iterator[set[int]]:
    """Hides `output["logits"]` from users' forward hooks on `modules`. Yields the ids of those that wanted it.

    A hook is stopped at its first use of the logits, and has no effect if it replaces or keeps them. No value is
    read, so this does not wait for the device.
    """
    wanting: set[int] = set()
    hooks = [(m._forward_hooks, key, m._forward_hooks[key]) for m in modules for key in user_keys(m._forward_hooks)]
    for table, key, hook in hooks:
        table[key] = torch.compiler.disable(partial(_run_without_logits, hook, partial(wanting.add, key)))
    try:
        yield wanting
    finally:
        for table, key, hook in hooks:
            if key in table or key in wanting:  # one that removed itself and was then stopped has yet to run
                table[key] = hook


class _LogitsWanted(Exception):
    pass


class _Absent(Tensor):
    """Stands in for logits that were not built. Any use raises, even of its shape."""

    on_use: Callable[[], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, _Absent):
                value.on_use()
        raise _LogitsWanted


def _run_without_logits(hook: Any, on_use: Callable[[], None], *arguments: Any) -> Any:
    """Calls a forward hook with `_Absent` logits, and `on_use` if it uses, replaces or keeps them."""
    output = arguments[-1]
    results, absent = output["logits"], torch.empty(0).as_subclass(_Absent)
    output["logits"], absent.on_use = absent, on_use
    watcher = weakref.ref(absent)
    del absent
    returned = None
    with suppress(_LogitsWanted):
        returned = hook(*arguments)
    if not isinstance(returned, dict) and returned is not None:
        returned = None
        on_use()
    for mapping in [output] if returned is None or returned is output else [output, returned]:
        if watcher() is None or mapping.get("logits") is not watcher():
            on_use()
        mapping["logits"] = results
    if watcher() is not None:
        on_use()
    return returned


def user_keys(table: dict[int, Any]) -> list[int]:
    """The ids of the users' hooks in one of a module's tables of hooks."""
    return [key for key, hook in table.items() if _package(hook) not in _LIBRARIES]


def _package(hook: Any) -> str:
    while isinstance(hook, partial):
        hook = hook.func
    return (getattr(hook, "__module__", None) or "").partition(".")[0]
