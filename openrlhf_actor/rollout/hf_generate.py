"""Runs transformers' `generate`, which knows each family's cache, without the checkpoint's sampling settings."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList

from ..hf.unwrap import base_model
from ..layers import lm_head
from ..probe import Capabilities
from .lockstep import Step

_CHUNK = 1024  # rows of the head that a CPU widens at a time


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
    # Padding repeats a real token: an id that no prompt uses may have a NaN embedding, which a mask does not stop.
    ids, mask = ids.where(mask, ids[:, -1:])[:, start:], mask[:, start:]
    sequences = type(base).generate(
        _front(base, step, ids.device),
        ids,
        attention_mask=mask.long(),
        generation_config=GenerationConfig(use_cache=True, pad_token_id=int(ids[0, -1]), **settings),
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


def unrounded_logits(capabilities: Capabilities) -> AbstractContextManager[None]:
    """A block in which a 16-bit head returns fp32, as in `forward`. In bf16 a logit of 40 is off by up to 0.125."""
    head = lm_head.install(capabilities.model)
    if head is None or capabilities.logit_transform is None or head.why_cannot_fuse():
        return nullcontext()
    return head.serving(lm_head.HeadRequest(logits=_wide_linear))


def _wide_linear(layer: Any, hidden: Tensor) -> Tensor:
    """The linear `layer`, with an fp32 result."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else layer.weight.dtype
    rows, weight = hidden.flatten(0, -2).to(dtype), layer.weight.to(dtype)
    with torch.autocast(device, enabled=False):
        if weight.element_size() >= 4:
            logits = rows @ weight.T
        elif weight.is_cuda:
            logits = torch.mm(rows, weight.T, out_dtype=torch.float32)
        else:
            logits = torch.cat([rows.float() @ chunk.float().T for chunk in weight.split(_CHUNK)], 1)
    return (logits if layer.bias is None else logits + layer.bias).unflatten(0, hidden.shape[:-1])
