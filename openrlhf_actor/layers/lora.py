"""The state of a model's adapter, and whether turning it off gives the model that training started from."""

from itertools import groupby
from typing import Any

from torch import nn

from ..hf.structure import adapter_layers, is_adapter_layer
from ..hf.unwrap import base_model, unwrapped
from .switches import REFERENCE, all_modules

LEAVE_THE_BASE_ALONE = (True, False, "gaussian", "eva", "orthogonal")  # values of init_lora_weights
_WRAPPED = ("base_layer.", "original_module.", "token_adapter.base_layer.")
_ORIGIN = "_openrlhf_actor_adapter_origin"


def adapter_state(model: nn.Module) -> tuple[Any, ...]:
    """Which adapter a forward would use. Its `repr` is the same on ranks that agree; it reads no weights.

    Each entry is a run of like layers: (count, active adapters, disabled, merged adapters, kind of `reference()`).
    """

    def state(layer: Any) -> tuple[Any, ...]:
        active, merged = tuple(layer.active_adapters), tuple(layer.merged_adapters)
        return active, bool(layer.disable_adapters), merged, vars(layer).get(REFERENCE)

    layers = filter(is_adapter_layer, all_modules(model))
    return tuple((len(list(run)), *key) for key, run in groupby(layers, state))


def shows_initial_adapter(model: nn.Module) -> bool:
    """Whether the model is inside `reference(adapter="initial")`."""
    return any(vars(layer).get(REFERENCE) == "initial" for layer in adapter_layers(model))


def note_origin(model: nn.Module, origin: str) -> None:
    """Leaves word for `take_origin` that loading has added this adapter: "new", or from a "folder"."""
    vars(unwrapped(model))[_ORIGIN] = origin


def take_origin(model: nn.Module) -> str:
    """What `note_origin` said, once. Otherwise "built": the adapter came with the model."""
    return vars(unwrapped(model)).pop(_ORIGIN, "built")


def why_no_reference(model: nn.Module) -> str | None:
    """Why the adapter is not all that training changes."""
    layers = adapter_layers(model)
    if not layers:
        return "this model has none (lora_rank=0)"
    if any(getattr(layer, "merged_adapters", None) for layer in layers):
        return "this one is merged into the weights"
    for config in getattr(base_model(model), "peft_config", {}).values():
        if getattr(config, "bias", "none") != "none":
            return f"this one trains the model's own biases (bias={config.bias!r})"
    own = {id(p) for layer in layers for name, p in layer.named_parameters() if not name.startswith(_WRAPPED)}
    for name, parameter in base_model(model).named_parameters():
        if parameter.requires_grad and id(parameter) not in own:
            return f"{name} is trained too"
    return None


def why_base_is_gone(model: nn.Module) -> str | None:
    """How making the adapter has changed the weights under it, if it has."""
    for config in getattr(base_model(model), "peft_config", {}).values():
        if getattr(config, "init_lora_weights", True) not in LEAVE_THE_BASE_ALONE:
            return f"init_lora_weights={config.init_lora_weights!r} has changed the model's own weights"
    return None
