"""Decoder layers compiled for decoding, where norms, rotations and gates would be most of a step's kernels."""

from collections import OrderedDict
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import exc
from torch.utils._pytree import tree_leaves

from ..layers.compile import own_forward
from ..layers.compile_settings import DYNAMO, INDUCTOR, NARROWEST, code_key, with_dynamo_settings
from ..layers.on_module import OnModule, forwards
from ..layers.switches import Switches, all_modules
from .indexed import indexed_modules

CompileErrors = (exc.TorchDynamoException, exc.FailOnRecompileLimitHit)
_LEAST_TOKENS = 16
_DYNAMO = DYNAMO | {"recompile_limit": 128}  # for all models of the process together


def why_not_worthwhile(hidden_size: int, device: torch.device, new_tokens: int) -> str | None:
    """Why compiling, which takes seconds, is left out unless it is asked for."""
    if device.type != "cuda" or hidden_size < NARROWEST or new_tokens < _LEAST_TOKENS:
        return f"that pays only on a GPU, from a hidden size of {NARROWEST} and {_LEAST_TOKENS} new tokens"
    return None


def why_cannot_compile(layers: list[nn.Module]) -> str | None:
    if not layers:
        return "no decoder layers were found"
    if not all(isinstance(forward, OnModule) for layer in layers for forward in forwards(layer)):
        return "a decoder layer has a forward that is not its class's"
    # A graph takes the alignment of the first layer's weights for granted.
    if any(parameter.data_ptr() % 16 for layer in layers for parameter in layer.parameters()):
        return "an engine's buffer leaves a weight unaligned"
    return None


def switches(layers: list[nn.Module]) -> Switches:
    """What makes `layers` run one compiled function, for any number of rows and any size of cache."""
    layers = [layer for layer in layers if not indexed_modules(layer)]  # a graph might copy the cache that they write
    found: Switches = [(layer, "forward", partial(_run, layer, code_key(all_modules(layer)))) for layer in layers]
    for module in (module for layer in layers for module in all_modules(layer) if module._forward_hooks):
        # transformers' hooks that record outputs do not compile, and a decode step asks for none.
        kept = [(key, hook) for key, hook in module._forward_hooks.items() if not _records_outputs(hook)]
        found.append((module, "_forward_hooks", OrderedDict(kept)))
    return found


def _records_outputs(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def _run(layer: Any, code: int, *args: Any, **kwargs: Any) -> Any:
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor) and value.ndim > 1]
    for tensor in tensors:
        if tensor.shape[1] == tensors[0].shape[1]:  # the hidden states are (1, rows, width)
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
    return _compiled()(own_forward(layer.__class__.forward), layer, code, args, kwargs)


@cache
def _compiled() -> Any:
    from .joined import JoinLinears  # Inductor takes seconds to import

    def decode_layer(forward: Any, layer: nn.Module, code: int, args: Any, kwargs: Any) -> Any:
        return None if code == -1 else forward(layer, *args, **kwargs)  # a number that was looked at is guarded

    options: Any = INDUCTOR | {"post_grad_custom_pre_pass": JoinLinears()}
    function = torch.compile(decode_layer, fullgraph=True, dynamic=False, options=options)
    return with_dynamo_settings(function, _DYNAMO)
