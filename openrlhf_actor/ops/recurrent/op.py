"""`convolution` and `recurrence`: custom operators for packing, shared prefixes and the ring.

A compiler sees each as one node, whatever the tree's shape. Only the inputs are saved, and backward runs the forward
again, which costs little: the kernels' own backward would recompute most of it.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...distributed.group import Ring
from ..attention.shared_kv import sum_rows
from . import backends
from .tree import Indices, Levels, histories, levels, token_count


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, tree: Tensor, activate: bool = False, ring: str | None = None
) -> Tensor:
    """A causal convolution of each channel, in which every token sees the tokens before it in its own sample.

    Args:
        x: (N, C), this rank's tokens.
        weight: (C, W); the last column is for the token itself.
        bias: (C,).
        tree: from `encode_tree`.
        activate: whether SiLU follows.
        ring: the `name` of the ring whose ranks hold the other tokens.
    """
    return _CONVOLUTION([x, weight] if bias is None else [x, weight, bias], tree, ring, activate)


def recurrence(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, tree: Tensor, ring: str | None = None
) -> Tensor:
    """Linear attention with a state S (Dk, Dv) for each head, which starts at 0 in each sample. Returns (N, Hv, Dv).

    Each token decays the state, `S *= exp(g)`, writes to it, `S += outer(k, u)`, and reads `q @ S`. Without `beta` that
    is Mamba-2's scan, and `u = v`. With it, it is the gated delta rule: `u = beta * (v - k @ S)`, where k is first
    scaled to length 1, and q to length `Dk ** -0.5`.

    Args:
        q: (N, Hk, Dk), as is k. Hk divides Hv.
        v: (N, Hv, Dv).
        g: (N, Hv), at most 0.
        beta: (N, Hv).
        tree: from `encode_tree`.
        ring: the `name` of the ring whose ranks hold the other tokens.
    """
    return _RECURRENCE(_recurrence_inputs(q, k, v, g, beta), tree, ring, False)


def recurrence_keeping_states(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, tree: Tensor, last_tokens: Indices, states: Tensor
) -> Tensor:
    """`recurrence` for a prefill: on one rank, uncompiled and without gradients.

    It also fills the fp32 `states` (R, Hv, Dk, Dv) with those after the packed indices `last_tokens` (R,), each of
    which ends a sample.
    """
    plan, finals = levels(tree, v.device), list[Tensor]()
    with torch.no_grad(), torch.autocast(v.device.type, enabled=False):
        out = _by_level(_recurrence_inputs(q, k, v, g, beta), plan, finals)
    order = plan.last_tokens.argsort()
    numbers = torch.from_numpy(order[np.searchsorted(plan.last_tokens, last_tokens, sorter=order)])
    joined = finals[0] if len(finals) == 1 else torch.cat(finals)
    torch.index_select(joined, 0, numbers.to(v.device, non_blocking=True), out=states)
    return out.contiguous()


def _recurrence_inputs(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None) -> list[Tensor]:
    inputs = [v, q.to(v.dtype), k.to(v.dtype), g.float()]
    return inputs if beta is None else [*inputs, beta]


def _convolve(inputs: list[Tensor], tree: Tensor, ring: Ring | None, activate: bool) -> Tensor:
    x, weight, bias, *_ = *inputs, None
    rank, ranks = (0, 1) if ring is None else (ring.rank, ring.size)
    sequences, rows, sent = histories(tree, x.device, weight.shape[1], rank, ranks)
    history = None
    if rows is not None:
        tails = x if ring is None else ring.gather(x[sent])
        history = tails[rows].masked_fill(rows[..., None] < 0, 0)
    return backends.run("convolution", x, weight, bias, history, sequences=sequences, option=activate)[0]


def _recur(inputs: list[Tensor], tree: Tensor, ring: Ring | None, _: bool) -> Tensor:
    plan = levels(tree, inputs[0].device)
    if ring is None:
        return _by_level(inputs, plan)
    # Each rank takes every token of a few heads. Keys are repeated until they divide as the values do.
    heads, key_heads = inputs[0].shape[1], inputs[1].shape[1]
    repeats = (heads if heads % ring.size else math.lcm(key_heads, ring.size)) // key_heads
    inputs = [t.repeat_interleave(repeats, 1) if at in (1, 2) and repeats > 1 else t for at, t in enumerate(inputs)]
    if missing := -heads % ring.size:
        inputs = [torch.cat([t, t.new_zeros(len(t), missing, *t.shape[2:])], 1) for t in inputs]
    mine = [ring.exchange(t.unflatten(1, (ring.size, -1)).transpose(0, 1)).flatten(0, 1) for t in inputs]
    out = ring.exchange(_by_level(mine, plan).unflatten(0, (ring.size, -1))).transpose(0, 1).flatten(1, 2)
    return out[:, :heads] if missing else out


def _by_level(inputs: list[Tensor], plan: Levels, finals: list[Tensor] | None = None) -> Tensor:
    """The recurrence over a whole tree: one launch for each level, from the final states of the one before.

    Each level's final states are appended to `finals`, if that is given.
    """
    if plan.tokens is not None:
        inputs = [_Copies.apply(t, plan) for t in inputs]
    sizes = [sum(sequences.lengths) for sequences in plan.sequences]
    parts = zip(*(t.split(sizes) for t in inputs), strict=True) if plan.parents else [tuple(inputs)]
    outs, state = [], None
    for (v, q, k, g, *beta), sequences, parents in zip(parts, plan.sequences, [*plan.parents, None], strict=True):
        tensors = q, k, v, g, beta[0] if beta else None, state
        keeps_states = parents is not None or finals is not None
        out, *final = backends.run("recurrence", *tensors, sequences=sequences, option=keeps_states)
        outs.append(out)
        state = None if parents is None else final[0][parents]
        if finals is not None:
            finals += final
    out = torch.cat(outs) if plan.parents else outs[0]
    return out if plan.first_copies is None else out.index_select(0, plan.first_copies)


class _Copies(torch.autograd.Function):
    """Puts tokens in the levels' order. The gradients of a token's copies are summed in fp32, and in a fixed order."""

    @staticmethod
    def forward(ctx: Any, by_token: Tensor, plan: Any) -> Tensor:
        ctx.plan, ctx.shape = plan, by_token.shape
        return by_token.index_select(0, plan.tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_empty(ctx.shape)
        sum_rows(grad.flatten(1), ctx.plan.order, ctx.plan.offsets, total.flatten(1))
        return total, None


def _define(name: str, function: Callable[[list[Tensor], Tensor, Ring | None, bool], Tensor]) -> Any:
    """Makes an operator of a differentiable function whose result is like its first input."""

    def run(inputs: list[Tensor], tree: Tensor, ring_name: str | None, option: bool) -> Tensor:
        ring = None if ring_name is None else Ring.named(ring_name)
        described = token_count(tree) // (1 if ring is None else ring.size)
        if len(inputs[0]) != described:
            raise ValueError(f"A {name} got {len(inputs[0])} rows for {described} tokens; do not pack.")
        return function(inputs, tree, ring, option)

    @torch.library.custom_op(f"openrlhf_actor::{name}", mutates_args=())
    def forward(inputs: list[Tensor], tree: Tensor, ring: str | None, option: bool) -> Tensor:
        with torch.no_grad(), torch.autocast(inputs[0].device.type, enabled=False):
            return run(inputs, tree, ring, option).contiguous()

    @torch.library.custom_op(f"openrlhf_actor::{name}_backward", mutates_args=())
    def backward(grad: Tensor, inputs: list[Tensor], tree: Tensor, ring: str | None, option: bool) -> list[Tensor]:
        # An operator runs below autograd, which enable_grad alone does not undo.
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
            leaves = [t.detach().requires_grad_() for t in inputs]
            return [t.contiguous() for t in torch.autograd.grad(run(leaves, tree, ring, option), leaves, grad)]

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        tensors, *ctx.settings = inputs  # the tree is no activation, so checkpointing and offloading need not handle it
        ctx.save_for_backward(*tensors)

    forward.register_fake(lambda inputs, *_: inputs[0].new_empty(inputs[0].shape))
    backward.register_fake(lambda grad, inputs, *_: [t.new_empty(t.shape) for t in inputs])
    forward.register_autograd(
        lambda ctx, grad: (backward(grad, list(ctx.saved_tensors), *ctx.settings), None, None, None), setup_context=save
    )
    return getattr(torch.ops.openrlhf_actor, name).default


_CONVOLUTION = _define("convolution", _convolve)
_RECURRENCE = _define("recurrence", _recur)
