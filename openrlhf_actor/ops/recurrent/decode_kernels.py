"""The Triton kernels behind `decode_convolution` and `decode_recurrence`.

Their time goes into moving the states, which are read once and written once. So there is nothing to tune.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from .. import triton_utils
from ..triton_utils import narrowed, with_unit_stride

CHANNELS = 512  # of a convolution in one program
TILE = 4096  # numbers of a state in one program, which its registers hold
WARPS = 4


@triton.jit
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    windows: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    x_row: tl.tensor,
    ACTIVATE: tl.constexpr,
    C: tl.constexpr,
    W: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, c = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    window, position, real = windows + tl.load(rows + token) * (W * C) + c, tl.load(positions + token), c < C
    new = tl.load(x + token * x_row + c, real, 0.0)
    total = new.to(tl.float32) * tl.load(weight + c * W + W - 1, real, 0.0).to(tl.float32)
    for tap in tl.static_range(W - 1):
        earlier = tl.load(window + (position + 1 + tap) % W * C, real, 0.0)
        total += earlier.to(tl.float32) * tl.load(weight + c * W + tap, real, 0.0).to(tl.float32)
    tl.store(window + position % W * C, new, real)  # the one slot that was not read
    if bias is not None:
        total += tl.load(bias + c, real, 0.0).to(tl.float32)
    if ACTIVATE:
        total *= tl.sigmoid(total)
    tl.store(out + token * C + c, narrowed(total, out.dtype.element_ty), real)


@triton.jit
def _recur(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    states: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    q_row: tl.tensor,
    q_head: tl.tensor,
    k_row: tl.tensor,
    k_head: tl.tensor,
    v_row: tl.tensor,
    v_head: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    BLOCK_DK: tl.constexpr,
    BLOCK_DV: tl.constexpr,
) -> None:
    """One program takes some columns of one head's state, which do not depend on the others."""
    blocks: tl.constexpr = (DV + BLOCK_DV - 1) // BLOCK_DV
    program = tl.program_id(0).to(tl.int64)  # neighbours take neighbouring memory
    token, head = program // (blocks * HEADS), program // blocks % HEADS
    dk, dv = tl.arange(0, BLOCK_DK), program % blocks * BLOCK_DV + tl.arange(0, BLOCK_DV)
    tile = states + (tl.load(rows + token) * HEADS + head) * (DK * DV) + dk[:, None] * DV + dv[None, :]
    real = (dk < DK)[:, None] & (dv < DV)[None, :]

    state = tl.load(tile, real, 0.0) * tl.exp(tl.load(g + token * HEADS + head).to(tl.float32))
    query = tl.load(q + token * q_row + head // GROUP * q_head + dk, dk < DK, 0.0).to(tl.float32)
    key = tl.load(k + token * k_row + head // GROUP * k_head + dk, dk < DK, 0.0).to(tl.float32)
    written = tl.load(v + token * v_row + head * v_head + dv, dv < DV, 0.0).to(tl.float32)
    if beta is not None:
        query *= tl.rsqrt((tl.sum(query * query, 0) + 1e-6) * DK)
        key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
        written = (written - tl.sum(key[:, None] * state, 0)) * tl.load(beta + token * HEADS + head).to(tl.float32)
    state += key[:, None] * written[None, :]
    result = tl.sum(query[:, None] * state, 0)
    tl.debug_barrier()  # several threads may have loaded one number, and all must have before it is overwritten
    tl.store(tile, state, real)
    tl.store(out + (token * HEADS + head) * DV + dv, narrowed(result, out.dtype.element_ty), dv < DV)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, windows: Tensor, rows: Tensor, positions: Tensor, activate: bool
) -> Tensor:
    x, (channels, width) = with_unit_stride(x), weight.shape
    out, block = torch.empty_like(x, memory_format=torch.contiguous_format), min(CHANNELS, next_power_of_2(channels))
    triton_utils.run(
        _convolve,
        (len(x), cdiv(channels, block)),
        x,
        *(x, weight.contiguous(), bias, windows, rows, positions, out, x.stride(0)),
        ACTIVATE=activate,
        C=channels,
        W=width,
        BLOCK=block,
        num_warps=WARPS,
    )
    return out


def recur(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, states: Tensor, rows: Tensor) -> Tensor:
    q, k, v = map(with_unit_stride, (q, k, v))
    (_, key_heads, key_dim), (tokens, heads, value_dim) = k.shape, v.shape
    out, block_dk = v.new_empty(v.shape), next_power_of_2(key_dim)
    block_dv = min(next_power_of_2(value_dim), max(8, TILE // block_dk))
    triton_utils.run(
        _recur,
        (tokens * heads * cdiv(value_dim, block_dv),),
        v,
        *(q, k, v, g.contiguous(), None if beta is None else beta.contiguous(), states, rows, out),
        *(*q.stride()[:2], *k.stride()[:2], *v.stride()[:2]),
        HEADS=heads,
        GROUP=heads // key_heads,
        DK=key_dim,
        DV=value_dim,
        BLOCK_DK=block_dk,
        BLOCK_DV=block_dv,
        num_warps=WARPS,
    )
    return out
