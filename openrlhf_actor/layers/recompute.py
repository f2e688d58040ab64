"""What checkpointing puts on a module: a checkpoint function that replays its forward, and one more `forward`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import Cache

from . import switches
from .on_module import OnModule


class ReplayingCheckpoint(OnModule):
    """A checkpoint function whose recomputation sees the modes and the adapter that the forward saw.

    Between the two a trainer may call `train()` or `eval()`, or enter `reference()`.
    """

    __slots__ = ()

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        seen: list[switches.Snapshot] = []

        def run(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():  # a graph holds its own recomputation
                return function(*args, **kwargs)
            if seen:
                with seen[0].replayed():
                    return function(*args, **kwargs)
            # Older modelling code checkpoints `layer.__call__` from the stack of layers.
            layer = getattr(function, "__self__", function)
            seen.append(switches.Snapshot(layer if isinstance(layer, nn.Module) else self.module()))
            return function(*args, **kwargs)

        return self.inner(run, *args, **kwargs)


class CheckpointedForward(OnModule):
    """A layer's `forward` that checkpoints in evaluation mode, as transformers does in training mode.

    Setting `training` on the layer would not do: some layers apply dropout themselves.
    """

    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self.module()
        forward = partial(type(layer).forward, layer) if self.inner is None else self.inner
        wanted = torch.is_grad_enabled() and layer.gradient_checkpointing and not layer.training
        if not wanted or _has_cache(args, kwargs):
            return forward(*args, **kwargs)
        return layer._gradient_checkpointing_func(partial(forward, **kwargs), *args)


def _has_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the call writes to a cache, which a recomputation would do a second time."""
    return bool(kwargs.get("use_cache")) or any(isinstance(value, Cache) for value in (*args, *kwargs.values()))
