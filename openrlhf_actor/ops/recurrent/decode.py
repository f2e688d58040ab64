"""`decode_convolution` and `decode_recurrence`: one new token of each row, on what that row has carried so far.

Both update that in place, and on a GPU read nothing on the host, so a CUDA graph can replay them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from ..dispatch import uses_triton
from .reference import queries_and_keys


def decode_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, windows: Tensor, rows: Tensor, positions: Tensor, activate: bool
) -> Tensor:
    """One step of `convolution`. Returns (B, C), and writes `x` to the windows.

    Args:
        x: (B, C).
        weight: (C, W).
        windows: contiguous (R, W, C). A row's input at position p is in slot `p % W`; unreached slots hold 0.
        rows: contiguous int64 (B,), all different: which of the R windows each token continues.
        positions: likewise, how many tokens came before each.
    """
    return _CONVOLUTION(x, weight, bias, windows, rows, positions, activate)


def decode_recurrence(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, states: Tensor, rows: Tensor
) -> Tensor:
    """One step of `recurrence`. Returns (B, Hv, Dv), and advances the states: a step cannot be run twice.

    Args:
        q: (B, Hk, Dk), and the next four as `recurrence` takes them.
        states: contiguous fp32 (R, Hv, Dk, Dv).
        rows: contiguous int64 (B,), all different: which of the R states each token continues.
    """
    return _RECURRENCE(v, q, k, g, beta, states, rows)


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, windows: Tensor, rows: Tensor, positions: Tensor, activate: bool
) -> Tensor:
    if uses_triton(x):
        from .decode_kernels import convolve  # Triton is absent off Linux

        return convolve(x, weight, bias, windows, rows, positions, activate)
    width = weight.shape[1]
    slots = (positions[:, None] + 1 + torch.arange(width, device=x.device)) % width  # the oldest first
    windows[rows, slots[:, -1]] = x
    out = (windows[rows[:, None], slots].float() * weight.T).sum(1)
    out = out if bias is None else out + bias
    return (silu(out) if activate else out).to(x.dtype).contiguous()


def _recur(v: Tensor, q: Tensor, k: Tensor, g: Tensor, beta: Tensor | None, states: Tensor, rows: Tensor) -> Tensor:
    if uses_triton(v):
        from .decode_kernels import recur

        return recur(q, k, v, g, beta, states, rows)
    q, k = (t[..., None] for t in queries_and_keys(q, k, v.shape[1], normalize=beta is not None))
    state = states[rows].mul_(g.float().exp()[..., None, None])
    written = v.float() if beta is None else beta[..., None] * (v - (k * state).sum(2))
    states[rows] = state.addcmul_(k, written[:, :, None])
    return (q * state).sum(2).to(v.dtype).contiguous()


# As with `decode_attention`, the writes are not declared, or a compiler might copy every row's state to keep its graph
# pure. That is safe: a graph without gradients runs each node once, and no other node reads what this one writes.
_LIBRARY = torch.library.Library("openrlhf_actor", "FRAGMENT")


def _define(name: str, function: Callable[..., Tensor]) -> Any:
    """Makes an operator of a function whose result is like its first input."""
    _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"openrlhf_actor::{name}", lambda first, *_: first.new_empty(first.shape), lib=_LIBRARY)
    return getattr(torch.ops.openrlhf_actor, name).default


_CONVOLUTION = _define("decode_convolution", _convolve)
_RECURRENCE = _define("decode_recurrence", _recur)
