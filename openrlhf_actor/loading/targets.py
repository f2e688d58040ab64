"""Turns `target_modules` into peft's settings, for the layers that peft would miss, refuse or break."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Conv1D

from ..hf.clone import meta_copy
from ..hf.structure import expert_blocks, output_layer

ALL_LINEAR = "all-linear"
# peft refuses these layers of these models, whose fused kernels read the weight and never call the layer.
_MAMBA_TYPES, _MAMBA_LAYER = ("falcon_h1", "mamba", "mamba2", "falcon_mamba", "nemotron_h"), "out_proj"
_NOT_EXPERTS = (nn.Linear, Conv1D, nn.Embedding, nn.modules.conv._ConvNd)

Request = str | list[str] | None


@dataclass
class Targets:
    """Full names, apart from `request`."""

    request: Request  # as peft takes it
    modules: list[str] = field(default_factory=list)  # to adapt beside those that `request` matches
    parameters: list[str] = field(default_factory=list)  # likewise
    excluded: list[str] = field(default_factory=list)  # modules that `request` matches, and peft must leave
    expected: list[str] = field(default_factory=list)  # the weights and experts that `request` speaks of
    unused: list[str] = field(default_factory=list)  # names in `request` that match nothing


def resolve(model: Any, request: Request, frozen: str | None) -> Targets:
    """What to adapt for `request`, leaving out all that the regular expression `frozen` matches."""
    targets = Targets(request)
    if request is None:
        return targets
    modules = {name: module for name, module in model.named_modules() if name and not _matches(frozen, name)}
    experts = {name: p for name, p in fused_experts(model).items() if not _matches(frozen, name)}

    if request == ALL_LINEAR:
        head = output_layer(model)
        matched = [name for name, module in modules.items() if is_linear(module) and module is not head]
        chosen = list(experts)
        mentioned = chosen + [name for name in modules if name.endswith(".experts")]  # they may be stored otherwise
    else:
        matched = [name for name in modules if _matches(request, name)]
        mentioned = [name for name in experts if _names_experts(request, name)]
        # A name such as "down_proj" means the linear layers if there are any, and otherwise the fused experts.
        parts: list[Any] = [request] if isinstance(request, str) else [[name] for name in request]
        spare = [part for part in parts if not any(_matches(part, name) for name in matched)]
        rest = request if isinstance(request, str) else [name for [name] in spare]
        chosen = [name for name in mentioned if spare and _names_experts(rest, name)]
        if isinstance(rest, list):
            spellings = [spelling for name in chosen for spelling in _spellings(name)]
            targets.unused = [name for name in rest if not any(_matches([name], full) for full in spellings)]

    targets.parameters = [name for name in chosen if _can_add_to(experts[name])]
    targets.expected = list(mentioned)
    for name in matched:
        _choose(targets, name, modules[name], model.config.model_type)
    return targets


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D)


def fused_experts(model: nn.Module) -> dict[str, Tensor]:
    """The parameters (experts, ., .) that each hold one projection of all of a block's experts, by name."""
    in_blocks = {module for block in expert_blocks(model) for module in block.modules()}
    return {
        f"{path}.{name}": parameter
        for path, module in model.named_modules()
        if module in in_blocks and not isinstance(module, _NOT_EXPERTS)
        for name, parameter in module.named_parameters(recurse=False)
        if len(getattr(parameter, "ds_shape", parameter.shape)) == 3 and not re.search("bias|scale", name)
    }


def _choose(targets: Targets, name: str, module: Any, model_type: str) -> None:
    """Notes how to adapt a module that the request matches."""
    children = list(module.named_children())
    if len(children) == 1 and is_linear(children[0][1]) and not module._parameters:  # such as Gemma 4's clipped linear
        targets.excluded.append(name)
        targets.modules.append(f"{name}.{children[0][0]}")
    elif not is_linear(module):
        return
    elif targets.request == ALL_LINEAR and model_type in _MAMBA_TYPES and name.endswith(f".{_MAMBA_LAYER}"):
        targets.excluded.append(name)
    else:
        targets.expected.append(f"{name}.weight")
        if not _acts_linear(module):  # such as a router that returns its choices too
            targets.excluded.append(name)
            targets.parameters += [f"{name}.weight"] if _can_add_to(module.weight) else []


def _acts_linear(layer: Any) -> bool:
    """Whether the layer maps (N, in) to (N, out), so that an adapter's result can be added to its own."""
    if not type(layer).forward.__module__.startswith("transformers.models."):
        return True
    empty = meta_copy(layer)
    try:
        result = type(layer).forward(empty, empty.weight.new_empty(2, layer.in_features))
    except (RuntimeError, TypeError, IndexError):  # it takes another input
        return False
    return isinstance(result, Tensor) and result.shape == (2, layer.out_features)


def _can_add_to(weight: Tensor) -> bool:
    """False for a quantized weight."""
    return weight.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _matches(request: Request, name: str) -> bool:
    """peft's rule: a regular expression matches the whole name, and an entry of a list its last parts."""
    if isinstance(request, str):
        return bool(re.fullmatch(request, name))
    return any(name == entry or name.endswith(f".{entry}") for entry in request or [])


def _spellings(name: str) -> list[str]:
    """A fused parameter's name, then those of the projections in it."""
    stem = name.removesuffix("gate_up_proj")
    return [name.removesuffix(".weight")] if stem == name else [name, f"{stem}gate_proj", f"{stem}up_proj"]


def _names_experts(request: Request, name: str) -> bool:
    own, *halves = (_matches(request, spelling) for spelling in _spellings(name))
    return own or (bool(halves) and all(halves))
