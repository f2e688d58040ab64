"""Attention in plain PyTorch, for any device, dtype and option.

`forward` and `backward` are a backend, as backends.py describes one. They take a block of queries at a time, in fp32.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor

from .segments import Options, Varlen

# Some queries, the keys that any of them sees, the pairs that are masked, and dropout's factors.
Block = tuple[slice, slice, Tensor, Tensor | float]
Blocks = Callable[[Tensor, Varlen, Options, int], Iterator[Block]]


def dense_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options, sinks: Tensor | None
) -> Tensor:
    """Differentiable attention under any `mask`, which is boolean or is added to the scores.

    q is (B, Hq, Q, D), and k and v are (B, Hkv, K, D). The whole fp32 matrix of scores is built.
    """
    with torch.autocast(q.device.type, enabled=False):
        scores = _scores(q.float(), k.float(), options)
        if mask is not None:
            lowest = torch.finfo(scores.dtype).min  # finite, for a row of padding that sees nothing
            scores = scores.where(mask, lowest) if mask.dtype == torch.bool else scores + mask
        weights = scores.softmax(-1)
        if sinks is not None:
            weights = weights * torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks.float()[:, None, None])
        return _grouped_matmul(torch.nn.functional.dropout(weights, options.dropout), v.float()).to(q.dtype)


def forward(
    q: Tensor, k: Tensor, v: Tensor, varlen: Varlen, options: Options, seed: int, blocks: Blocks | None = None
) -> tuple[Tensor, Tensor]:
    """With other `blocks` than the causal ones, the results are unset for queries that are in none."""
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    with torch.autocast(q.device.type, enabled=False):
        for queries, keys, masked, dropout in (blocks or _blocks)(q, varlen, options, seed):
            scores = _scores(_by_head(q[queries]), _by_head(k[keys]), options).masked_fill_(masked, -torch.inf)
            lse[:, queries] = scores.logsumexp(-1)
            weights = scores.softmax(-1).mul_(dropout)
            out[queries] = _grouped_matmul(weights, _by_head(v[keys])).transpose(0, 1)
    return out, lse


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    varlen: Varlen,
    options: Options,
    seed: int,
    blocks: Blocks | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_q, grad_k, grad_v = q.new_empty(q.shape), *(t.new_zeros(t.shape, dtype=torch.float32) for t in (k, v))

    def sum_over_queries(by_key: Tensor, by_query: Tensor) -> Tensor:
        """(Hq, Q, K) and (Hq, Q, D) to (K, Hkv, D)."""
        return (_grouped(by_key, k.shape[1]).mT @ _grouped(by_query, k.shape[1])).transpose(0, 1)

    with torch.autocast(q.device.type, enabled=False):
        for queries, keys, masked, dropout in (blocks or _blocks)(q, varlen, options, seed):
            block_q, block_k, block_grad = _by_head(q[queries]), _by_head(k[keys]), _by_head(grad[queries])
            scores = _scores(block_q, block_k, options)
            weights = (scores - lse[:, queries, None]).exp_().masked_fill_(masked, 0)
            grad_v[keys] += sum_over_queries(weights * dropout, block_grad)
            grad_weights = _grouped_matmul(block_grad, _by_head(v[keys]).mT).mul_(dropout)
            # This equals grad . out, but `out` has been rounded.
            mean = (grad_weights * weights).sum(-1, keepdim=True)
            grad_scores = grad_weights.sub_(mean).mul_(weights).mul_(options.scale)
            if options.softcap:
                grad_scores *= 1 - (scores / options.softcap) ** 2
            grad_q[queries] = _grouped_matmul(grad_scores, block_k).transpose(0, 1)
            grad_k[keys] += sum_over_queries(grad_scores, block_q)
    return grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype)


def sum_rows(matrix: Tensor, order: Tensor, offsets: Tensor, out: Tensor) -> None:
    """Row i of `out` becomes the sum, in fp32, of the rows `order[offsets[i] : offsets[i + 1]]` of `matrix`."""
    total = out.new_zeros(out.shape, dtype=torch.float32)
    out.copy_(total.index_add_(0, torch.repeat_interleave(offsets.diff()), matrix[order].float()))


def dropout_factors(q: Tensor, seen: Tensor, options: Options, generator: torch.Generator | None) -> Tensor | float:
    """What dropout multiplies a block's weights by, (Hq, Q, K)."""
    if generator is None:
        return 1.0
    kept = q.new_empty(q.shape[1], *seen.shape, dtype=torch.float32)
    return kept.bernoulli_(1 - options.dropout, generator=generator) / (1 - options.dropout)


def _blocks(q: Tensor, varlen: Varlen, options: Options, seed: int) -> Iterator[Block]:
    """The blocks of causal attention."""
    budget = (1 << 26 if q.is_cuda else 1 << 22) // q.shape[1]
    generator = torch.Generator(q.device).manual_seed(seed) if options.dropout else None
    cu_seqlens_q, cu_seqlens_k = varlen.host_cu_seqlens.reshape(2, -1).tolist()
    for (first, last), (first_key, last_key) in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True):
        own = last_key - last  # from a query's index to its own key's
        step = min(1024, max(16, budget // (last_key - first_key)))
        for start in range(first, last, step):
            stop = min(start + step, last)
            oldest = first_key if options.window is None else max(first_key, start + own - options.window + 1)
            seen = q.new_ones(stop - start, stop + own - oldest, dtype=torch.bool).tril_(start + own - oldest)
            if options.window is not None:
                seen.triu_(start + own - oldest - options.window + 1)
            yield slice(start, stop), slice(oldest, stop + own), ~seen, dropout_factors(q, seen, options, generator)


def _by_head(tokens: Tensor) -> Tensor:
    return tokens.transpose(0, 1).float()


def _scores(q: Tensor, k: Tensor, options: Options) -> Tensor:
    scores = _grouped_matmul(q * options.scale, k.mT)
    return options.softcap * torch.tanh(scores / options.softcap) if options.softcap else scores


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    """(..., Hq, Q, X) to (..., Hkv, Hq / Hkv * Q, X)."""
    return x.reshape(*x.shape[:-3], kv_heads, -1, x.shape[-1])


def _grouped_matmul(by_query_head: Tensor, by_kv_head: Tensor) -> Tensor:
    """(..., Hq, Q, X) times (..., Hkv, X, Y), without repeating the second."""
    product = _grouped(by_query_head, by_kv_head.shape[-3]) @ by_kv_head
    return product.reshape(*by_query_head.shape[:-1], product.shape[-1])
