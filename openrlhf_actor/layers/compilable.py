"""Applies `compile_layers` to a model: chooses the modules that may run compiled."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..hf.structure import decoder_layers, expert_blocks, model_name, text_config
from ..hf.unwrap import base_model
from .attention import PackingForward
from .compile import COMPILER, LayerCompiler
from .compile_settings import NARROWEST
from .layer_forward import LayerForward
from .memory import note_widths
from .on_module import add_forward, has_forward


def install(model: Any, wanted: bool | None, packing: bool) -> str | None:
    """Lets the decoder layers run compiled, or returns why none will. Each compiles at its first call."""
    for module in model.modules():
        vars(module).pop(COMPILER, None)
    if wanted is None and not (packing and torch.cuda.is_available()):
        return "that needs packing_samples=True and a GPU, or compile_layers=True"
    if wanted is None and getattr(text_config(model), "hidden_size", 0) < NARROWEST:
        return f"that pays only on a GPU, from a hidden size of {NARROWEST}"
    if wanted is not None and not wanted:
        return "compile_layers=False"
    layers = decoder_layers(model)
    units = [unit for layer in layers for unit in _units(layer, bool(wanted))]
    if not units:
        if wanted:
            raise ValueError(f"compile_layers=True, but {model_name(model)} has no decoder layers that can; pass None.")
        return "layers with experts are left alone, unless compile_layers=True" if layers else "none were found"
    vars(model)[COMPILER] = compiler = LayerCompiler(required=bool(wanted))
    note_widths(units)
    for unit in units:
        vars(unit)[COMPILER] = compiler
        add_forward(unit, LayerForward)
    return None


def _units(layer: nn.Module, required: bool) -> list[nn.Module]:
    """The layer or, if it has experts, what mixes its tokens: routing depends on the data, and hooks record it."""
    if not expert_blocks(layer):
        return [layer]
    return [child for child in layer.children() if required and _mixes_tokens(child)]


def _mixes_tokens(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Attention") or has_forward(module, PackingForward)


@contextmanager
def outside_inference_mode(model: nn.Module) -> Iterator[None]:
    """Turns inference mode into `no_grad` for a model that compiles, whose graphs save tensors in every call."""
    if not torch.is_inference_mode_enabled() or COMPILER not in vars(base_model(model)):
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield
