"""Kernels that touch only a few chosen tokens of each row."""

import triton
import triton.language as tl

from ...triton_utils import narrowed
from .elementwise import tanh
from .matmul import multiply


@triton.jit(do_not_specialize=["n_ids"], do_not_specialize_on_alignment=["bias", "ids"])
def scores(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    ids: tl.tensor,
    out: tl.tensor,
    n_ids: tl.int32,
    hidden_stride: tl.tensor,
    weight_stride: tl.tensor,
    tanh_scale: tl.tensor | None,
    H: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """Writes the scores z of BN of one row's `ids` to `out` (rows, n_ids)."""
    # On tensor cores, with the row padded to their smallest tile, so that they truncate as they do in `sweep`.
    row, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1) * BN + tl.arange(0, BN)
    token = tl.load(ids + row * n_ids + lanes, mask=lanes < n_ids, other=-1)
    copies = tl.arange(0, 16)[:, None]
    acc = tl.zeros((BN, 16), tl.float32)
    for k in range(0, H, BK):
        inner = k + tl.arange(0, BK)[None, :]
        w = tl.load(
            weight + token[:, None] * weight_stride + inner, mask=(token[:, None] >= 0) & (inner < H), other=0.0
        )
        x = tl.load(hidden + (row + copies) * hidden_stride + inner, mask=(copies == 0) & (inner < H), other=0.0)
        acc = multiply(w, x, acc)
    z = tl.sum(acc, 1)
    if bias is not None:
        z += tl.load(bias + token, mask=token >= 0, other=0.0).to(tl.float32)
    if tanh_scale is not None:
        z = tanh(z * tanh_scale)
    tl.store(out + row * n_ids + lanes, z, mask=lanes < n_ids)


@triton.jit(do_not_specialize=["n_ids"], do_not_specialize_on_alignment=["ids"])
def without_repeats(ids: tl.tensor, out: tl.tensor, n_ids: tl.int32, BLOCK: tl.constexpr, STEP: tl.constexpr) -> None:
    """Copies BLOCK of one row's `ids` to `out`, with -1 for each that occurs earlier in the row."""
    start, first = tl.program_id(0).to(tl.int64) * n_ids, tl.program_id(1) * BLOCK
    lanes = first + tl.arange(0, BLOCK)
    token = tl.load(ids + start + lanes, mask=lanes < n_ids, other=-1).to(tl.int32)
    for at in range(0, tl.minimum(first + BLOCK, n_ids), STEP):
        for i in tl.static_range(STEP):
            earlier = tl.load(ids + start + at + i, mask=at + i < n_ids, other=-1).to(tl.int32)
            token = tl.where((token == earlier) & (at + i < lanes), -1, token)
    tl.store(out + start + lanes, token, mask=lanes < n_ids)


@triton.jit
def weighted_row_sums(
    matrix: tl.tensor,
    index: tl.tensor,
    factors: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes or adds one segment's sum of `factors * matrix[index]` to its row of `out`, in a fixed order."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, stop = tl.load(offsets + row), tl.load(offsets + row + 1)
    total, to = tl.zeros((BLOCK,), tl.float32), out + row * WIDTH + columns
    for first in range(start, stop, ROWS):
        entries = first + tl.arange(0, ROWS)[:, None]  # one tile, so that its loads are in flight together
        source = tl.load(index + entries, mask=entries < stop, other=-1)
        factor = tl.load(factors + entries, mask=entries < stop, other=0.0)
        present = (source >= 0) & (columns < WIDTH)[None, :]
        values = tl.load(matrix + source * stride + columns[None, :], mask=present, other=0.0)
        total += tl.sum(values.to(tl.float32) * factor, 0)
    if ADD:
        total += tl.load(to, mask=columns < WIDTH).to(tl.float32)
    tl.store(to, narrowed(total, out.dtype.element_ty), mask=columns < WIDTH)


@triton.jit(
    do_not_specialize=["n_ids", "first_column", "n_columns", "stride"], do_not_specialize_on_alignment=["chunk", "ids"]
)
def clear_columns(
    chunk: tl.tensor,
    ids: tl.tensor,
    n_ids: tl.int32,
    first_column: tl.int32,
    n_columns: tl.int32,
    stride: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Writes 0 at those of one row's `ids` that lie in `chunk`."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    column = tl.load(ids + row * n_ids + lanes, mask=lanes < n_ids, other=-1) - first_column
    zeros = narrowed(tl.zeros((BLOCK,), tl.float32), chunk.dtype.element_ty)
    tl.store(chunk + row * stride + column, zeros, mask=(column >= 0) & (column < n_columns))
