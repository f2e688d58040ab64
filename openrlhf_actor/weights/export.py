"""The policy's weights as an inference engine takes them."""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..hf.unwrap import base_model
from .gather import Whole, whole_tensors
from .merge import check_mergeable, merged, unties_head


def inference_weights(model: nn.Module, dtype: torch.dtype | None) -> Iterator[tuple[str, Tensor]]:
    """Not itself a generator, so that a refusal comes at the call."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype={dtype!r} is not a floating-point type; pass one such as torch.float16, or None.")
    check_mergeable(model)
    base = base_model(model)
    if unties_head(base):
        warnings.warn(
            "The adapter makes the head differ from the embedding that it was tied to. An engine that ties them "
            "ignores the head: start it from a folder written by save_pretrained(merge=True).",
            stacklevel=3,
        )
    if dtype is None:
        dtype = torch.float16 if any(p.dtype == torch.float16 for p in model.parameters()) else torch.bfloat16
    return _parameters(merged(base, whole_tensors(model, base)), dtype)


def _parameters(tensors: Iterator[Whole], dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    seen: dict[int, Tensor] = {}  # holds each source, so that its id is not reused
    for name, tensor, source in tensors:
        if isinstance(source, nn.Parameter) and id(source) not in seen:
            seen[id(source)] = source
            yield name, tensor.to(dtype if tensor.is_floating_point() else tensor.dtype).contiguous()
