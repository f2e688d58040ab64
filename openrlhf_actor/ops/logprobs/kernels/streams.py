"""Kernels that stream over a matrix already in memory: logits, a kept slab of E, or gradients."""

import triton
import triton.language as tl

from ...triton_utils import narrowed
from .elementary import FLOOR, floored, load_terms


@triton.jit(do_not_specialize=["n_rows"], do_not_specialize_on_alignment=["index", "labels", "terms"])
def reweigh(
    kept: tl.tensor,
    index: tl.tensor,
    labels: tl.tensor,
    terms: tl.tensor,
    out: tl.tensor,
    n_rows: tl.int32,
    n_columns: tl.tensor,  # rounded up into the rows' padding, so that accesses are vectors
    kept_stride: tl.tensor,
    out_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    base, tilt, at_label = load_terms(terms, n_rows, row)
    source = kept + tl.load(index + row) * kept_stride
    e = tl.load(source + columns, mask=columns < n_columns, other=0.0).to(tl.float32)
    gradient = e * (base + tilt * tl.where(e > 0, tl.log2(tl.abs(e)), FLOOR))
    gradient = tl.where(columns == tl.load(labels + row).to(tl.int32), at_label, gradient)
    tl.store(out + row * out_stride + columns, narrowed(gradient, out.dtype.element_ty), mask=columns < n_columns)


@triton.jit
def _row_start(
    logits: tl.tensor,
    row: tl.tensor,
    inner: tl.tensor,
    outer_stride: tl.tensor,
    inner_stride: tl.tensor,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    return logits + (row // inner * outer_stride + row % inner * inner_stride) * ALIGN


_MOVING = ["n_rows", "inner", "outer_stride", "inner_stride"]


@triton.jit(do_not_specialize=_MOVING, do_not_specialize_on_alignment=["labels"])
def logit_sums(
    logits: tl.tensor,
    labels: tl.tensor,
    out: tl.tensor,  # (4, n_rows), zeroed
    n_rows: tl.int32,
    inner: tl.int32,
    outer_stride: tl.int64,  # both strides count in ALIGN elements
    inner_stride: tl.int64,
    gain: tl.tensor,
    V: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    label = tl.load(labels + row).to(tl.int32)
    if label >= 0:
        start = _row_start(logits, row, inner, outer_stride, inner_stride, ALIGN)
        shift = tl.full((), -3.4028234663852886e38, tl.float32)  # finite, for rows that start with -inf
        others, moment = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
        for first in range(0, V, BLOCK):
            columns = first + tl.arange(0, BLOCK)
            z = tl.load(start + columns, mask=columns < V, other=0.0).to(tl.float32)
            z = tl.where(columns < V, z, float("-inf"))
            raised = tl.maximum(shift, tl.max(z, 0))
            drop, d = floored((shift - raised) * gain), floored((z - raised) * gain)
            e = tl.where(columns == label, 0.0, tl.exp2(d))
            moment = (moment + others * drop) * tl.exp2(drop) + e * d
            others = others * tl.exp2(drop) + e
            shift = raised
        tl.store(out + row, tl.load(start + label).to(tl.float32))
        tl.store(out + n_rows + row, shift)
        tl.store(out + 2 * n_rows + row, tl.sum(others, 0))
        tl.store(out + 3 * n_rows + row, tl.sum(moment, 0))


@triton.jit(do_not_specialize=_MOVING, do_not_specialize_on_alignment=["labels", "shift", "terms"])
def logit_gradient(
    logits: tl.tensor,
    labels: tl.tensor,
    shift: tl.tensor,
    terms: tl.tensor,
    out: tl.tensor,
    n_rows: tl.int32,
    inner: tl.int32,
    outer_stride: tl.int64,
    inner_stride: tl.int64,
    gain: tl.tensor,
    V: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    label = tl.load(labels + row).to(tl.int32)
    gradient = tl.zeros((BLOCK,), tl.float32)
    if label >= 0:
        base, tilt, at_label = load_terms(terms, n_rows, row)
        start = _row_start(logits, row, inner, outer_stride, inner_stride, ALIGN)
        z = tl.load(start + columns, mask=columns < V, other=0.0).to(tl.float32)
        d = floored((z - tl.load(shift + row)) * gain)
        gradient = tl.where(columns == label, at_label, tl.exp2(d) * (base + tilt * d))
    tl.store(out + row * V + columns, narrowed(gradient, out.dtype.element_ty), mask=columns < V)


@triton.jit(do_not_specialize_on_alignment=["factors"])
def scale_rows(
    matrix: tl.tensor, factors: tl.tensor, out: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    scaled = tl.load(matrix + row * stride + columns, mask=columns < WIDTH).to(tl.float32) * tl.load(factors + row)
    tl.store(out + row * WIDTH + columns, narrowed(scaled, out.dtype.element_ty), mask=columns < WIDTH)
