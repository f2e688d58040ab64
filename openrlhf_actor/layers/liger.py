"""Puts Liger's RMSNorm, gated-MLP and RoPE kernels into one model.

Liger's own `apply_liger_kernel_to_*` functions rebind classes and functions in transformers' modules, which changes
every model of that type in the process. This sets `forward` on single layers instead.
"""

import inspect
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.activations import ACT2FN

from ..hf.structure import decoder_modules, model_name, text_config
from .on_module import OnModule, forwards, set_forward
from .rebind import rebound

_ROPE = "apply_rotary_pos_emb"


class _Family(NamedTuple):
    offset: float = 0.0  # added to a norm's weight
    casting: str = "llama"  # "llama" rounds before it multiplies by the weight, "gemma" after
    rope: bool = True  # whether it rotates the two halves of a head, as Liger's kernel does


_FAMILIES = {
    **dict.fromkeys(["llama", "mistral", "ministral", "mixtral", "phi3", "granite", "smollm3", "exaone4"], _Family()),
    **dict.fromkeys(["qwen2", "qwen2_moe", "qwen3", "qwen3_moe"], _Family()),
    **dict.fromkeys(["gemma", "gemma2", "gemma3_text"], _Family(1.0, "gemma")),
    **dict.fromkeys(["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"], _Family(1.0, "gemma")),
    **dict.fromkeys(["olmo2", "olmo3"], _Family(casting="gemma")),
    **dict.fromkeys(["glm4", "deepseek_v3"], _Family(rope=False)),
    "gpt_oss": _Family(casting="gemma", rope=False),
}


class LigerForward(OnModule):
    """A layer's `forward` on Liger's kernels. `inner` is a function of the layer, followed by its settings."""

    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self.module()
        if torch.compiler.is_compiling():  # a graph fuses the model's own code with what surrounds it
            return type(layer).forward(layer, *args, **kwargs)
        function, *settings = self.inner
        return function(layer, *settings, *args, **kwargs)


def has_device() -> bool:
    return torch.cuda.is_available()


def supports(model: Any) -> bool:
    return text_config(model).model_type in _FAMILIES and bool(_layers(model))


def is_applied(model: Any) -> bool:
    """Whether `apply` has changed this model."""
    return any(of(module) is not None for module in model.modules())


def of(module: nn.Module) -> "LigerForward | None":
    """The forward that `apply` gave this module, under whatever has been put around it."""
    return next((forward for forward in forwards(module) if isinstance(forward, LigerForward)), None)


def check_model(model: Any) -> None:
    if not supports(model):
        raise ValueError(
            f"use_liger_kernel=True does not support {model_name(model)}; leave it out. "
            f"It supports transformers' own code for {', '.join(sorted(_FAMILIES))}."
        )


def apply(model: Any) -> None:
    """Gives the language model's norms, gated MLPs and attention layers forwards that call Liger's kernels."""
    from . import liger_layers

    family = _FAMILIES[text_config(model).model_type]
    if model.use_kernels:  # transformers would put its own choice back at every train() and eval()
        model.use_kernels = False
    gates = {type(ACT2FN[name]): gate for name, gate in liger_layers.GATES.items()}
    for layer in _layers(model):
        name = type(layer).__name__
        gate = gates.get(type(getattr(layer, "act_fn", None) or getattr(layer, "activation_fn", None)))
        if name.endswith("RMSNorm"):
            eps = getattr(layer, "variance_epsilon", None)
            _set_forward(layer, liger_layers.rms_norm, layer.eps if eps is None else eps, family.offset, family.casting)
        elif name.endswith("MLP") and gate is not None and hasattr(layer, "down_proj"):
            _set_forward(layer, liger_layers.gated_mlp, gate)
        elif name.endswith("Attention") and family.rope and _ROPE in _code(layer).co_names:
            _set_forward(layer, _with_rope(type(layer).forward, liger_layers.rope))


def _code(layer: nn.Module) -> Any:
    return getattr(inspect.unwrap(type(layer).forward), "__code__", None)


def _layers(model: Any) -> list[Any]:
    """The language model's modules whose code is the family's own: not an adapter's, a subclass's or remote code."""
    package = type(text_config(model)).__module__.rpartition(".")[0]
    if not package.startswith("transformers.models."):
        return []
    return [module for module in decoder_modules(model) if type(module).forward.__module__.startswith(f"{package}.")]


def _set_forward(layer: nn.Module, function: Callable[..., Any], *settings: Any) -> None:
    set_forward(layer, LigerForward(layer, (function, *settings)))


@cache
def _with_rope(forward: Any, rope: Callable[..., Any]) -> FunctionType:
    """A copy of `forward` that finds `rope` under the name of the model's own."""
    return rebound(forward, {_ROPE: rope})
