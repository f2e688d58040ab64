"""Activation checkpointing, on all of a model's layers or on all but the last few."""

from typing import Any

from transformers import GradientCheckpointingLayer

from .. import logs
from ..checks import check_count
from ..hf.structure import adapter_layers, decoder_layers, decoder_modules, has_vision, model_name, text_config


def enable(model: Any, settings: dict[str, Any] | None, keep_layers: int) -> None:
    """Turns checkpointing on for all decoder layers but the last `keep_layers`."""
    # The last layers are the ones to spare: backward frees their activations before most gradients exist.
    kept = _last_layers(model, keep_layers) if check_count("keep_layers", keep_layers) else []
    settings = {"use_reentrant": False, **(settings or {})}
    if settings["use_reentrant"] and (lost := _lost_when_reentrant(model)):
        raise ValueError(f"use_reentrant=True loses the gradient of {model_name(model)}'s {lost}; pass False.")
    if hasattr(model, "activation_checkpointing_enable"):  # its name in newer transformers
        model.activation_checkpointing_enable(activation_checkpointing_kwargs=settings)
    else:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=settings)
    for layer in kept:
        layer.gradient_checkpointing = False
    logs.report(f"Layers: recomputed in backward{f', but for the last {len(kept)}' if kept else ''}.")


def disable(model: Any) -> None:
    getattr(model, "activation_checkpointing_disable", model.gradient_checkpointing_disable)()


def is_active(model: Any) -> bool:
    """Whether a forward would checkpoint any layer."""
    return model.training and any(vars(module).get("gradient_checkpointing") for module in model.modules())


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
