"""Runs transformers' `generate`, which knows each family's cache, without the checkpoint's sampling settings."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList

from ..distributed.sharding import without_fsdp
from ..hf.unwrap import base_model
from ..layers import lm_head
from ..probe import Capabilities
from .lockstep import Step

_SLAB = 1024  # rows of the head that a CPU widens at a time


def decode(
    capabilities: Capabilities,
    step: Step,
    ids: Tensor,
    mask: Tensor,
    adjust: Callable[[Tensor], Tensor],
    **settings: Any,
) -> Tensor:
    """The new tokens, (B, at most max_new_tokens). `adjust` gets each step's fp32 logits (B, V) before any cut-off."""
    base = base_model(capabilities.model)
    start = ids.shape[1] - int(mask.sum(1).max())  # columns of nothing but padding
    ids, mask = ids[:, start:], mask[:, start:]
    sequences = type(base).generate(
        _front(base, step, ids.device),
        ids,
        attention_mask=mask.long(),
        generation_config=GenerationConfig(use_cache=True, pad_token_id=0, **settings),  # any model can embed 0
        logits_processor=LogitsProcessorList([lambda _, logits: adjust(logits)]),
        synced_gpus=False,
    )
    return sequences[:, ids.shape[1] :]


def _front(base: Any, step: Step, device: torch.device) -> Any:
    """A shallow copy of the model for `generate` to drive.

    On the model itself, `generate` would fill every unset option from the checkpoint's generation config, and
    would call the model from inside the wrappers that gather its weights.
    """
    front: Any = object.__new__(type(base))
    vars(front).update({**vars(base), **vars(nn.Module())})  # without the hooks, which `step` runs
    vars(front).update(
        _modules=base._modules,
        _parameters={"device": nn.Parameter(torch.empty(0, device=device))},  # sharded weights may rest elsewhere
        training=False,
        generation_config=GenerationConfig(),
        forward=functools.wraps(type(base).forward.__get__(base))(lambda **inputs: step(**inputs)),
    )
    return front


@contextmanager
def unrounded_logits(capabilities: Capabilities) -> Iterator[None]:
    """A 16-bit head returns fp32, as it does in `forward`. In bf16 a logit of 40 is otherwise off by up to 0.125."""
    layer = lm_head.output_layer(capabilities.model)
    if layer is None or capabilities.logit_transform is None or not lm_head.is_fusable(layer):
        yield
        return
    with lm_head.replaced(layer, functools.partial(_wide_linear, without_fsdp(layer)), lambda logits: logits):
        yield


def _wide_linear(layer: Any, hidden: Tensor) -> Tensor:
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else layer.weight.dtype
    rows, weight = hidden.flatten(0, -2).to(dtype), layer.weight.to(dtype)
    with torch.autocast(device, enabled=False):
        if weight.element_size() >= 4:
            logits = rows @ weight.T
        elif weight.is_cuda:
            logits = torch.mm(rows, weight.T, out_dtype=torch.float32)
        else:
            logits = torch.cat([rows.float() @ slab.float().T for slab in weight.split(_SLAB)], 1)
    return (logits if layer.bias is None else logits + layer.bias).unflatten(0, hidden.shape[:-1])
