"""Finds the hooks that users have put on a model, and notices when one edits the logits."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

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
    return {key for table in tables for key, hook in table.items() if _package(hook) not in _LIBRARIES}


@contextmanager
def watching_logits(modules: Iterable[nn.Module]) -> Iterator[set[int]]:
    """Yields a set, which receives the ids of a module's user hooks if they replace its `logits` or write to them.

    This reads the tensor's address and version counter, so it does not wait for the device.
    """
    editors: set[int] = set()
    before: list[tuple[Tensor, Tensor, Any]] = []

    @torch.compiler.disable
    def note(module: nn.Module, args: Any, output: Any) -> None:
        if output["logits"].is_inference():  # such a tensor has no version counter
            with torch.inference_mode(False):
                output["logits"] = output["logits"].clone()
        before.append((output["logits"], output["logits"].detach().clone(), _identity(output["logits"])))

    @torch.compiler.disable
    def compare(module: nn.Module, args: Any, output: Any) -> None:
        logits, values, identity = before.pop()
        if _identity(output["logits"]) != identity:
            editors.update(user_hooks([module]))
        else:  # a write through `.data` is not counted, so the device checks for one
            same = (logits.view(torch.int32) == values.view(torch.int32)).all()
            torch._assert_async(same, "A hook edits logits.data; edit the logits themselves, or return new ones.")

    with ExitStack() as stack:
        for module in modules:
            if user_hooks([module]):
                stack.enter_context(module.register_forward_hook(note, prepend=True))
                stack.enter_context(module.register_forward_hook(compare))
        yield editors


def _identity(tensor: Tensor) -> Any:
    version = None if tensor.is_inference() else tensor._version
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, version


def _package(hook: Any) -> str:
    while isinstance(hook, partial):
        hook = hook.func
    return (getattr(hook, "__module__", None) or "").partition(".")[0]
