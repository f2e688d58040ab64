"""Launches the kernels, behind the same functions as `twins.py`."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from ... import triton_utils
from ...triton_utils import with_unit_stride
from ..softmax import Form
from . import products, streams, tiling

BLOCK_ROWS = 16384
SLAB_COLUMNS = 8192
PULL_BYTES = 5 << 28  # 4,096 rows of the largest common vocabularies
_STREAM = 4096  # elements that one block of a streaming kernel holds


def _aligned(matrix: Tensor) -> bool:
    row_bytes = matrix.stride(0) * matrix.element_size()
    return matrix.data_ptr() % 16 == 0 and row_bytes % 16 == 0 and matrix.stride(0) >= matrix.shape[1]


def label_scores(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, form: Form) -> Tensor:
    tiling.describe(hidden.device)
    hidden, weight, bias = (
        with_unit_stride(hidden),
        with_unit_stride(weight),
        None if bias is None else with_unit_stride(bias),
    )
    rows, width = hidden.shape
    out = hidden.new_empty(rows, dtype=torch.float32)
    args = hidden, weight, bias, labels, out, rows, hidden.stride(0), weight.stride(0), form.squash
    depth = 32 if hidden.dtype == torch.float32 else 64
    triton_utils.run(products.label_scores, (cdiv(rows, 64),), hidden, *args, H=width, BM=64, BK=depth)
    return out


def _sweep(
    mode: Any,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    form: Form,
    labels: Tensor | None = None,
    shift: Tensor | None = None,
    terms: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns each column tile's reductions, (tiles, fields, N)."""
    hidden, weight, bias = (
        with_unit_stride(hidden),
        with_unit_stride(weight),
        None if bias is None else with_unit_stride(bias),
    )
    (rows, width), columns = hidden.shape, len(weight)
    gpu = tiling.describe(hidden.device)
    tile = tiling.choose(gpu, hidden.dtype, _aligned(hidden) and _aligned(weight), form.softcap is not None)
    fields = {products.MAXIMUM.value: 1, products.SUMS.value: 2, products.GRADIENT.value: 0}[mode.value]
    partial = hidden.new_empty(cdiv(columns, tile.columns), fields, rows, dtype=torch.float32)

    def operand(matrix: Tensor | None, *block: int) -> Any:
        return TensorDescriptor.from_tensor(matrix, list(block)) if tile.tma and matrix is not None else matrix

    triton_utils.run(
        products.sweep,
        (min(cdiv(rows, tile.rows) * len(partial), gpu.processors * tile.resident),),
        hidden,
        operand(hidden, tile.rows, tile.depth),
        operand(weight, tile.columns, tile.depth),
        bias,
        labels,
        shift,
        terms,
        partial if fields else None,
        operand(out, tile.rows, tile.columns),
        rows,
        columns,
        hidden.stride(0),
        weight.stride(0),
        0 if out is None else out.stride(0),
        form.gain,
        form.squash,
        H=width,
        MODE=mode.value,
        TMA=tile.tma,
        BM=tile.rows,
        BN=tile.columns,
        BK=tile.depth,
        GROUP=tiling.group(tile, width * hidden.element_size()),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return partial


def max_scores(hidden: Tensor, weight: Tensor, bias: Tensor | None, form: Form) -> Tensor:
    return _sweep(products.MAXIMUM, hidden, weight, bias, form).amax((0, 1))


def exp_sums(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, shift: Tensor, form: Form, out: Tensor | None
) -> Tensor:
    return _sweep(products.SUMS, hidden, weight, bias, form, labels, shift, out=out).sum(0)


def recompute_gradient(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    shift: Tensor,
    terms: Tensor,
    form: Form,
    out: Tensor,
) -> None:
    _sweep(products.GRADIENT, hidden, weight, bias, form, labels, shift, terms.contiguous(), out)


def reweigh(kept: Tensor, index: Tensor, labels: Tensor, terms: Tensor, out: Tensor) -> None:
    rows, columns = out.shape
    args = kept, index, labels, terms.contiguous(), out, rows, cdiv(columns, 16) * 16, kept.stride(0), out.stride(0)
    triton_utils.run(streams.reweigh, (rows, cdiv(columns, _STREAM)), kept, *args, BLOCK=_STREAM, num_warps=8)


def _over_logits(kernel: Any, splits: int, logits: Tensor, form: Form, *tensors: Tensor) -> None:
    tiling.describe(logits.device)
    logits = with_unit_stride(logits)
    outer, inner, vocabulary = logits.shape
    if outer * inner:
        align = 8 if vocabulary % 8 == logits.stride(0) % 8 == logits.stride(1) % 8 == 0 else 1
        args = logits, *tensors, outer * inner, inner, logits.stride(0) // align, logits.stride(1) // align, form.gain
        triton_utils.run(
            kernel, (outer * inner, splits), logits, *args, V=vocabulary, ALIGN=align, BLOCK=_STREAM, num_warps=8
        )


def logit_sums(logits: Tensor, labels: Tensor, form: Form) -> Tensor:
    out = logits.new_zeros(4, len(labels), dtype=torch.float32)
    _over_logits(streams.logit_sums, 1, logits, form, labels, out)
    return out


def logit_gradient(logits: Tensor, labels: Tensor, shift: Tensor, terms: Tensor, form: Form, out: Tensor) -> None:
    _over_logits(streams.logit_gradient, cdiv(logits.shape[-1], _STREAM), logits, form, labels, shift, terms, out)


def scale_rows(matrix: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    matrix, out = with_unit_stride(matrix), matrix.new_empty(matrix.shape, dtype=dtype)
    triton_utils.run_by_row(streams.scale_rows, out, matrix, factors, out, matrix.stride(0))
    return out
