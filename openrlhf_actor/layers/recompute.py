"""A checkpoint function that recomputes a module as its forward found it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from . import switches
from .on_module import OnModule, has_forward

FUNCTION = "_gradient_checkpointing_func"  # where transformers keeps a module's checkpoint function


class CheckpointingForward(OnModule):
    """The base of a layer's `forward` that calls the layer's checkpoint function itself."""

    __slots__ = ()


class ReplayingCheckpoint(OnModule):
    """A checkpoint function whose recomputation sees the modes and the adapter that the forward saw.

    Between the two a trainer may call `train()` or `eval()`, or enter `reference()`.
    """

    __slots__ = ()

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Older transformers checkpoints a layer's whole call, and so would run its hooks again in backward.
        module = self.module()
        whole_call = getattr(getattr(function, "func", None), "__self__", None) is module
        if whole_call and has_forward(module, CheckpointingForward):
            return function(*args, **kwargs)
        seen: list[switches.Snapshot] = []

        def run(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():  # a graph holds its own recomputation
                return function(*args, **kwargs)
            if seen:
                with seen[0].replayed():
                    return function(*args, **kwargs)
            # Older modelling code checkpoints `layer.__call__` from the stack of layers.
            layer = getattr(function, "__self__", function)
            seen.append(switches.Snapshot(layer if isinstance(layer, nn.Module) else module))
            return function(*args, **kwargs)

        return self.inner(run, *args, **kwargs)
