"""Keeps a checkpointed layer's input in host memory until its backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

OFFLOAD = "_openrlhf_actor_offload"  # on a checkpointed layer
# PyTorch's allocator keeps pinned memory for reuse, but rounds each block up to a power of two.
_CHUNK_BYTES = 1 << 26


class _OnHost(NamedTuple):
    chunks: list[Tensor]
    shape: torch.Size
    device: torch.device


def offloading(hidden: Tensor) -> saved_tensors_hooks:
    """A block in which autograd saves `hidden` in host memory, and other tensors as usual."""
    place = hidden.data_ptr(), hidden.shape  # not the tensor, which the hooks would keep alive

    def pack(tensor: Tensor) -> Any:
        is_hidden = type(tensor) is Tensor and (tensor.data_ptr(), tensor.shape) == place
        # A weight is held as the object that it is, so that ZeRO-3 and FSDP can release it and fill it again.
        return _to_host(tensor) if is_hidden else tensor if tensor.is_leaf else tensor.detach()

    return saved_tensors_hooks(pack, lambda saved: _from_host(saved) if isinstance(saved, _OnHost) else saved)


def _to_host(tensor: Tensor) -> _OnHost:
    # The copies run on the compute stream, so they need no events and hold no memory on the device.
    parts = tensor.detach().flatten().split(_CHUNK_BYTES // tensor.element_size())
    chunks = [torch.empty_like(part, device="cpu", pin_memory=part.is_cuda) for part in parts]
    for chunk, part in zip(chunks, parts, strict=True):
        chunk.copy_(part, non_blocking=True)
    return _OnHost(chunks, tensor.shape, tensor.device)


def _from_host(saved: _OnHost) -> Tensor:
    tensor = torch.empty(saved.shape, dtype=saved.chunks[0].dtype, device=saved.device)
    for part, chunk in zip(tensor.view(-1).split(len(saved.chunks[0])), saved.chunks, strict=True):
        part.copy_(chunk, non_blocking=True)
    return tensor
