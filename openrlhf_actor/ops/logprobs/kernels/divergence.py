"""Kernels that stream over the scores of two models, p and q. Logarithms are in base 2."""

import triton
import triton.language as tl

from ...triton_utils import narrowed
from .elementwise import clamp_exponent

# Whose gradient `gradient` computes.
FORWARD_KL = tl.constexpr(0)
REVERSE_KL = tl.constexpr(1)
MIXTURE = tl.constexpr(2)


@triton.jit
def _load(start: tl.tensor, columns: tl.tensor, n_columns: tl.tensor) -> tl.tensor:
    """Loads a row's scores in fp32, with -inf past its end."""
    z = tl.load(start + columns, mask=columns < n_columns, other=0.0).to(tl.float32)
    return tl.where(columns < n_columns, z, float("-inf"))


@triton.jit
def _log2_probs(z: tl.tensor, scale_log2: tl.tensor, norms: tl.tensor, n_rows: tl.tensor) -> tl.tensor:
    """Normalises the scores of the row whose shift `norms` points at."""
    log_p = (z - tl.load(norms)) * scale_log2 - tl.load(norms + n_rows)
    return tl.where(log_p > 0, 0.0, log_p)  # a recomputed score may pass the shift


@triton.jit
def _weighted(p: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Returns `p * values`, and 0 wherever p is."""
    return tl.where(p == 0, 0.0, p * values)


@triton.jit
def _over_mixture(
    log_p: tl.tensor, log_q: tl.tensor, share_p: tl.tensor, share_q: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns log(p / m) and log(q / m), for the mixture `m = share_p * p + share_q * q`."""
    ratio = clamp_exponent(log_q) - clamp_exponent(log_p)
    smaller = tl.exp2(-tl.abs(ratio))
    log_mixture = tl.log2(tl.where(ratio > 0, share_q + share_p * smaller, share_p + share_q * smaller))
    return -log_mixture - tl.maximum(ratio, 0.0), tl.minimum(ratio, 0.0) - log_mixture


@triton.jit(do_not_specialize=["n_rows"])
def norms_and_kl(
    z_p: tl.tensor,
    z_q: tl.tensor,
    n_rows: tl.int32,
    n_columns: tl.tensor,
    stride_p: tl.tensor,
    stride_q: tl.tensor,
    scale_p: tl.tensor,
    scale_q: tl.tensor,
    out: tl.tensor,  # (5, n_rows)
    BLOCK: tl.constexpr,
) -> None:
    """Writes one row's norms and KL(p || q) to `out`, by two online softmaxes."""
    row = tl.program_id(0).to(tl.int64)
    shift_p = tl.full((), -3.4028234663852886e38, tl.float32)  # finite, for rows that start with -inf
    shift_q = tl.full((), -3.4028234663852886e38, tl.float32)
    total_p, total_q = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    gap = tl.zeros((BLOCK,), tl.float32)  # the sum of E_p * (d_p - d_q)
    for first in range(0, n_columns, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        p, q = _load(z_p + row * stride_p, columns, n_columns), _load(z_q + row * stride_q, columns, n_columns)
        new_p, new_q = tl.maximum(shift_p, tl.max(p, 0)), tl.maximum(shift_q, tl.max(q, 0))
        d_p, d_q = (p - new_p) * scale_p, (q - new_q) * scale_q
        moved_p, moved_q = (shift_p - new_p) * scale_p, (shift_q - new_q) * scale_q
        e, rescale = tl.exp2(d_p), tl.exp2(moved_p)
        total_p *= rescale
        gap = tl.where(total_p == 0, 0.0, gap * rescale + total_p * (moved_p - moved_q)) + _weighted(e, d_p - d_q)
        total_p, total_q = total_p + e, total_q * tl.exp2(moved_q) + tl.exp2(d_q)
        shift_p, shift_q = new_p, new_q
    sum_p = tl.sum(total_p, 0)
    log_total_p, log_total_q = tl.log2(sum_p), tl.log2(tl.sum(total_q, 0))
    tl.store(out + row, shift_p)
    tl.store(out + n_rows + row, log_total_p)
    tl.store(out + 2 * n_rows + row, shift_q)
    tl.store(out + 3 * n_rows + row, log_total_q)
    tl.store(out + 4 * n_rows + row, tl.sum(gap, 0) / sum_p + (log_total_q - log_total_p))


@triton.jit(do_not_specialize=["n_rows"], do_not_specialize_on_alignment=["norms"])
def kl_to_mixture(
    z_p: tl.tensor,
    z_q: tl.tensor,
    n_rows: tl.int32,
    n_columns: tl.tensor,
    stride_p: tl.tensor,
    stride_q: tl.tensor,
    scale_p: tl.tensor,
    scale_q: tl.tensor,
    norms: tl.tensor,
    share_p: tl.tensor,
    share_q: tl.tensor,
    partial: tl.tensor,  # (2, n_rows, blocks): summed afterwards, in a fixed order
    BLOCK: tl.constexpr,
) -> None:
    """Writes one block's part of KL(p || m) and KL(q || m) to `partial`."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    log_p = _log2_probs(_load(z_p + row * stride_p, columns, n_columns), scale_p, norms + row, n_rows)
    log_q = _log2_probs(_load(z_q + row * stride_q, columns, n_columns), scale_q, norms + 2 * n_rows + row, n_rows)
    ratio_p, ratio_q = _over_mixture(log_p, log_q, share_p, share_q)
    to = partial + tl.program_id(1)
    tl.store(to + row * tl.num_programs(1), tl.sum(tl.exp2(log_p) * ratio_p, 0))
    tl.store(to + (n_rows + row) * tl.num_programs(1), tl.sum(tl.exp2(log_q) * ratio_q, 0))


@triton.jit(do_not_specialize=["n_rows"], do_not_specialize_on_alignment=["stats", "factors"])
def gradient(
    z_p: tl.tensor,
    z_q: tl.tensor,
    n_rows: tl.int32,
    n_columns: tl.tensor,
    stride_p: tl.tensor,
    stride_q: tl.tensor,
    scale_p: tl.tensor,
    scale_q: tl.tensor,
    stats: tl.tensor,
    share_p: tl.tensor,
    share_q: tl.tensor,
    factors: tl.tensor | None,
    out: tl.tensor,
    out_stride: tl.tensor,
    MODE: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes one block of the divergence's gradient with respect to p's raw logits to `out`, up to a constant."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    z = _load(z_p + row * stride_p, columns, n_columns)
    log_p = _log2_probs(z, scale_p, stats + row, n_rows)
    log_q = _log2_probs(_load(z_q + row * stride_q, columns, n_columns), scale_q, stats + 2 * n_rows + row, n_rows)
    if MODE == FORWARD_KL:
        result = tl.exp2(log_p) - tl.exp2(log_q)
    else:
        if MODE == REVERSE_KL:
            ratio = log_p - log_q
        else:
            ratio, _ = _over_mixture(log_p, log_q, share_p, share_q)
        result = _weighted(tl.exp2(log_p), ratio - tl.load(stats + 4 * n_rows + row))
    if CAPPED:
        result *= 1 - z * z
    if factors is not None:
        result *= tl.load(factors + row)
    tl.store(out + row * out_stride + columns, narrowed(result, out.dtype.element_ty), mask=columns < n_columns)
