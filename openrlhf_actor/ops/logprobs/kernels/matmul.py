"""Kernels that multiply hidden states by the head's weight and reduce the result in registers.

Nothing is specialised on a size or an address that moves with the token count.
"""

import triton
import triton.language as tl

from ...triton_utils import INTERPRETED, narrowed
from .elementwise import GROUP_SIZE, clamp_exponent, load_coefs, tanh

# What `sweep` does with a tile of scores.
MAXIMUM = tl.constexpr(0)
SUMS = tl.constexpr(1)
GRADIENT = tl.constexpr(2)


@triton.jit
def multiply(x: tl.tensor, w: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Returns `acc + x @ w.T`."""
    if INTERPRETED:  # its bf16 arithmetic is wrong
        return tl.dot(x.to(tl.float32), w.to(tl.float32).T, acc, input_precision="ieee")
    elif x.dtype == tl.float32:
        return tl.dot(x, w.T, acc, input_precision="tf32x3")
    else:
        return tl.dot(x, w.T, acc)


@triton.jit
def _load_rows(base: tl.tensor, offsets: tl.tensor, k: tl.tensor, H: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    """Loads columns `k` to `k + BK` of the rows that start at `offsets`, with zeros past H."""
    inner = k + tl.arange(0, BK)[None, :]
    if H % BK == 0:
        return tl.load(base + offsets[:, None] + inner)
    else:
        return tl.load(base + offsets[:, None] + inner, mask=inner < H, other=0.0)


@triton.jit(do_not_specialize=["n_rows"], do_not_specialize_on_alignment=["bias", "labels"])
def label_scores(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    labels: tl.tensor,
    out: tl.tensor,
    n_rows: tl.int32,
    hidden_stride: tl.tensor,
    weight_stride: tl.tensor,
    tanh_scale: tl.tensor | None,
    H: tl.constexpr,
    BM: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """Writes the score z of each row's label to `out` (n_rows,)."""
    # The diagonal of a small product: tensor cores truncate as they accumulate, and that bias
    # cancels only if the label's score takes the same path as the others.
    lanes = tl.arange(0, BM)
    rows = tl.minimum(tl.program_id(0) * BM + lanes, n_rows - 1)
    label = tl.load(labels + rows)
    acc = tl.zeros((BM, BM), tl.float32)
    for k in range(0, H, BK):
        x = _load_rows(hidden, rows.to(tl.int64) * hidden_stride, k, H, BK)
        acc = multiply(x, _load_rows(weight, label * weight_stride, k, H, BK), acc)
    z = tl.sum(tl.where(lanes[:, None] == lanes[None, :], acc, 0.0), 1)
    if bias is not None:
        z += tl.load(bias + label).to(tl.float32)
    if tanh_scale is not None:
        z = tanh(z * tanh_scale)
    tl.store(out + rows, z)


@triton.jit(
    do_not_specialize=["n_rows", "n_columns"],
    do_not_specialize_on_alignment=["bias", "labels", "shift", "coefs", "partial", "maxima"],
)
def sweep(
    hidden: tl.tensor,  # hidden, weight and out are tensor descriptors under TMA, else pointers
    weight: tl.tensor,
    bias: tl.tensor | None,
    labels: tl.tensor | None,
    shift: tl.tensor | None,
    coefs: tl.tensor | None,
    partial: tl.tensor | None,  # (column tiles, 1 or 2, n_rows): summed afterwards, in a fixed order
    out: tl.tensor | None,
    maxima: tl.tensor | None,  # (n_rows, whole groups)
    n_rows: tl.int32,
    n_columns: tl.int32,
    hidden_stride: tl.tensor,
    weight_stride: tl.tensor,
    out_stride: tl.tensor,
    scale_log2: tl.tensor,
    tanh_scale: tl.tensor | None,
    H: tl.constexpr,
    MODE: tl.constexpr,
    TMA: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Computes the scores z tile by tile, and reduces or transforms each tile as MODE says.

    MAXIMUM writes each row's largest z to `partial`. SUMS writes the sums of E and E * d there, and E to `out` if
    given. GRADIENT writes the raw logits' gradient to `out`. `maxima`, if given, receives each group's largest z.
    """
    row_tiles, column_tiles = tl.cdiv(n_rows, BM), tl.cdiv(n_columns, BN)
    # A second counter keeps the epilogue independent of the prologue, so the next tile's loads overlap it.
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=TMA):
        i, j = _tile_coordinates(tile, row_tiles, column_tiles, GROUP)
        z = tl.zeros((BM, BN), tl.float32)
        for k in range(0, H, BK):
            if TMA:
                x, w = hidden.load([i * BM, k]), weight.load([j * BN, k])
            else:
                x = _load_rows(hidden, _clamped(i, BM, n_rows).to(tl.int64) * hidden_stride, k, H, BK)
                w = _load_rows(weight, _clamped(j, BN, n_columns).to(tl.int64) * weight_stride, k, H, BK)
            z = multiply(x, w, z)

        finished += tl.num_programs(0)
        i, j = _tile_coordinates(finished, row_tiles, column_tiles, GROUP)
        rows, lanes = _clamped(i, BM, n_rows), tl.arange(0, BN)[None, :]
        real_row, real_column = i * BM + tl.arange(0, BM) < n_rows, lanes < n_columns - j * BN
        if bias is not None:
            z += tl.load(bias + _clamped(j, BN, n_columns)).to(tl.float32)[None, :]
        if tanh_scale is not None:
            z = tanh(z * tanh_scale)
        if maxima is not None:
            groups, n_groups = j * (BN // GROUP_SIZE) + tl.arange(0, BN // GROUP_SIZE), n_columns // GROUP_SIZE
            tl.store(
                maxima + rows.to(tl.int64)[:, None] * n_groups + groups[None, :],
                tl.max(tl.reshape(z, (BM, BN // GROUP_SIZE, GROUP_SIZE)), 2),
                mask=real_row[:, None] & (groups < n_groups)[None, :],
            )

        if MODE == MAXIMUM:
            tl.store(partial + j * n_rows + rows, tl.max(tl.where(real_column, z, float("-inf")), 1), mask=real_row)
        else:
            d = (z - tl.load(shift + rows)[:, None]) * scale_log2
            if bias is not None:  # it may hold -inf
                d = clamp_exponent(d)
            is_label = lanes == (tl.load(labels + rows).to(tl.int32) - j * BN)[:, None]
            e = tl.exp2(d)
            if MODE == SUMS:
                e = tl.where(is_label | ~real_column, 0.0, e)
                tl.store(partial + 2 * j * n_rows + rows, tl.sum(e, 1), mask=real_row)
                tl.store(partial + (2 * j + 1) * n_rows + rows, tl.sum(e * d, 1), mask=real_row)
            if tanh_scale is not None:
                e *= 1 - z * z
            if MODE == GRADIENT:
                exp_coef, entropy_coef, label_grad = load_coefs(coefs, n_rows, rows)
                e = tl.where(is_label, label_grad[:, None], e * (exp_coef[:, None] + entropy_coef[:, None] * d))
            if out is not None:
                if TMA:
                    out.store([i * BM, j * BN], narrowed(e, out.dtype))
                else:  # rows of `out` are padded to whole tiles
                    to = out + rows.to(tl.int64)[:, None] * out_stride + j * BN + lanes
                    tl.store(to, narrowed(e, out.dtype.element_ty), mask=real_row[:, None])


@triton.jit
def _clamped(tile: tl.tensor, SIZE: tl.constexpr, limit: tl.tensor) -> tl.tensor:
    """Returns a tile's indices, with those past the end replaced by `limit - 1`."""
    return tl.minimum(tile * SIZE + tl.arange(0, SIZE), limit - 1)


@triton.jit
def _tile_coordinates(
    tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the row and column of the tile numbered `tile`."""
    # GROUP row tiles cross the vocabulary together, so that they stay in L2.
    first = tile // (GROUP * column_tiles) * GROUP
    height = tl.minimum(row_tiles - first, GROUP)
    within = tile % (GROUP * column_tiles)
    return first + within % height, within // height
