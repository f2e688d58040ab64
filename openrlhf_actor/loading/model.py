"""Loads a model, or takes a built one."""

import os

from torch import nn
from transformers import AutoModelForCausalLM

from .. import attention
from ..wrappers import base_model
from .options import LoadOptions

_MISSING = (
    "load_in_4bit",
    "lora_rank",
    "ds_config",
    "use_liger_kernel",
    "experts_implementation",
    "freeze_visual_encoder",
)


def load(source: str | os.PathLike[str] | nn.Module, options: LoadOptions) -> nn.Module:
    if asked := [name for name in _MISSING if getattr(options, name)]:
        raise NotImplementedError(f"{asked} are not available; leave them out.")
    attention.check_choice(options.attention, options.packing_samples)
    if isinstance(source, nn.Module):
        model = source
    else:
        model = AutoModelForCausalLM.from_pretrained(
            os.fspath(source),
            dtype=options.dtype,
            attn_implementation=None if options.packing_samples else options.attention,
            device_map=options.device_map,
            trust_remote_code=options.trust_remote_code,
            **(options.model_kwargs or {}),
        )
    attention.prepare(base_model(model), options.attention, options.packing_samples)
    return model
