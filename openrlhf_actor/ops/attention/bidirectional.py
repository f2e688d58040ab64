"""Attention in which the tokens of some spans also see the later tokens of their span, as Gemma 3's images do.

A causal kernel runs on all tokens. The spans' queries, which are few, are then computed again in plain PyTorch.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import reference
from .segments import Options, Varlen


class WithSpans:
    """A backend that adds `varlen.spans` to a causal one. Each span lies inside one segment."""

    def __init__(self, causal: Any) -> None:
        self.causal = causal

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, varlen: Varlen, options: Options, seed: int
    ) -> tuple[Tensor, Tensor]:
        out, lse = self.causal.forward(q, k, v, varlen, options, seed)
        span_out, span_lse = reference.forward(q, k, v, varlen, options, seed, _blocks)
        for start, stop in varlen.spans:
            out[start:stop], lse[:, start:stop] = span_out[start:stop], span_lse[:, start:stop]
        return out, lse

    def backward(
        self,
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
        # A query without a gradient adds nothing. Its `lse` is no less than the causal one, so nothing overflows.
        outside = grad.clone()
        for start, stop in varlen.spans:
            outside[start:stop] = 0
        grad_q, grad_k, grad_v = self.causal.backward(outside, q, k, v, out, lse, varlen, options, seed)
        span_q, span_k, span_v = reference.backward(grad, q, k, v, out, lse, varlen, options, seed, _blocks)
        for start, stop in varlen.spans:
            grad_q[start:stop] = span_q[start:stop]
        return grad_q, span_k.add_(grad_k), span_v.add_(grad_v)


def _blocks(q: Tensor, varlen: Varlen, options: Options, seed: int) -> Iterator[reference.Block]:
    """One block for each span. A window limits only how far back a query sees."""
    generator = torch.Generator(q.device).manual_seed(seed + 1) if options.dropout else None
    cu_seqlens_q, cu_seqlens_k = varlen.host_cu_seqlens.reshape(2, -1)
    for start, stop in varlen.spans:
        segment = np.searchsorted(cu_seqlens_q, start, "right") - 1
        first_key, own = int(cu_seqlens_k[segment]), int(cu_seqlens_k[segment + 1] - cu_seqlens_q[segment + 1])
        oldest = first_key if options.window is None else max(first_key, start + own - options.window + 1)
        seen = q.new_ones(stop - start, stop + own - oldest, dtype=torch.bool)
        if options.window is not None:
            seen.triu_(start + own - oldest - options.window + 1)
        yield (
            slice(start, stop),
            slice(oldest, stop + own),
            ~seen,
            reference.dropout_factors(q, seen, options, generator),
        )
