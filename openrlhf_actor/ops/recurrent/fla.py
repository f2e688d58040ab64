"""The functions of reference.py on flash-linear-attention's kernels. Importing this imports that library."""

import torch
from fla.modules.causal_conv1d import causal_conv1d
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.simple_gla import chunk_simple_gla
from torch import Tensor

from .tree import Sequences


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor | None, sequences: Sequences, activate: bool
) -> tuple[Tensor]:
    out, _ = causal_conv1d(
        x=(x if x.stride(1) == 1 else x.contiguous())[None],
        weight=weight,
        bias=bias,
        initial_state=None if history is None else history.mT.contiguous(),
        activation="silu" if activate else None,
        cu_seqlens=sequences.cu_seqlens,
        cu_seqlens_cpu=sequences.host_cu_seqlens,
        chunk_indices=sequences.chunk_indices,
    )
    return (out.squeeze(0),)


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
    common = {
        "v": v[None],
        "g": g[None],
        "initial_state": initial_state,
        "output_final_state": output_final_state,
        "cu_seqlens": sequences.cu_seqlens,
        "cu_seqlens_cpu": sequences.host_cu_seqlens,
    }
    if beta is None:
        q, k = (t.repeat_interleave(v.shape[1] // t.shape[1], 1) for t in (q, k))  # this kernel has no grouped heads
        out, state = chunk_simple_gla(q=q[None], k=k[None], scale=1.0, **common)
    else:
        out, state = chunk_gated_delta_rule(
            q=q[None],
            k=k[None],
            beta=beta[None],
            use_qk_l2norm_in_kernel=True,
            chunk_indices=sequences.chunk_indices,
            disable_recompute=torch.is_grad_enabled(),  # then this is the operator's recomputation: backward is next
            **common,
        )
    return (out.squeeze(0), state) if output_final_state else (out.squeeze(0),)
