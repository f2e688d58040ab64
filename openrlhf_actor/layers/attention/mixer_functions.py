"""What a packed convolution or recurrent layer calls in the place of transformers' functions, by their names.

The layers pass their keywords on to these, and the batch's metadata comes as `seq_idx`. There is never a cache.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from ..metadata import AttentionMetadata, CannotPack
from .interface import HARMLESS

_UNUSED = {*HARMLESS, "position_embeddings"}  # Zamba2 hands its rotations to every layer


def _causal_conv1d_fn(
    hidden_states: Tensor,  # (B, C, L)
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    seq_idx: AttentionMetadata,
    **others: Any,
) -> Tensor:
    _refuse("convolution", others)
    rows, channels, length = hidden_states.shape
    fused = activation in ("silu", "swish")
    out = seq_idx.convolve(hidden_states.transpose(1, 2).flatten(0, 1), weight, bias, fused)
    out = out if fused or activation is None else ACT2FN[activation](out)
    return out.view(rows, length, channels).transpose(1, 2)


def _causal_conv1d_forward(
    conv1d: nn.Conv1d, hidden_states: Tensor, cache: None, layer_idx: int, activation: str | None = None, **others: Any
) -> Tensor:
    return _causal_conv1d_fn(hidden_states, conv1d.weight.squeeze(1), conv1d.bias, activation, **others)


def _chunk_gated_delta_rule(
    query: Tensor,  # (B, L, Hk, Dk)
    key: Tensor,
    value: Tensor,  # (B, L, Hv, Dv)
    g: Tensor,  # (B, L, Hv)
    beta: Tensor,
    *,
    seq_idx: AttentionMetadata,
    use_qk_l2norm_in_kernel: bool = False,
    **others: Any,
) -> tuple[Tensor, None]:
    _refuse("gated delta rule", others)
    if not use_qk_l2norm_in_kernel:
        raise CannotPack("its gated delta rule does not normalize queries and keys")
    return seq_idx.recur(*[t.flatten(0, 1) for t in (query, key, value, g, beta)]).view(value.shape), None


def _mamba2_chunk_scan(
    x: Tensor,  # (B, L, H, P)
    dt: Tensor,  # (B, L, H)
    A: Tensor,  # (H,), as are D and dt_bias
    B: Tensor,  # (B, L, groups, state), as is C
    C: Tensor,
    *,
    seq_idx: AttentionMetadata,
    D: Tensor,
    dt_bias: Tensor,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    chunk_size: int | None = None,
    **others: Any,
) -> Tensor:
    _refuse("scan", others)
    dt = dt.float() + dt_bias
    dt = (softplus(dt) if dt_softplus else dt).clamp(dt_limit[0], dt_limit[1])
    q, k, v, g = [t.flatten(0, 1) for t in (C, B, (x * dt[..., None]).to(x.dtype), A * dt)]
    return (seq_idx.recur(q, k, v, g, None).view(x.shape) + D.float()[:, None] * x).to(x.dtype)


def _mamba2_scan_forward(mixer: Any, x: Tensor, B: Tensor, C: Tensor, dt: Tensor, cache: None, **others: Any) -> Tensor:
    B, C = B.unflatten(2, (mixer.n_groups, -1)), C.unflatten(2, (mixer.n_groups, -1))
    settings = {"D": mixer.D, "dt_bias": mixer.dt_bias, "dt_softplus": True, "dt_limit": mixer.time_step_limit}
    A = -torch.exp(mixer.A_log.float())
    return _mamba2_chunk_scan(x.unflatten(2, (mixer.num_heads, -1)), dt, A, B, C, **settings, **others).flatten(2)


def _unavailable(*_: Any, **__: Any) -> None:
    """Says, as transformers' own fallback does, that there is no kernel for the whole layer."""


def _refuse(what: str, others: dict[str, Any]) -> None:
    if unknown := [k for k, given in others.items() if given is not None and given is not False and k not in _UNUSED]:
        raise CannotPack(f"its {what} takes {unknown}")


CONVOLUTIONS = {"causal_conv1d_fn": _causal_conv1d_fn, "causal_conv1d_forward": _causal_conv1d_forward}
RECURRENCES = {
    "torch_chunk_gated_delta_rule": _chunk_gated_delta_rule,
    "mamba2_chunk_scan": _mamba2_chunk_scan,
    "mamba2_scan_forward": _mamba2_scan_forward,
}
FUNCTIONS = {**CONVOLUTIONS, **RECURRENCES, "mamba2_split_conv1d_scan_combined": _unavailable}
