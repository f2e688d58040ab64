"""Attention of one rank's queries over the keys of a whole ring.

Keys and values are all-gathered a few heads at a time, in forward and again in backward, so only local tensors are
saved. The next gather is under way while the kernel runs.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...distributed.group import Pending, Ring
from . import shared_kv
from .backends import Backend
from .segments import Options, Varlen

_CHUNK_BYTES = 256 << 20  # gathered at a time, unless one head is larger


def forward(
    backend: Backend, ring: Ring, q: Tensor, k: Tensor, v: Tensor, varlen: Varlen, options: Options, seed: int
) -> tuple[Tensor, Tensor]:
    """As `Backend.forward`, but k and v are this rank's (N, Hkv, D)."""
    results = [
        backend.forward(q[:, heads], keys, values, varlen, options, seed + heads.start)
        for heads, _, keys, values in _kv_chunks(ring, q, k, v, varlen)
    ]
    return torch.cat([out for out, _ in results], 1), torch.cat([lse for _, lse in results])


def backward(
    backend: Backend,
    ring: Ring,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    varlen: Varlen,
    options: Options,
    seed: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `Backend.backward`. The gradients of k and v are summed over the ring, in fp32."""
    grads_q, grad_k, grad_v = [], k.new_empty(k.shape), v.new_empty(v.shape)
    pending: list[tuple[slice, Pending]] = []

    def receive() -> None:
        kv_heads, wait = pending.pop()
        grad_k[:, kv_heads], grad_v[:, kv_heads] = _split(wait(), k.shape[2])

    def send(grads: list[Tensor]) -> Pending:
        both = k.new_empty(ring.size * len(k), 2 * grads[0].shape[1] * k.shape[2], dtype=torch.float32)
        for part, total in zip(grads, both.chunk(2, 1), strict=True):
            shared_kv.sum_copies(part, varlen, total)
        return ring.start_scatter(both)

    for heads, kv_heads, keys, values in _kv_chunks(ring, q, k, v, varlen):
        saved = q[:, heads], keys, values, out[:, heads], lse[heads]
        grad_q, *grads_kv = backend.backward(grad[:, heads], *saved, varlen, options, seed + heads.start)
        grads_q.append(grad_q)
        if pending:  # it travelled while the kernel ran; waiting frees its full-length buffer
            receive()
        pending.append((kv_heads, send(grads_kv)))
    grad_q = torch.cat(grads_q, 1)  # while the last gradients travel
    receive()
    return grad_q, grad_k, grad_v


def _kv_chunks(
    ring: Ring, q: Tensor, k: Tensor, v: Tensor, varlen: Varlen
) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Yields a chunk's query heads, its KV heads, and its keys and values from all ranks, each (K, heads, D)."""
    count, group = k.shape[1], q.shape[1] // k.shape[1]
    fit = _CHUNK_BYTES * count // (ring.size * (k.nbytes + v.nbytes))
    step = max(1, min(fit, -(-count // 2)))  # at least two chunks, so that there is something to overlap

    def start(first: int) -> Pending:
        return ring.start_gather(torch.cat([t[:, first : first + step].flatten(1) for t in (k, v)], 1))

    pending = [start(0)]
    for first in range(0, count, step):
        if first + step < count:
            pending.append(start(first + step))
        keys, values = _split(shared_kv.gather(pending.pop(0)(), varlen), k.shape[2])
        yield slice(first * group, (first + step) * group), slice(first, first + step), keys, values


def _split(both: Tensor, head_dim: int) -> list[Tensor]:
    """Views rows that hold keys and then values as two tensors (rows, heads, head_dim)."""
    return [part.unflatten(1, (-1, head_dim)) for part in both.chunk(2, 1)]
