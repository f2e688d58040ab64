"""Folds adapters into copies of the base weights, one layer at a time."""

import warnings
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from peft.tuners import lora
from torch import nn
from transformers import Conv1D

from ..hf.clone import structural_copy
from ..hf.structure import adapter_layers, is_adapter_layer, model_name
from ..hf.unwrap import base_model, peeled, unwrapped
from ..layers.lora import shows_initial_adapter
from .gather import Whole


def check_not_initial(model: nn.Module) -> None:
    if shows_initial_adapter(model):
        raise RuntimeError("The initial adapter stands in for the trained one; read the weights outside reference().")


def check_mergeable(model: nn.Module) -> None:
    check_not_initial(model)
    base = base_model(model)
    if getattr(base, "is_quantized", False) and not getattr(base, "is_loaded_in_4bit", False):
        raise ValueError(
            f"{model_name(model)} is quantized in a format that cannot be turned back into 16 bits here; "
            "load it unquantized or with load_in_4bit=True."
        )
    if any(getattr(module, "source_cls", None) is Conv1D for module in base.modules()):
        raise ValueError(
            f"{model_name(model)}'s 4-bit layers hold transposed weights; "
            "save the adapter, load it without load_in_4bit, and merge or export that."
        )
    if any(config.is_prompt_learning for config in getattr(unwrapped(model), "peft_config", {}).values()):
        raise ValueError("A learned prompt cannot be merged into the weights; use save_pretrained with merge=False.")
    if any(layer.disable_adapters for layer in adapter_layers(model)):
        raise RuntimeError("The adapter is switched off; read the weights outside actor.reference().")


def outermost_adapters(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Adapter layers, each with the prefix of its tensors' names."""
    module = peeled(module)
    if is_adapter_layer(module):
        yield prefix, module
    else:
        for name, child in module._modules.items():
            if child is not None:
                yield from outermost_adapters(child, f"{prefix}{name}.")


def merged(base: nn.Module, tensors: Iterator[Whole]) -> Iterator[Whole]:
    """The state that `base` would have with its adapters merged and removed. Communicates only through `tensors`."""
    layers = dict(outermost_adapters(base))

    def owner(item: Whole) -> str | None:
        prefixes = (item.name[: end + 1] for end, letter in enumerate(item.name) if letter == ".")
        return next((prefix for prefix in prefixes if prefix in layers), None)

    for prefix, items in groupby(tensors, owner):
        if prefix is None:
            yield from items
        else:
            yield from _merge_layer(prefix, layers[prefix], list(items))


@torch.no_grad()
def _merge_layer(prefix: str, live: Any, items: list[Whole]) -> list[Whole]:
    """Lets peft merge an fp32 copy of the layer, so the sum is rounded once and the real layer is never written."""
    layer, device, origins = structural_copy(live), items[0].tensor.device, {}
    for item in items:
        path, _, name = item.name.removeprefix(prefix).rpartition(".")
        module = layer.get_submodule(path)
        value = item.tensor.to(device, torch.float32 if item.tensor.is_floating_point() else None)
        vars(module).pop(name, None)  # FSDP 1 leaves plain attributes in the place of parameters
        if name in module._buffers:
            module._buffers[name] = value
        else:
            module._parameters[name] = nn.Parameter(value, requires_grad=False)
        if getattr(item.source, "quant_state", None) is not None and isinstance(layer, lora.LoraLayer):
            layer.__class__, module.__class__ = lora.Linear, nn.Linear  # or peft quantizes the sum again
        origins[module, name] = item

    with warnings.catch_warnings(), torch.autocast(device.type, enabled=False):
        warnings.filterwarnings("ignore", "All adapters are already merged")
        if hasattr(layer, "unload_and_optionally_merge_module"):
            plain = layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        else:
            layer.merge()
            plain = layer.get_base_layer()

    results = []
    for full_name, value in plain.state_dict().items():
        path, _, name = full_name.rpartition(".")
        origin = origins[plain.get_submodule(path), name]
        value = value.to(origin.tensor.dtype)
        # A source of its own: the sum is no longer tied to anything.
        source = nn.Parameter(value[:0].clone(), False) if isinstance(origin.source, nn.Parameter) else origin.source
        results.append(Whole(prefix + full_name, value, source))
    return results


def unties_head(base: Any) -> bool:
    """Whether merging makes two weights of the one that the embedding and the head share."""
    ends = base.get_input_embeddings(), base.get_output_embeddings()
    return bool(base.all_tied_weights_keys) and any(end is not None and is_adapter_layer(peeled(end)) for end in ends)
