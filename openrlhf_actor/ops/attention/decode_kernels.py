"""The Triton kernels behind `decode_attention`.

PyTorch's FlashAttention would need a write, two calls and a merge for a cache in two parts, and has no softcap, sinks
or fp32. Here one program takes all the query heads of a row's KV head as one block, and a share of the keys.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from .. import triton_utils
from ..triton_utils import INTERPRETED, narrowed, with_unit_stride
from .segments import Options

MAX_SPLITS = 16
TILE_BYTES = 16 << 10  # of keys and values in one stage
WARPS, STAGES = 2, 3
RESIDENT = 4  # programs that then fit a multiprocessor
_LOWEST = tl.constexpr(-1e30)  # finite, so that a share without keys gives no NaN


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if INTERPRETED or a.dtype == tl.float32:  # the interpreter's bf16 arithmetic is wrong
        return tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee")
    else:
        return tl.dot(a, b)


@triton.jit
def _scaled(products: tl.tensor, scale: tl.tensor, softcap: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    if CAPPED:
        return softcap * (2 * tl.sigmoid(products * (2 * scale / softcap)) - 1)  # tanh
    else:
        return products * scale


@triton.jit(do_not_specialize=["window"])
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    spans: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,  # (B, Hq, splits, DV)
    lse: tl.tensor,  # (B, Hq, splits), or None for one split
    q_row: tl.tensor,
    q_head: tl.tensor,
    k_row: tl.tensor,
    k_head: tl.tensor,
    v_row: tl.tensor,
    v_head: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    CAPPED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row, head, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    members, d, dv = tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_DV)
    heads, real = head * GROUP + members, members < GROUP
    span = spans + 4 * row
    prompt_length, position = tl.load(span + 1).to(tl.int32), tl.load(span + 3).to(tl.int32)
    # Key j lies in slot j plus one of these.
    prompt_shift, response_shift = tl.load(span), tl.load(span + 2) - prompt_length
    keys += head * D
    values += head * DV
    query = tl.load(q + row * q_row + heads[:, None] * q_head + d[None, :], real[:, None] & (d < D)[None, :], 0.0)

    top = tl.full((BLOCK_G,), _LOWEST, tl.float32)
    total = tl.zeros((BLOCK_G,), tl.float32)
    mixed = tl.zeros((BLOCK_G, BLOCK_DV), tl.float32)
    oldest = tl.maximum(position - window + 1, 0)
    share = tl.cdiv(position - oldest, splits * BLOCK_N) * BLOCK_N
    start = oldest + split * share
    stop = tl.minimum(start + share, position)
    for first in range(start, stop, BLOCK_N):
        j = first + tl.arange(0, BLOCK_N)
        slots, seen = j + tl.where(j < prompt_length, prompt_shift, response_shift), j < stop
        key = tl.load(keys + slots[:, None] * (KV_HEADS * D) + d[None, :], seen[:, None] & (d < D)[None, :], 0.0)
        value = tl.load(
            values + slots[:, None] * (KV_HEADS * DV) + dv[None, :], seen[:, None] & (dv < DV)[None, :], 0.0
        )
        scores = tl.where(seen[None, :], _scaled(_dot(query, tl.trans(key)), scale, softcap, CAPPED), -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total = total * decay + tl.sum(weights, 1)
        mixed = mixed * decay[:, None] + _dot(narrowed(weights, value.dtype), value)
        top = higher

    if split == splits - 1:  # the new token, which no program reads from the cache, and the sink
        new_key = tl.load(k + row * k_row + head * k_head + d, d < D, 0.0)
        new_value = tl.load(v + row * v_row + head * v_head + dv, dv < DV, 0.0)
        tl.store(keys + (response_shift + position) * (KV_HEADS * D) + d, new_key, d < D)
        tl.store(values + (response_shift + position) * (KV_HEADS * DV) + dv, new_value, dv < DV)
        own = _scaled(tl.sum(query.to(tl.float32) * new_key.to(tl.float32)[None, :], 1), scale, softcap, CAPPED)
        sink = tl.full((BLOCK_G,), -float("inf"), tl.float32)
        if sinks is not None:
            sink = tl.load(sinks + heads, real, 0.0).to(tl.float32)
        highest = tl.maximum(top, tl.maximum(own, sink))
        weight, rest = tl.exp(own - highest), tl.exp(top - highest)
        total = total * rest + weight + tl.exp(sink - highest)
        mixed = mixed * rest[:, None] + weight[:, None] * new_value.to(tl.float32)[None, :]
        top = highest

    total = tl.where(total == 0, 1.0, total)
    at = (row * (KV_HEADS * GROUP) + heads) * splits + split
    result = narrowed(mixed / total[:, None], out.dtype.element_ty)
    tl.store(out + at[:, None] * DV + dv[None, :], result, real[:, None] & (dv < DV)[None, :])
    if lse is not None:
        tl.store(lse + at, top + tl.log(total), real)


@triton.jit(do_not_specialize=["splits"])
def _combine(
    parts: tl.tensor,
    lse: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    DV: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_DV: tl.constexpr,
) -> None:
    head, s, dv = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_DV)
    at, real = head * splits + s, s < splits
    sizes = tl.load(lse + at, real, -float("inf"))
    weights = tl.exp(sizes - tl.max(sizes, 0))
    part = tl.load(parts + at[:, None] * DV + dv[None, :], real[:, None] & (dv < DV)[None, :], 0.0)
    result = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + head * DV + dv, narrowed(result, out.dtype.element_ty), dv < DV)


def count_splits(programs: int, device: torch.device) -> int:
    """Into how many shares each row's keys are cut, so that a small batch still fills the GPU."""
    return max(1, min(MAX_SPLITS, RESIDENT * _multiprocessors(device) // programs))


@cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def attend(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, spans: Tensor, options: Options, sinks: Tensor | None
) -> Tensor:
    q, k, v = map(with_unit_stride, (q, k, v))
    (rows, heads, head_dim), (_, kv_heads, value_dim) = q.shape, v.shape
    splits = count_splits(rows * kv_heads, q.device)
    out = parts = q.new_empty(rows, heads, value_dim)
    lse = None
    if splits > 1:
        parts = q.new_empty(rows, heads, splits, value_dim, dtype=torch.float32)
        lse = q.new_empty(rows, heads, splits, dtype=torch.float32)
    block_g, block_d, block_dv = (max(16, next_power_of_2(n)) for n in (heads // kv_heads, head_dim, value_dim))
    block_n = TILE_BYTES // (2 * max(block_d, block_dv) * q.element_size())
    triton_utils.run(
        _attend,
        (rows, kv_heads, splits),
        q,
        *(q, k, v, keys, values, spans, sinks, parts, lse),
        *(*q.stride()[:2], *k.stride()[:2], *v.stride()[:2]),
        *(float(options.scale), float(options.softcap or 1), min(options.window or 1 << 30, 1 << 30)),
        CAPPED=bool(options.softcap),
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        D=head_dim,
        DV=value_dim,
        BLOCK_G=block_g,
        BLOCK_D=block_d,
        BLOCK_DV=block_dv,
        BLOCK_N=max(16, min(128, block_n)),
        num_warps=WARPS if block_g * block_dv <= 2048 else 2 * WARPS,  # or the sums would not fit the registers
        num_stages=STAGES if block_n >= 16 else 1,
    )
    if splits > 1:
        sizes = {"DV": value_dim, "BLOCK_S": MAX_SPLITS, "BLOCK_DV": block_dv}
        triton_utils.run(_combine, (rows * heads,), q, parts, lse, out, splits, **sizes)
    return out
