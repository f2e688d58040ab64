"""Activation checkpointing, on all of a model's layers or on all but the last few."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from .. import logs
from ..checks import check_count, check_flag
from ..hf.structure import adapter_layers, decoder_layers, decoder_modules, has_vision, model_name, text_config
from . import tiling
from .compile import COMPILER
from .layer_forward import LayerForward
from .offload import OFFLOAD
from .on_module import add_forward, has_forward, remove_forward
from .recompute import FUNCTION, ReplayingCheckpoint
from .switches import all_modules


def enable(model: Any, settings: dict[str, Any] | None, keep_layers: int, offload: bool) -> None:
    """Turns checkpointing on for all decoder layers but the last `keep_layers`, in training and evaluation mode."""
    # The last layers are the ones to spare: backward frees their activations before most gradients exist.
    kept = _last_layers(model, keep_layers) if check_count("keep_layers", keep_layers) else []
    if check_flag("offload", offload) and not decoder_layers(model):
        raise ValueError(f"offload=True, but {model_name(model)} is not checkpointed layer by layer; pass False.")
    settings = {"use_reentrant": False, **(settings or {})}
    if settings["use_reentrant"] and (lost := _lost_when_reentrant(model)):
        raise ValueError(f"use_reentrant=True loses the gradient of {model_name(model)}'s {lost}; pass False.")
    if hasattr(model, "activation_checkpointing_enable"):  # its name in newer transformers
        model.activation_checkpointing_enable(activation_checkpointing_kwargs=settings)
    else:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=settings)
    for layer in kept:
        layer.gradient_checkpointing = False
    for handle in vars(model).get("_require_grads_hooks", []):  # transformers' hooks on the embeddings
        handle.hooks_dict_ref()[handle.id] = _require_gradient
    adopt(model)
    _set_offload(model, offload)
    if not model.training and not decoder_layers(model):
        warnings.warn(
            f"{model_name(model)} has no layers that can be checkpointed in evaluation mode; call actor.train().",
            stacklevel=3,
        )
    source = " from inputs in host memory" if offload else ""
    logs.report(f"Layers: recomputed in backward{source}{f', but for the last {len(kept)}' if kept else ''}.")


def adopt(model: Any) -> int:
    """Extends transformers' checkpointing, where it is on, to evaluation mode, and makes it replay each forward.

    Returns the number of layers that are checkpointed.
    """
    modules = [module for module in model.modules() if vars(module).get("gradient_checkpointing")]
    for module in modules:
        if FUNCTION in vars(module) and not isinstance(vars(module)[FUNCTION], ReplayingCheckpoint):
            vars(module)[FUNCTION] = ReplayingCheckpoint(module, vars(module)[FUNCTION])
    layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
    for layer in layers:
        add_forward(layer, LayerForward)
    return len(layers)


def disable(model: Any) -> None:
    """Turns checkpointing off, and gives the layers their own `forward` back."""
    getattr(model, "activation_checkpointing_disable", model.gradient_checkpointing_disable)()
    _set_offload(model, False)
    for module in model.modules():
        if COMPILER not in vars(module):
            remove_forward(module, LayerForward)


def is_active(model: Any) -> bool:
    """Whether a forward would now checkpoint any layer."""
    modules = all_modules(model) if torch.is_grad_enabled() else []
    layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)] or modules
    return any(
        vars(layer).get("gradient_checkpointing") and (layer.training or has_forward(layer, LayerForward))
        for layer in layers
    )


def _require_gradient(embedding: nn.Module, args: Any, output: Tensor) -> Tensor:
    """A forward hook that makes a frozen embedding's result need a gradient, as reentrant checkpointing requires."""
    # transformers' own makes it a leaf, which some models go on to write to, and which keeps its gradient.
    if output.requires_grad or not torch.is_grad_enabled():
        return output
    return output + output.new_zeros(()).requires_grad_()


def _set_offload(model: Any, offload: bool) -> None:
    for layer in decoder_layers(model):
        vars(layer).pop(OFFLOAD, None)
        tiling.uninstall(layer)
        if offload and layer.gradient_checkpointing:
            vars(layer)[OFFLOAD] = True
            tiling.install(layer)


def _lost_when_reentrant(model: Any) -> str | None:
    """The part of the model, if any, that reentrant checkpointing would leave without gradients."""
    # It follows gradients only from a layer's result to its positional inputs.
    if getattr(text_config(model), "num_kv_shared_layers", 0):
        return "keys, which pass from layer to layer"
    encoder = set(model.modules()) - set(decoder_modules(model)) if has_vision(model.config) else set()
    if any(isinstance(module, GradientCheckpointingLayer) and adapter_layers(module) for module in encoder):
        return "adapter in the visual encoder"
    return None


def _last_layers(model: Any, count: int) -> list[Any]:
    layers = decoder_layers(model)
    if count > len(layers):
        raise ValueError(
            f"keep_layers={count}, but {model_name(model)} has {len(layers)} layers that can be checkpointed one by "
            f"one; pass at most {len(layers)}."
        )
    return layers[-count:]
