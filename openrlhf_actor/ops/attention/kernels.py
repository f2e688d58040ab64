"""The Triton kernel behind `reference.sum_rows`."""

import triton
import triton.language as tl
from torch import Tensor

from ..triton_utils import narrowed, run_by_row, with_unit_stride


@triton.jit(do_not_specialize_on_alignment=["order", "offsets"])
def _sum_rows(
    matrix: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    out_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    at, stop = tl.load(offsets + row), tl.load(offsets + row + 1)
    while at < stop:
        source = matrix + tl.load(order + at).to(tl.int64) * stride
        total += tl.load(source + columns, mask=columns < WIDTH).to(tl.float32)
        at += 1
    tl.store(out + row * out_stride + columns, narrowed(total, out.dtype.element_ty), mask=columns < WIDTH)


def sum_rows(matrix: Tensor, order: Tensor, offsets: Tensor, out: Tensor) -> None:
    matrix = with_unit_stride(matrix)
    run_by_row(_sum_rows, out, matrix, order, offsets, out, matrix.stride(0), out.stride(0))
