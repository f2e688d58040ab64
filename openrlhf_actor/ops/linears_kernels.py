"""The Triton kernel behind `linears`.

With so few rows a product takes as long as reading its weight, and a narrow one as long as its launch. Each program
takes some columns of one of the weights, where they lie.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from . import triton_utils
from .triton_utils import INTERPRETED, narrowed


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


NARROW, WIDE = Tile(64, 32, 128, 4, 4), Tile(64, 128, 64, 4, 4)
_LEAST_WIDE = 16_384  # columns in all, which then fill the GPU


@triton.jit
def _bias(bias: tl.tensor, n: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    if bias is None:
        return tl.zeros(n.shape, tl.float32)
    else:
        return tl.load(bias + n, (n >= 0) & (n < WIDTH), 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def _products(
    x: tl.tensor,
    rows: tl.tensor,
    weight_0: tl.tensor,
    bias_0: tl.tensor,
    out_0: tl.tensor,
    N_0: tl.constexpr,
    weight_1: tl.tensor,
    bias_1: tl.tensor,
    out_1: tl.tensor,
    N_1: tl.constexpr,
    weight_2: tl.tensor,
    bias_2: tl.tensor,
    out_2: tl.tensor,
    N_2: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # The layers' columns lie side by side, each padded to whole blocks.
    START_1: tl.constexpr = (N_0 + BLOCK_N - 1) // BLOCK_N * BLOCK_N
    START_2: tl.constexpr = START_1 + (N_1 + BLOCK_N - 1) // BLOCK_N * BLOCK_N
    first, weight, out, width, start = tl.program_id(1) * BLOCK_N, weight_0, out_0, N_0, 0
    if first >= START_2:
        weight, out, width, start = weight_2, out_2, N_2, START_2
    elif first >= START_1:
        weight, out, width, start = weight_1, out_1, N_1, START_1
    m, k = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_K)
    columns = first + tl.arange(0, BLOCK_N)
    n = columns - start
    bias = _bias(bias_0, columns, N_0) + _bias(bias_1, columns - START_1, N_1) + _bias(bias_2, columns - START_2, N_2)

    inputs, weights = x + m[:, None] * K + k[None, :], weight + n.to(tl.int64)[None, :] * K + k[:, None]
    is_row, is_column = (m < rows)[:, None], (n < width)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for done in range(0, K, BLOCK_K):
        if K % BLOCK_K:
            a = tl.load(inputs + done, is_row & (k < K - done)[None, :], 0.0)
            b = tl.load(weights + done, is_column & (k < K - done)[:, None], 0.0)
        else:
            a, b = tl.load(inputs + done, is_row, 0.0), tl.load(weights + done, is_column, 0.0)
        if INTERPRETED:  # its bf16 arithmetic is wrong
            a, b = a.to(tl.float32), b.to(tl.float32)
        total = tl.dot(a, b, total)
    result = narrowed(total + bias[None, :], out.dtype.element_ty)
    tl.store(out + m[:, None] * width + n[None, :], result, is_row & is_column)


def multiply(x: Tensor, layers: list[tuple[Tensor, Tensor | None]]) -> list[Tensor]:
    """Two or three contiguous weights, each with its bias."""
    (rows, depth), widths = x.shape, [len(weight) for weight, _ in layers]
    tile = WIDE if sum(widths) >= _LEAST_WIDE else NARROW
    outs = [x.new_empty(rows, width) for width in widths]
    operands = [operand for layer, out in zip(layers, outs, strict=True) for operand in (*layer, out, out.shape[1])]
    triton_utils.run(
        _products,
        (triton.cdiv(rows, tile.rows), sum(triton.cdiv(width, tile.columns) for width in widths)),
        x,
        *(x, rows, *operands, *(x, None, x, 0) * (3 - len(layers))),  # a layer without columns
        K=depth,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.columns,
        BLOCK_K=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return outs
