"""The policy's weights as an inference engine takes them."""

import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..hf.clone import rebuilt
from ..hf.unwrap import base_model
from .gather import Whole, whole_tensors
from .merge import check_mergeable, merged, unties_head

_Dtypes = Callable[[str, Tensor], torch.dtype]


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
    tensors = merged(base, whole_tensors(model, base))
    return _parameters(tensors, _default_dtypes(base) if dtype is None else lambda name, tensor: dtype)


def _default_dtypes(base: Any) -> _Dtypes:
    """16 bits, but fp32 for the weights that a 16-bit model keeps in fp32."""
    present = {parameter.dtype for parameter in base.parameters()}
    half = torch.float16 if torch.float16 in present else torch.bfloat16
    if half in present and not getattr(base, "is_quantized", False):
        bulk = max(base.parameters(), key=lambda parameter: getattr(parameter, "ds_numel", parameter.numel()))
        if bulk.dtype == half:
            return lambda name, tensor: torch.float32 if tensor.dtype == torch.float32 else half
    # Master weights, and those beside quantized ones, may all be fp32. Then the architecture tells which must be.
    model = rebuilt(base, base.config, half)
    patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(half)]
    kept = {
        name
        for name, parameter in model.named_parameters()
        if parameter.dtype == torch.float32 or any(re.search(pattern, name) for pattern in patterns)
    }
    return lambda name, tensor: torch.float32 if name in kept and tensor.dtype == torch.float32 else half


def _parameters(tensors: Iterator[Whole], dtype: _Dtypes) -> Iterator[tuple[str, Tensor]]:
    seen: dict[int, Tensor] = {}  # holds each source, so that its id is not reused
    for name, tensor, source in tensors:
        if isinstance(source, nn.Parameter) and id(source) not in seen:
            seen[id(source)] = source
            yield name, tensor.to(dtype(name, tensor) if tensor.is_floating_point() else tensor.dtype).contiguous()
