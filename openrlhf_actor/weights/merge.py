"""Folds adapters into copies of the base weights, or takes them off, one layer at a time."""

import re
import warnings
from collections.abc import Callable, Iterator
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
from ..layers.switches import REFERENCE
from .gather import Whole

# The name of a tensor of the layer that an adapter wraps, and in the group its name without the wrappers.
_WRAPPED = re.compile(r"(?:(?:token_adapter\.)?base_layer\.|original_module\.)+(?!base_layer\.|lora_)(.*)")


def check_not_initial(model: nn.Module) -> None:
    if shows_initial_adapter(model):
        raise RuntimeError("The initial adapter stands in for the trained one; read the weights outside reference().")


def check_mergeable(model: nn.Module) -> None:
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
    check_switches(model)


def check_switches(model: nn.Module, as_adapter: bool = False) -> None:
    """Raises unless the model computes with its base weights and its active adapters, and with nothing else.

    `as_adapter` allows `reference(adapter="off")`, which leaves the trained adapter in place to be saved.
    """
    check_not_initial(model)
    if any(config.is_prompt_learning for config in getattr(unwrapped(model), "peft_config", {}).values()):
        raise ValueError("A learned prompt is no part of the weights; save it with the peft model's save_pretrained.")
    for layer in adapter_layers(model):
        if layer.disable_adapters and not (as_adapter and vars(layer).get(REFERENCE)):
            raise RuntimeError(
                "The adapter is switched off; read the weights outside actor.reference(), or enable the adapter."
            )
        if (held := getattr(layer, "merged_adapters", None)) and set(held) != set(layer.active_adapters):
            raise ValueError(
                f"The adapters {held} are merged, but {layer.active_adapters} are active; call unmerge_adapter()."
            )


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
    return _by_layer(base, tensors, _merge_layer)


def unadapted(base: nn.Module, tensors: Iterator[Whole]) -> Iterator[Whole]:
    """The state that `base` would have with its adapters removed, and not merged."""
    return _by_layer(base, tensors, _strip_layer)


def plain_names(base: nn.Module) -> dict[str, str]:
    """Maps each name that `unadapted` gives to the name that the tensor has in `base`, whose layers are not wrapped."""
    names = {name: name for name in base.state_dict()}
    for prefix, _ in outermost_adapters(base):
        for name in [name for name in names if name.startswith(prefix)]:
            if match := _WRAPPED.fullmatch(names.pop(name).removeprefix(prefix)):
                names[prefix + match[1]] = name
    return names


def _by_layer(base: nn.Module, tensors: Iterator[Whole], convert: Callable[..., list[Whole]]) -> Iterator[Whole]:
    layers = dict(outermost_adapters(base))

    def owner(item: Whole) -> str | None:
        prefixes = (item.name[: end + 1] for end, letter in enumerate(item.name) if letter == ".")
        return next((prefix for prefix in prefixes if prefix in layers), None)

    for prefix, items in groupby(tensors, owner):
        if prefix is None:
            yield from items
        else:
            yield from convert(prefix, layers[prefix], list(items))


def _strip_layer(prefix: str, live: Any, items: list[Whole]) -> list[Whole]:
    if holds_merged(live):
        values = {item.name: item.tensor for item in _merge_layer(prefix, live, items, undo=True)}
    else:
        values = {}
    matches = ((_WRAPPED.fullmatch(item.name.removeprefix(prefix)), item) for item in items)
    own = {prefix + match[1]: item for match, item in matches if match}
    return [Whole(name, values.get(name, item.tensor), item.source) for name, item in own.items()]


def holds_merged(layer: nn.Module) -> bool:
    """Whether peft has added an adapter into the layer's own weights."""
    return any(vars(module).get("merged_adapters") for module in layer.modules())


@torch.no_grad()
def _merge_layer(prefix: str, live: Any, items: list[Whole], undo: bool = False) -> list[Whole]:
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
        if undo:
            for plain in [module for module in layer.modules() if vars(module).get("merged_adapters")]:
                plain.unmerge()
            plain = plain.get_base_layer()
        elif hasattr(layer, "unload_and_optionally_merge_module"):
            plain = layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        else:
            layer.merge()
            plain = layer.get_base_layer()

    results = []
    for full_name, value in plain.state_dict().items():
        path, _, name = full_name.rpartition(".")
        origin = origins[plain.get_submodule(path), name]
        value = value.to(origin.tensor.dtype)
        # A sum is no longer tied to anything, so it gets a source of its own. The layer's submodules hold no sums.
        is_sum = isinstance(origin.source, nn.Parameter) and not path
        source = nn.Parameter(value[:0].clone(), False) if is_sum else origin.source
        results.append(Whole(prefix + full_name, value, source))
    return results


def unties_head(base: Any) -> bool:
    """Whether merging makes two weights of the one that the embedding and the head share."""
    ends = base.get_input_embeddings(), base.get_output_embeddings()
    return bool(base.all_tied_weights_keys) and any(end is not None and is_adapter_layer(peeled(end)) for end in ends)
