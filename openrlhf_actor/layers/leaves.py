"""Has ZeRO-3 gather each decoder layer whole, and not each of its dozens of small modules.

DeepSpeed's own leaves also reduce their gradients in a module's backward hook, which fires too early when no input
needs a gradient and twice when two forwards share a backward. So the engine is left to hook every parameter, and only
afterwards is each layer made responsible for the weights of the modules inside it.
"""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from .. import logs
from ..hf.structure import decoder_layers
from ..hf.unwrap import base_model
from . import attention

_MERGED = "_openrlhf_actor_merged_for"  # on the model: the id that the engine gave it
_LARGEST = 10**9  # parameters; ZeRO-3's default limit on those that are gathered at once
_ZERO3 = ("deepspeed.runtime.zero.parameter_offload", "deepspeed.utils.nvtx")  # where its hooks are defined


def gather_layers_whole(model: nn.Module) -> None:
    """Does nothing but the first time that it finds a packing model in a new ZeRO-3 engine."""
    base = base_model(model)
    engine = vars(base).get("ds_id", vars(base.base_model).get("ds_id"))
    if engine is None or not attention.is_installed(base):
        return
    if vars(base).get(_MERGED, [None])[0] != engine:
        layers = [layer for layer in decoder_layers(base) if _can_merge(layer)]
        for layer in layers:
            _merge(layer)
        if layers and not (coordinator := _coordinator(layers[0])).is_invalid_trace():
            coordinator._invalidate_trace()  # of direct calls of the engine, whose modules fetched for themselves
        vars(base)[_MERGED] = engine, len(layers)
    if count := vars(base)[_MERGED][1]:
        logs.report(f"Layers: ZeRO-3 gathers each of {count} whole.")


def _can_merge(layer: nn.Module) -> bool:
    size = sum(getattr(p, "ds_numel", _LARGEST) for module in _inside(layer) for p in module.parameters(recurse=False))
    return not vars(layer).get("_z3_leaf") and size < _LARGEST and _coordinator(layer) is not None


def _coordinator(layer: nn.Module) -> Any:
    """What prefetches the layer's weights, if this version of DeepSpeed's hooks tells. Only they are sure to know."""
    for hook in layer._forward_pre_hooks.values():
        if getattr(hook, "__module__", None) == _ZERO3[0]:
            owner = inspect.getclosurevars(inspect.unwrap(hook)).nonlocals.get("self")
            return getattr(owner, "param_coordinator", None)
    return None


def _inside(module: nn.Module) -> Iterator[nn.Module]:
    """The submodules, but for DeepSpeed's own leaves, such as a block of experts."""
    for child in module.children():
        if not vars(child).get("_z3_leaf"):
            yield child
            yield from _inside(child)


def _merge(layer: nn.Module) -> None:
    from deepspeed import zero

    for module in _inside(layer):
        for parameter in module.parameters(recurse=False):
            zero.register_external_parameter(layer, parameter)
        for table in module._forward_pre_hooks, module._forward_hooks:
            for key in [key for key, hook in table.items() if getattr(hook, "__module__", None) in _ZERO3]:
                del table[key]
