"""Attention in plain PyTorch, a block of queries at a time: any device, dtype and option, in bounded memory."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .segments import Options, Plan


def attend_block(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options, generator: torch.Generator | None = None
) -> Tensor:
    """Heads come first: q (..., Hq, Q, D), k and v (..., Hkv, K, D). `mask` is boolean, or added to the scores."""
    heads, queries = q.shape[-3:-1]

    def by_kv_head(x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:-3], k.shape[-3], -1, x.shape[-1])

    def by_query_head(x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:-3], heads, queries, x.shape[-1])

    with torch.autocast(q.device.type, enabled=False):
        scores = by_query_head(by_kv_head(q.float() * options.scale) @ k.float().mT)
        if options.softcap:
            scores = options.softcap * torch.tanh(scores / options.softcap)
        if mask is not None:
            lowest = torch.finfo(scores.dtype).min  # finite, for a row of padding that sees nothing
            scores = scores.where(mask, lowest) if mask.dtype == torch.bool else scores + mask
        weights = scores.softmax(-1)
        if options.sinks is not None:
            weights = weights * torch.sigmoid(scores.logsumexp(-1, keepdim=True) - options.sinks.float()[:, None, None])
        if options.dropout:
            kept = torch.empty_like(weights).bernoulli_(1 - options.dropout, generator=generator)
            weights = weights * kept / (1 - options.dropout)
        return by_query_head(by_kv_head(weights) @ v.float()).to(q.dtype)


def plain_kernel(q: Tensor, k: Tensor, v: Tensor, plan: Plan, options: Options) -> Tensor:
    return _Blocks.apply(q, k, v, options.sinks, plan, options._replace(sinks=None))


def _blocks(q: Tensor, plan: Plan, window: int | None) -> Iterator[tuple[slice, slice, Tensor]]:
    """Queries, the keys that any of them sees, and the mask between the two."""
    budget = (1 << 26 if q.is_cuda else 1 << 22) // q.shape[1]
    cu_seqlens_q, cu_seqlens_k = plan.segments.cu_seqlens_q.tolist(), plan.segments.cu_seqlens_k.tolist()
    for (first, last), (first_key, last_key) in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True):
        own = last_key - last  # from a query's index to its own key's
        step = min(1024, max(16, budget // (last_key - first_key)))
        for start in range(first, last, step):
            stop = min(start + step, last)
            oldest = first_key if window is None else max(first_key, start + own - window + 1)
            mask = q.new_ones(stop - start, stop + own - oldest, dtype=torch.bool).tril_(start + own - oldest)
            if window is not None:
                mask.triu_(start + own - oldest - window + 1)
            yield slice(start, stop), slice(oldest, stop + own), mask


def _attend_rows(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: Options, rng: torch.Generator | None
) -> Tensor:
    return attend_block(q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1), mask, options, rng).transpose(0, 1)


def _generator(seed: int | None, device: torch.device) -> torch.Generator | None:
    return None if seed is None else torch.Generator(device).manual_seed(seed)


class _Blocks(torch.autograd.Function):
    """Saves no scores: backward forms each block again, with the same dropout."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, plan: Plan, options: Options
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, sinks)
        ctx.plan, ctx.options = plan, options
        ctx.seed = int(torch.randint(1 << 62, ())) if options.dropout else None
        rng, options = _generator(ctx.seed, q.device), options._replace(sinks=sinks)
        out = q.new_empty(*q.shape[:2], v.shape[2])
        for queries, keys, mask in _blocks(q, plan, options.window):
            out[queries] = _attend_rows(q[queries], k[keys], v[keys], mask, options, rng)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [t for t in ctx.saved_tensors if t is not None]
        totals = [torch.zeros_like(t, dtype=torch.float32) for t in inputs]
        rng = _generator(ctx.seed, grad.device)
        for queries, keys, mask in _blocks(grad, ctx.plan, ctx.options.window):
            spans = queries, keys, keys, slice(None)
            leaves = [t[span].detach().float().requires_grad_() for t, span in zip(inputs, spans, strict=False)]
            with torch.enable_grad():
                options = ctx.options._replace(sinks=leaves[3] if len(leaves) == 4 else None)
                out = _attend_rows(leaves[0], leaves[1], leaves[2], mask, options, rng)
            for total, span, part in zip(totals, spans, torch.autograd.grad(out, leaves, grad[queries]), strict=False):
                total[span] += part
        return *(total.to(t.dtype) for total, t in zip(totals, inputs, strict=True)), *(None,) * (6 - len(inputs))


def sum_rows(matrix: Tensor, order: Tensor, bounds: Tensor, out: Tensor) -> None:
    """Row i of `out` becomes the sum, in fp32, of the rows `order[bounds[i] : bounds[i + 1]]` of `matrix`."""
    total = out.new_zeros(out.shape, dtype=torch.float32)
    out.copy_(total.index_add_(0, torch.repeat_interleave(bounds.diff()), matrix[order].float()))
