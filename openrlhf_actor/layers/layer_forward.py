"""A decoder layer's `forward`: compiled or not, checkpointed or not, offloaded or not."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import Cache

from .compile import COMPILER, own_forward
from .gradient_order import in_order, is_watched, trained_parameters
from .offload import OFFLOAD, offloading
from .recompute import FUNCTION, CheckpointingForward, ReplayingCheckpoint


class LayerForward(CheckpointingForward):
    """Takes checkpointing over from transformers, in evaluation mode too, and inside the layer's hooks.

    Setting `training` on the layer would not do: some layers apply dropout themselves.
    """

    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self.module()
        if not torch.compiler.is_compiling():
            return self._dispatch(layer, args, kwargs)
        if COMPILER in layer.__dict__ or OFFLOAD in layer.__dict__:  # a user's torch.compile leaves the layer to us
            return self._dispatch_untraced(layer, args, kwargs)
        return self._uncompiled(layer, getattr(layer, "gradient_checkpointing", False), args, kwargs)

    def _dispatch(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        checkpointed = getattr(layer, "gradient_checkpointing", False)
        offloaded = checkpointed and OFFLOAD in vars(layer) and bool(args) and isinstance(args[0], Tensor)
        compiler, hidden = vars(layer).get(COMPILER), args[0] if args else kwargs.get("hidden_states")
        if compiler is not None and isinstance(hidden, Tensor):
            if checkpointed and not _is_plain(layer):
                compiler.say_why_not("it has a checkpoint function of its own, or a reentrant one under DeepSpeed")
                compiler = None
            elif torch.is_grad_enabled():
                hidden = in_order(hidden, trained_parameters(layer))
                args, kwargs = ((hidden, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": hidden})
        with offloading(args[0]) if offloaded and torch.is_grad_enabled() else nullcontext():
            output = compiler and compiler.run(layer, self.inner, checkpointed, offloaded, args, kwargs)
            return self._uncompiled(layer, checkpointed, args, kwargs) if output is None else output

    _dispatch_untraced = torch.compiler.disable(_dispatch, reason="the Actor compiles or offloads this layer itself")

    def _uncompiled(self, layer: Any, checkpointed: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind = type(layer)
        forward = partial(kind.forward, layer) if self.inner is None else self.inner
        if not checkpointed or not torch.is_grad_enabled() or _has_cache(args, kwargs):
            return forward(*args, **kwargs)
        # In training mode newer transformers checkpoints in `forward`, and older has done so in `__call__` unless
        # the checkpoint function is this package's.
        function = layer._gradient_checkpointing_func
        if layer.training and (_checkpoints_in_forward(kind) or not isinstance(function, ReplayingCheckpoint)):
            return forward(*args, **kwargs)
        return function(partial(forward, **kwargs), *args)


@torch.compiler.assume_constant_result
def _checkpoints_in_forward(kind: Any) -> bool:
    return own_forward(kind.forward) is not kind.forward


def _is_plain(layer: Any) -> bool:
    """Whether it uses PyTorch's `checkpoint`, with no setting that a graph's own recomputation would differ from."""
    function = vars(layer).get(FUNCTION)
    function = function.inner if isinstance(function, ReplayingCheckpoint) else function
    if not isinstance(function, partial) or function.func is not checkpoint or "context_fn" in function.keywords:
        return False
    # `in_order` cannot hold back a reentrant one's gradients.
    return not (function.keywords.get("use_reentrant", True) and is_watched(trained_parameters(layer)))


def _has_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the call writes to a cache, which a recomputation would do a second time."""
    return bool(kwargs.get("use_cache")) or any(isinstance(value, Cache) for value in (*args, *kwargs.values()))
