"""Mixtures of experts."""

from typing import Any

from torch import nn

from ..hf.clone import own_configs
from ..hf.structure import model_name, text_config


def set_implementation(model: Any, name: str) -> None:
    if not _blocks(model):
        raise ValueError(f"experts_implementation={name!r}, but {model_name(model)} has no experts; leave it out.")
    own_configs(model)
    model.set_experts_implementation(name)
    if text_config(model)._experts_implementation != name:
        raise ValueError(f"{model_name(model)} cannot switch to experts_implementation={name!r}; leave it out.")


def mark_leaves(model: nn.Module) -> None:
    """ZeRO-3 then gathers each block whole. Otherwise ranks that route to different experts wait for each other."""
    for block in _blocks(model):
        vars(block)["_z3_leaf"] = True  # what deepspeed.utils.set_z3_leaf_module does, without the import


def _blocks(model: nn.Module) -> list[nn.Module]:
    return [
        module
        for module in model.modules()
        if "experts" in module._modules or type(module).__name__.lower().endswith(("moe", "moeblock"))
    ]
