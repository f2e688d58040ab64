"""A lean forward for peft's LoRA linear layers: it computes in the layer's own type, whatever the adapter's is."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _len_torch_dispatch_stack
from torch.nn.functional import linear

from ..hf.hooks import has_global_hooks, has_hooks
from ..ops.lora import lora_linear
from .on_module import OnModule, add_forward, forwards
from .switches import REFERENCE, refuse_foreign_recomputation

_KINDS = {("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit")}
_TYPES = (torch.bfloat16, torch.float32)  # in fp16 the adapter's gradients would underflow


def install(model: nn.Module) -> int:
    """Gives each plain or 4-bit LoRA linear layer the lean forward. Returns their number."""
    layers = [module for module in model.modules() if (type(module).__module__, type(module).__name__) in _KINDS]
    layers = [layer for layer in layers if all(isinstance(forward, LeanForward) for forward in forwards(layer))]
    for layer in layers:
        add_forward(layer, LeanForward)
    return len(layers)


class LeanForward(OnModule):
    """peft casts the input to the adapter's fp32, and makes three passes over a result of that type.

    This casts the adapter, as mixed precision does any weight, and adds its product into the base layer's.
    """

    __slots__ = ()

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        layer = self.module()
        if not torch.compiler.is_compiling() and REFERENCE in vars(layer):
            refuse_foreign_recomputation(layer)
        name = None if args or kwargs or x.dtype not in _TYPES else _plain_adapter(layer)
        if name is None or torch.is_autocast_enabled(x.device.type):
            return type(layer).forward(layer, x, *args, **kwargs)
        base, dropout, rows = layer.base_layer, layer.lora_dropout[name], x.reshape(-1, x.shape[-1])
        is_plain, in_training_graph = type(base) is nn.Linear, torch.compiler.is_compiling() and x.requires_grad
        if is_plain and in_training_graph and type(dropout) is nn.Identity and _is_frozen(base):
            result = lora_linear(rows, base.weight, base.bias, _down(layer, name, x), _up(layer, name, x))
        else:
            # In peft's order, so that gradients arrive in the same order on a rank where peft's forward runs.
            result, low, up = base(rows), linear(dropout(rows), _down(layer, name, x)), _up(layer, name, x)
            # A selective checkpoint's policy may have kept the base product.
            in_place = not in_training_graph if torch.compiler.is_compiling() else not _len_torch_dispatch_stack()
            result = result.addmm_(low, up.T) if is_plain and in_place else result + linear(low, up)
        return result.view(*x.shape[:-1], result.shape[1])


def _down(layer: Any, name: str, x: Tensor) -> Tensor:
    return layer.lora_A[name].weight.to(x.dtype)


def _up(layer: Any, name: str, x: Tensor) -> Tensor:
    return (layer.lora_B[name].weight * layer.scaling[name]).to(x.dtype)


def _is_frozen(base: nn.Linear) -> bool:
    return not base.weight.requires_grad and (base.bias is None or not base.bias.requires_grad)


def _plain_adapter(layer: Any) -> str | None:
    """The layer's adapter, if just one is active and nothing watches or wraps its parts."""
    if layer._disable_adapters or layer.merged_adapters or len(names := layer.active_adapters) != 1:
        return None
    name = names[0]
    if name not in layer.lora_A or name in layer.lora_variant:
        return None
    down, up = layer.lora_A[name], layer.lora_B[name]
    if type(down) is not nn.Linear or type(up) is not nn.Linear or up.bias is not None:
        return None
    parts = layer.base_layer, down, up, layer.lora_dropout[name]
    return None if has_global_hooks() or any(has_hooks(part) or "forward" in part.__dict__ for part in parts) else name
