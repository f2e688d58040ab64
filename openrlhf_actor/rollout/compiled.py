"""Decoder layers compiled for decoding, where norms, rotations and gates would be most of a step's kernels."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import exc
from torch.utils._pytree import tree_leaves

from ..layers.switches import Switches, all_modules, switched

CompileErrors = (exc.TorchDynamoException, exc.FailOnRecompileLimitHit)
_LEAST_WEIGHTS = 50_000_000
_LEAST_TOKENS = 16


def why_not_worthwhile(layers: list[nn.Module], device: torch.device, new_tokens: int) -> str | None:
    """Why compiling, which takes seconds, is left out unless it is asked for."""
    if device.type != "cuda":
        return "it pays only on a GPU"
    if new_tokens < _LEAST_TOKENS:
        return "the responses are too short to repay it"
    if sum(parameter.numel() for layer in layers for parameter in layer.parameters()) < _LEAST_WEIGHTS:
        return "the model is too small to repay it"
    return None


def why_cannot_compile(layers: list[nn.Module]) -> str | None:
    if not layers:
        return "the model has no decoder layers of transformers' kind"
    if any(vars(layer).get("forward") is not None for layer in layers):
        return "a decoder layer's forward has been replaced"
    return None


def switches(layers: list[nn.Module]) -> Switches:
    """What makes `layers` run one compiled function, for any number of rows and any size of cache."""
    found: Switches = [(layer, "forward", partial(_run, layer)) for layer in layers]
    for module in (module for layer in layers for module in all_modules(layer)):
        if _is_ligers(module):  # the compiler fuses more when it sees the model's own code
            found.append((module, "forward", ...))
        # transformers' hooks that record outputs do not compile, and a decode step asks for none.
        kept = {key: hook for key, hook in module._forward_hooks.items() if not _records_outputs(hook)}
        if len(kept) < len(module._forward_hooks):
            found.append((module, "_forward_hooks", OrderedDict(kept)))
    return found


@contextmanager
def compiling(changes: Switches) -> Iterator[None]:
    # All models in the process share the function, and each kind of layer counts towards the limit.
    with switched(changes), torch._dynamo.config.patch(recompile_limit=128):
        yield


def _records_outputs(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def _is_ligers(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    if not isinstance(forward, partial):
        return False
    is_rebound = getattr(forward.func, "__code__", None) is type(module).forward.__code__
    return is_rebound or getattr(forward.func, "__module__", "").endswith(".liger_layers")


def _run(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor) and value.ndim > 1]
    for tensor in tensors:
        if tensor.shape[1] == tensors[0].shape[1]:  # the hidden states are (1, rows, width)
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
    return _compiled()(layer, args, kwargs)


@cache
def _compiled() -> Any:
    def decode_layer(layer: nn.Module, args: Any, kwargs: Any) -> Any:
        return type(layer).forward(layer, *args, **kwargs)

    return torch.compile(decode_layer, fullgraph=True, dynamic=False)
