"""The policy's weights as an inference engine takes them."""

import re
import warnings
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..hf.clone import rebuilt
from ..hf.unwrap import base_model
from . import drafts
from .checkpoint_layout import CheckpointLayout
from .gather import Whole, compute_device, whole_tensors
from .merge import check_mergeable, merged, unties_head

_Dtypes = Callable[[str, Tensor], torch.dtype]


def inference_weights(model: nn.Module, dtype: torch.dtype | None, names: str) -> Iterator[tuple[str, Tensor]]:
    """Not itself a generator, so that a refusal comes at the call."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype={dtype!r} is not a floating-point type; pass one such as torch.float16, or None.")
    if names not in ("model", "checkpoint"):
        raise ValueError(f'names={names!r} is unknown; pass "model", or "checkpoint" for what vLLM and SGLang load.')
    base, tensors = _merged_state(model)
    dtypes = _default_dtypes(base) if dtype is None else lambda name, tensor: dtype
    if names == "model":
        return _parameters(tensors, dtypes)

    def cast(item: Whole) -> Whole:
        keeps = not item.tensor.is_floating_point() or (dtype is None and not isinstance(item.source, nn.Parameter))
        return item if keeps else item._replace(tensor=item.tensor.to(dtypes(item.name, item.tensor)))

    layout = CheckpointLayout(base)
    pairs = ((item.name, item.tensor) for item in layout.convert(map(cast, tensors)))
    return chain(pairs, _drafts(base, layout, dtype, compute_device(model)))


def weights_of_one_dtype(model: nn.Module, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Returns the checkpoint's tensors for an engine that has loaded it, and accepts updates only in `dtype`.

    Frozen fp32 weights, buffers of another type and multi-token prediction layers are left out. No optimizer changes
    them, so the engine's own are exact, where a cast would round a router or its bias.
    """
    base, tensors = _merged_state(model)
    layout = CheckpointLayout(base)
    exact = {id(p) for p in base.parameters() if p.dtype == torch.float32 and not p.requires_grad}
    # A merged weight has a source of its own. One that is converted may be joined with a trained one.
    items = layout.convert(item for item in tensors if id(item.source) not in exact or layout.converts(item.name))
    return (
        (item.name, item.tensor.to(dtype))
        for item in items
        if item.tensor.dtype == dtype or (isinstance(item.source, nn.Parameter) and item.tensor.is_floating_point())
    )


def _merged_state(model: nn.Module) -> tuple[Any, Iterator[Whole]]:
    """Returns the transformers model, and its tensors with the adapters merged."""
    check_mergeable(model)
    base = base_model(model)
    if unties_head(base):
        warnings.warn(
            "The adapter makes the head differ from the embedding that it was tied to. An engine that ties them "
            "ignores the head: start it from a folder written by save_pretrained(merge=True).",
            stacklevel=4,
        )
    return base, merged(base, whole_tensors(model, base))


def _drafts(
    base: Any, layout: CheckpointLayout, dtype: torch.dtype | None, device: torch.device | None
) -> Iterator[tuple[str, Tensor]]:
    """Copies of the multi-token prediction layers that a save takes over from the model's checkpoint."""
    for name, tensor in drafts.take_over(base, layout.writer).items():
        yield name, tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None, copy=True)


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
