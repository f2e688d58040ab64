"""The FlashAttention-2 kernel that ships inside PyTorch.

This calls the two ATen operators behind `torch.nn.attention.varlen.varlen_attn`. That wrapper has no dropout,
cannot take sinks, changes its signature between releases, and has a cuDNN branch that aligns the causal mask
top-left, which is wrong when a segment has more keys than queries.
"""

from typing import Any

import torch
from torch import Tensor

from .segments import Options, Plan


def builtin_kernel(q: Tensor, k: Tensor, v: Tensor, plan: Plan, options: Options) -> Tensor:
    if options.sinks is None and not torch.is_grad_enabled():  # a small batch is bound by the host
        args, kwargs = _arguments(q, plan, options)
        return torch.ops.aten._flash_attention_forward.default(q, k, v, *args, False, **kwargs)[0]
    return _Flash.apply(q, k, v, options.sinks, plan, options._replace(sinks=None))


def _arguments(q: Tensor, plan: Plan, options: Options) -> tuple[tuple[Any, ...], dict[str, Any]]:
    cu_seqlens_q, cu_seqlens_k, _ = plan.on(q.device)
    # A longest query of 1 would select the decoding path, which lays its statistics out differently.
    args = cu_seqlens_q, cu_seqlens_k, max(2, plan.max_seqlen_q), max(2, plan.max_seqlen_k), options.dropout, True
    window = {} if options.window is None else {"window_size_left": options.window - 1, "window_size_right": 0}
    return args, {"scale": options.scale, **window}


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, plan: Plan, options: Options
    ) -> Tensor:
        ctx.args, ctx.kwargs = _arguments(q, plan, options)
        out, lse, rng, unused, _ = torch.ops.aten._flash_attention_forward(q, k, v, *ctx.args, False, **ctx.kwargs)
        if sinks is not None:
            # A sink only enlarges the softmax's denominator. Given that, and the output it leads to,
            # the ordinary backward kernel is exact.
            enlarged = torch.logaddexp(lse, sinks.float()[:, None])  # (Hq, N)
            out.mul_((lse - enlarged).exp().T[:, :, None])
            lse = enlarged
        ctx.save_for_backward(q, k, v, out, lse, rng, unused, sinks)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, rng, unused, sinks = ctx.saved_tensors
        grads = torch.ops.aten._flash_attention_backward(grad, q, k, v, out, lse, *ctx.args, rng, unused, **ctx.kwargs)
        by_sink = None
        if ctx.needs_input_grad[3]:
            taken = (sinks.float()[:, None] - lse).exp()
            by_sink = -(taken.T * (grad.float() * out).sum(-1)).sum(0).to(sinks.dtype)
        return *grads, by_sink, None, None
