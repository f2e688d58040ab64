"""The convolution and the recurrences in plain, differentiable PyTorch, for any device. They compute in fp32.

Each takes N tokens, which are S `sequences` end to end, and returns a tuple of tensors.
"""

import torch
from torch import Tensor
from torch.nn.functional import silu

from .tree import CHUNK, Sequences


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor | None, sequences: Sequences, activate: bool
) -> tuple[Tensor]:
    """A causal convolution of each channel: x (N, C), weight (C, W), and the inputs before each sequence (S, W, C)."""
    window, taps, results = weight.shape[1], weight.float().unbind(1), []
    before = x.new_zeros(len(sequences.lengths), window, x.shape[1]) if history is None else history
    for earlier, own in zip(before.unbind(), x.split(sequences.lengths), strict=True):
        row = torch.cat([earlier[1:], own]).float()
        results.append(torch.stack([row[at : at + len(own)] * tap for at, tap in enumerate(taps)]).sum(0))
    out = torch.cat(results) if bias is None else torch.cat(results) + bias
    return ((silu(out) if activate else out).to(x.dtype),)


def recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    initial_state: Tensor | None,
    sequences: Sequences,
    output_final_state: bool,
) -> tuple[Tensor, ...]:
    """Returns (N, Hv, Dv) and, if asked, the final states. States are fp32 (S, Hv, Dk, Dv). See `op.recurrence`."""
    q, k = queries_and_keys(q, k, v.shape[1], normalize=beta is not None)
    if initial_state is None:
        initial_state = q.new_zeros(len(sequences.lengths), *k.shape[1:], v.shape[2])
    inputs = [q, k, v, g[..., None]] + ([] if beta is None else [beta[..., None]])
    by_head = (t.float().transpose(0, 1).split(sequences.lengths, 1) for t in inputs)
    outs, states = [], []
    for state, *sequence in zip(initial_state.unbind(), *by_head, strict=True):
        for chunk in zip(*(t.split(CHUNK, 1) for t in sequence), strict=True):
            out, state = _chunk(state, *chunk)
            outs.append(out.transpose(0, 1))
        states.append(state)
    out = torch.cat(outs).to(v.dtype)
    return (out, torch.stack(states)) if output_final_state else (out,)


def queries_and_keys(q: Tensor, k: Tensor, heads: int, normalize: bool) -> tuple[Tensor, Tensor]:
    """Both in fp32 (N, heads, Dk) and, with `normalize`, at the lengths that the gated delta rule gives them."""
    q, k = (t.float().repeat_interleave(heads // t.shape[1], 1) for t in (q, k))
    if normalize:
        q, k = (t * (t.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for t in (q, k))
        q = q * q.shape[2] ** -0.5
    return q, k


def _chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """L steps at once, on tensors (H, L, ...). Returns their outputs and the state after them."""
    total = g.cumsum(1)
    later = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool, device=q.device).triu(1)
    since_start, between = total.exp(), (total - total.mT).masked_fill(later, -torch.inf).exp()
    if beta is not None:
        # What a token writes depends on what those before it wrote: a triangular system.
        system, unexplained = beta * between * (k @ k.mT), beta * (v - since_start * (k @ state))
        v = torch.linalg.solve_triangular(system, unexplained, upper=False, unitriangular=True)
    out = since_start * (q @ state) + (between * (q @ k.mT)) @ v
    return out, since_start[:, -1:] * state + (k * (total[:, -1:] - total).exp()).mT @ v
