"""The reference policy of a model with an adapter."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ..hf.structure import adapter_layers
from ..hf.unwrap import base_model

LEAVE_THE_BASE_ALONE = (True, False, "gaussian", "eva", "orthogonal")  # values of init_lora_weights
_WRAPPED = ("base_layer.", "original_module.", "token_adapter.base_layer.")


@contextmanager
def adapter_off(model: nn.Module) -> Iterator[None]:
    """Runs a block with the adapter off, in evaluation mode and without gradients."""
    # peft's `disable_adapter` also rewrites `requires_grad`, which FSDP reads and a trainer may have set.
    layers = adapter_layers(model)
    if reason := _why_cannot_disable(model):
        raise ValueError(f"reference() turns an adapter off, but {reason}; load the reference as a second Actor.")
    switches = [(layer, "_disable_adapters", True) for layer in layers]
    switches += [(module, "training", False) for module in base_model(model).modules()]
    before = [getattr(owner, name) for owner, name, _ in switches]
    try:
        for owner, name, value in switches:
            vars(owner)[name] = value
        with torch.no_grad():
            yield
    finally:
        for (owner, name, _), value in zip(switches, before, strict=True):
            vars(owner)[name] = value


def _why_cannot_disable(model: nn.Module) -> str | None:
    layers = adapter_layers(model)
    if not layers:
        return "this model has none (lora_rank=0)"
    if any(getattr(layer, "merged_adapters", None) for layer in layers):
        return "this one is merged into the weights"
    for config in getattr(base_model(model), "peft_config", {}).values():
        if getattr(config, "bias", "none") != "none":
            return f"this one trains the model's own biases (bias={config.bias!r})"
        if getattr(config, "init_lora_weights", True) not in LEAVE_THE_BASE_ALONE:
            return f"init_lora_weights={config.init_lora_weights!r} has changed the model's own weights"
    own = {id(p) for layer in layers for name, p in layer.named_parameters() if not name.startswith(_WRAPPED)}
    for name, parameter in base_model(model).named_parameters():
        if parameter.requires_grad and id(parameter) not in own:
            return f"{name} is trained too"
    return None
