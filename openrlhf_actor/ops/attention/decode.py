"""`decode_attention`: one new token of each row attends to its cached prompt and response, and joins the cache."""

from typing import Any

import torch
from torch import Tensor

from ..dispatch import uses_triton
from .reference import dense_attention
from .segments import Options

# The columns of `spans`. A row's keys are its prompt's, which other rows may share, and then its own.
PROMPT_START, PROMPT_LENGTH, RESPONSE_START, POSITION = range(4)


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, spans: Tensor, options: Options, sinks: Tensor | None
) -> Tensor:
    """Returns (B, Hq, Dv), and writes `k` and `v` to the cache. On a GPU nothing is read on the host.

    Args:
        q: (B, Hq, D).
        k: (B, Hkv, D).
        v: (B, Hkv, Dv).
        keys: the cache, contiguous (slots, Hkv, D). Slots that no row has reached may hold anything.
        values: (slots, Hkv, Dv).
        spans: contiguous int64 (B, 4): the first slot of the row's prompt, that prompt's length, the first slot of its
            response, and the new token's position, which is the number of keys before it.
        sinks: (Hq,) logits that take probability and give no value.
    """
    return _DECODE(q, k, v, keys, values, spans, sinks, options.scale, options.window, options.softcap)


def slots_of(spans: Tensor, positions: Tensor) -> Tensor:
    """Where in the cache each row's `positions` (B, K) are."""
    prompt_start, prompt_length, response_start, _ = spans[:, :, None].unbind(1)
    return torch.where(positions < prompt_length, prompt_start + positions, response_start + positions - prompt_length)


def _decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    spans: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    attend = reference
    if uses_triton(q):
        from .decode_kernels import attend  # Triton is absent off Linux
    return attend(q, k, v, keys, values, spans, Options(scale, window, softcap), sinks)


def reference(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, spans: Tensor, options: Options, sinks: Tensor | None
) -> Tensor:
    """`decode_attention` in plain PyTorch."""
    position = spans[:, POSITION, None]
    longest = int(position.max()) + 1
    seen = position - torch.arange(min(longest, options.window or longest), device=q.device)  # the newest first
    real = seen >= 0
    slots = slots_of(spans, seen.clamp(min=0))
    keys[slots[:, 0]], values[slots[:, 0]] = k, v
    by_head = keys[slots].transpose(1, 2), values[slots].transpose(1, 2)
    return dense_attention(q[:, :, None], *by_head, real[:, None, None], options, sinks)[:, :, 0].contiguous()


def _fake(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:2], v.shape[2])


# The write is not declared, or a compiler might copy the whole cache to keep its graph pure. That is safe: the result
# does not depend on what the written slot held, and only the next step, which is another call, reads it.
_LIBRARY = torch.library.Library("openrlhf_actor", "FRAGMENT")
_LIBRARY.define("decode_attention" + torch.library.infer_schema(_decode, mutates_args=()))
_LIBRARY.impl("decode_attention", _decode, "CompositeExplicitAutograd")
torch.library.register_fake("openrlhf_actor::decode_attention", _fake, lib=_LIBRARY)
_DECODE = torch.ops.openrlhf_actor.decode_attention.default
