"""Kernels that find a row's likeliest tokens from the maxima of its groups."""

import triton
import triton.language as tl

from .elementwise import GROUP_SIZE, tanh
from .matmul import multiply

_LOWEST, _HIGHEST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)


@triton.jit(do_not_specialize=["k"])
def largest(
    values: tl.tensor, out: tl.tensor, k: tl.int32, stride: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Writes the columns of one row's `k` largest `values` to `out` (rows, k). Of equal values, the first count."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    value = tl.load(values + row * stride + columns, mask=columns < WIDTH, other=0.0)
    bits = value.to(tl.int32, bitcast=True)
    key = tl.where(value != value, _HIGHEST, bits ^ ((bits >> 31) & _HIGHEST))  # integers in the floats' order
    key = tl.where(columns < WIDTH, key, _LOWEST)

    # Bisection, a bit at a time: `count` keys reach `threshold`, and never fewer than k. Only a tie takes all 32 steps.
    threshold, count = tl.full((), _LOWEST, tl.int32), tl.full((), BLOCK, tl.int32)
    bit = tl.full((), 31, tl.int32)
    while (count > k) & (bit >= 0):
        trial = threshold ^ (1 << bit)
        reached = tl.sum((key >= trial).to(tl.int32), 0)
        threshold, count = tl.where(reached >= k, trial, threshold), tl.where(reached >= k, reached, count)
        bit -= 1

    chosen = key >= threshold
    if count > k:
        tied = (key == threshold).to(tl.int32)
        chosen &= (key > threshold) | (tl.cumsum(tied, 0) <= tl.sum(tied, 0) - (count - k))
    tl.store(out + row * k + tl.cumsum(chosen.to(tl.int32), 0) - 1, columns, mask=chosen)


@triton.jit(do_not_specialize=["n_entries", "per_row", "n_columns"], do_not_specialize_on_alignment=["bias"])
def group_scores(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    groups: tl.tensor,  # every row's `per_row` groups, sorted
    order: tl.tensor,  # where each was before the sort
    out: tl.tensor,  # (n_entries, GROUP_SIZE), in that earlier order
    n_entries: tl.int32,
    per_row: tl.int32,
    n_columns: tl.int32,
    hidden_stride: tl.tensor,
    weight_stride: tl.tensor,
    tanh_scale: tl.tensor | None,
    H: tl.constexpr,
    BM: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """Writes the scores z of BM entries, each a row and a group, with one product for each group among them."""
    # Sorted, the entries share a group's weights. The sums run in the order of `sweep`'s, and so round as they do.
    lanes = tl.program_id(0) * BM + tl.arange(0, BM)
    own = tl.load(groups + lanes, mask=lanes < n_entries, other=-1).to(tl.int32)
    entries = tl.load(order + lanes, mask=lanes < n_entries, other=0)
    starts, within = (entries.to(tl.int32) // per_row).to(tl.int64) * hidden_stride, tl.arange(0, GROUP_SIZE)
    group = tl.max(own, 0)
    while group >= 0:
        members, tokens = (own == group)[:, None], tl.minimum(group * GROUP_SIZE + within, n_columns - 1)
        z = tl.zeros((BM, GROUP_SIZE), tl.float32)
        for k in range(0, H, BK):
            inner = k + tl.arange(0, BK)[None, :]
            x = tl.load(hidden + starts[:, None] + inner, mask=members & (inner < H), other=0.0)
            w = tl.load(weight + tokens.to(tl.int64)[:, None] * weight_stride + inner, mask=inner < H, other=0.0)
            z = multiply(x, w, z)
        if bias is not None:
            z += tl.load(bias + tokens).to(tl.float32)[None, :]
        if tanh_scale is not None:
            z = tanh(z * tanh_scale)
        tl.store(out + entries[:, None] * GROUP_SIZE + within[None, :], z, mask=members)
        group = tl.max(tl.where(own < group, own, -1), 0)
