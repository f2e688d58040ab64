"""Decoder layers compiled for decoding, where norms, rotations and gates would be most of a step's kernels."""

from collections import OrderedDict
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import exc
from torch.utils._pytree import tree_leaves

from ..layers.compile import own_forward
from ..layers.on_module import OnModule, forwards
from ..layers.switches import Switches, all_modules

CompileErrors = (exc.TorchDynamoException, exc.FailOnRecompileLimitHit)
_NARROWEST = 512  # hidden size, as for training
_LEAST_TOKENS = 16
_DYNAMO = {
    "recompile_limit": 128,  # for all models of the process together
    "skip_fsdp_guards": False,  # or a graph would not notice that an adapter was turned off
    "use_recursive_dict_tags_for_guards": False,  # with these two, nor that a weight was cast
    "skip_tensor_guards_with_matching_dict_tags": False,
    "optimize_ddp": False,  # which would cut the graph between DDP's buckets
}
_INDUCTOR = {
    "emulate_precision_casts": True,  # round where `forward` rounds
    "deterministic": True,  # no timing decides the order of a sum, so a seed gives one rollout
    "pattern_matcher": False,  # it takes seconds
    "triton.autotune_pointwise": False,
}


def why_not_worthwhile(hidden_size: int, device: torch.device, new_tokens: int) -> str | None:
    """Why compiling, which takes seconds, is left out unless it is asked for."""
    if device.type != "cuda" or hidden_size < _NARROWEST or new_tokens < _LEAST_TOKENS:
        return f"that pays only on a GPU, from a hidden size of {_NARROWEST} and {_LEAST_TOKENS} new tokens"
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
    found: Switches = [(layer, "forward", partial(_run, layer, _code(layer))) for layer in layers]
    for module in (module for layer in layers for module in all_modules(layer) if module._forward_hooks):
        # transformers' hooks that record outputs do not compile, and a decode step asks for none.
        kept = [(key, hook) for key, hook in module._forward_hooks.items() if not _records_outputs(hook)]
        found.append((module, "_forward_hooks", OrderedDict(kept)))
    return found


def _records_outputs(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def _code(layer: nn.Module) -> int:
    """Stands for the `forward` of each class in the layer, whose replacement Dynamo would not notice. Never -1."""
    return hash(tuple(type(module).forward for module in all_modules(layer)))


def _run(layer: Any, code: int, *args: Any, **kwargs: Any) -> Any:
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor) and value.ndim > 1]
    for tensor in tensors:
        if tensor.shape[1] == tensors[0].shape[1]:  # the hidden states are (1, rows, width)
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
    return _compiled()(own_forward(layer.__class__.forward), layer, code, args, kwargs)


@cache
def _compiled() -> Any:
    def decode_layer(forward: Any, layer: nn.Module, code: int, args: Any, kwargs: Any) -> Any:
        return None if code == -1 else forward(layer, *args, **kwargs)  # a number that was looked at is guarded

    function = torch.compile(decode_layer, fullgraph=True, dynamic=False, options=dict(_INDUCTOR))
    return torch._dynamo.config.patch(_DYNAMO)(function)
