"""`attention`: one custom operator with an explicit backward, for packing, shared prefixes and the ring."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...distributed.group import Ring
from . import backends, context_parallel, shared_kv
from .segments import Options, Varlen, decode_segments


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: tuple[Tensor, Tensor],
    options: Options,
    sinks: Tensor | None = None,
    implementation: str | None = None,
    ring: str | None = None,
) -> Tensor:
    """Causal attention of this rank's N tokens, each over the keys of its segment. Returns (N, Hq, Dv).

    Args:
        q: (N, Hq, D).
        k: (N, Hkv, D), one key for each token, however many segments see it.
        v: (N, Hkv, Dv).
        segments: from `encode_segments`.
        sinks: (Hq,) logits that take probability and give no value.
        implementation: a key of `IMPLEMENTATIONS`, or None for the fastest.
        ring: the `name` of the ring whose ranks hold the other tokens.
    """
    value_dim = v.shape[2]
    head_dim = (max(q.shape[2], value_dim) + 7) // 8 * 8
    padded = q.shape[2] != head_dim or value_dim != head_dim
    if padded:
        q, k, v = (pad(t, (0, head_dim - t.shape[2])) for t in (q, k, v))
    # Given the seed the operator is a pure function, which a compiler may move or recompute.
    seed = torch.randint(1 << 62, (), device="cpu") if options.dropout else None
    out, _ = _ATTENTION(q, k, v, sinks, seed, *segments, *options, implementation, ring)
    return out[:, :, :value_dim] if padded else out


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    seed: Tensor | None,
    segments: Tensor,
    host_segments: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    dropout: float,
    implementation: str | None,
    ring: str | None,
) -> tuple[Tensor, Tensor]:
    varlen = decode_segments(segments, host_segments, q.device)
    if not q.shape[0] == k.shape[0] == varlen.tokens:
        raise ValueError(f"Attention got {len(q)} queries and {len(k)} keys for {varlen.tokens} tokens; do not pack.")
    options = Options(scale, _effective(window, varlen), softcap, dropout)
    backend, settings = backends.choose(implementation, q, varlen, options), (varlen, options, _number(seed))
    q, k, v = _with_unit_stride(q, k, v)
    if ring is None:
        out, lse = backend.forward(q, shared_kv.gather(k, varlen), shared_kv.gather(v, varlen), *settings)
    else:
        out, lse = context_parallel.forward(backend, Ring.named(ring), q, k, v, *settings)
    if sinks is not None:
        # A sink only enlarges the softmax's denominator. Given that, and the output it leads to,
        # the ordinary backward is exact.
        enlarged = torch.logaddexp(lse, sinks.float()[:, None])
        out.mul_((lse - enlarged).exp().T[:, :, None])
        lse = enlarged
    return out.contiguous(), lse.contiguous()


def _backward(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seed: Tensor | None,
    segments: Tensor,
    host_segments: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    dropout: float,
    implementation: str | None,
    ring: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    varlen = decode_segments(segments, host_segments, q.device)
    options = Options(scale, _effective(window, varlen), softcap, dropout)
    backend, settings = backends.choose(implementation, q, varlen, options), (varlen, options, _number(seed))
    grad, q, k, v = _with_unit_stride(grad, q, k, v)
    if ring is not None:
        return context_parallel.backward(backend, Ring.named(ring), grad, q, k, v, out, lse, *settings)
    keys, values = shared_kv.gather(k, varlen), shared_kv.gather(v, varlen)
    grad_q, grad_k, grad_v = backend.backward(grad, q, keys, values, out, lse, *settings)
    return grad_q.contiguous(), shared_kv.scatter(grad_k, varlen), shared_kv.scatter(grad_v, varlen)


def _effective(window: int | None, varlen: Varlen) -> int | None:
    return window if window is not None and window < varlen.max_seqlen_k else None


def _number(seed: Tensor | None) -> int:
    return 0 if seed is None else int(seed)


def _with_unit_stride(*tensors: Tensor) -> list[Tensor]:
    return [t if t.stride(2) == 1 else t.contiguous() for t in tensors]


def _fake_forward(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)


def _fake_backward(grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Any:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _is_plain(tensor: Tensor) -> bool:
    """Whether the dispatcher would only call the kernel: no tracer, checkpoint policy or subclass wants to see it."""
    return type(tensor) is Tensor and not tensor.is_meta and not torch._C._len_torch_dispatch_stack()


def _below_autograd(*args: Any) -> tuple[Tensor, Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        return (_forward if _is_plain(args[0]) else _ATTENTION)(*args)


def _with_autograd(*args: Any) -> tuple[Tensor, Tensor]:
    return _Autograd.apply(*args) if torch.is_grad_enabled() else _below_autograd(*args)


class _Autograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        out, lse = _below_autograd(*args)
        # The seed and the segments are no activations, so checkpointing and offloading need not handle them.
        q, k, v, sinks, *ctx.settings = args
        ctx.save_for_backward(sinks, out, lse, q, k, v)
        ctx.mark_non_differentiable(lse)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        sinks, out, lse, *inputs = ctx.saved_tensors
        grad = torch.zeros_like(out) if grad is None else grad  # a ring's other ranks wait for this one
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            share = (sinks.float()[:, None] - lse).exp()
            grad_sinks = -(share.T * (grad.float() * out).sum(-1)).sum(0).to(sinks.dtype)
        backward = _backward if _is_plain(out) else _ATTENTION_BACKWARD
        return *backward(grad, out, lse, *inputs, *ctx.settings), grad_sinks, *(None,) * 9


def _define(name: str, function: Any, fake: Any) -> Any:
    _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()), tags=torch.Tag.pt2_compliant_tag)
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"openrlhf_actor::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.openrlhf_actor, name).default


# Not torch.library.custom_op, whose autograd layer costs the host several times as much. Short steps wait for the host.
_LIBRARY = torch.library.Library("openrlhf_actor", "FRAGMENT")
_ATTENTION = _define("attention", _forward, _fake_forward)
_ATTENTION_BACKWARD = _define("attention_backward", _backward, _fake_backward)
_LIBRARY.impl("attention", _with_autograd, "Autograd")
