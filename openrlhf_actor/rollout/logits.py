"""Has the output layer give only the logits that are sampled from, as precisely as `forward` computes them."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..layers import lm_head
from ..probe import Capabilities

_CHUNK = 1024  # rows of the head that a CPU widens at a time


def last_logits(capabilities: Capabilities, rows: Tensor | None = None) -> AbstractContextManager[None]:
    """A block in which a 16-bit head returns fp32: in bf16 a logit of 40 is off by up to 0.125.

    With `rows`, which are flat positions, it holds one call of the model, and the head works on those alone.
    """
    head = lm_head.install(capabilities.model)
    if head is None or capabilities.logit_transform is None:
        return nullcontext()
    return head.serving(lm_head.HeadRequest(rows, logits=None if head.why_cannot_fuse() else _wide_linear))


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
