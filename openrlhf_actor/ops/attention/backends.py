"""Chooses the kernel for a call of the attention operator."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ... import logs
from . import flash, reference
from .bidirectional import WithSpans
from .segments import Options, Varlen


class Backend(Protocol):
    """Causal attention within each segment, with the mask aligned to the segment's last key. 8 divides D."""

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, varlen: Varlen, options: Options, seed: int
    ) -> tuple[Tensor, Tensor]:
        """q (N, Hq, D), k and v (K, Hkv, D) to `out` (N, Hq, D) and the scores' log-sum-exp, fp32 (Hq, N)."""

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
        """The gradients of q, k and v. The same `seed` gives the same dropout."""


class _Kernel(NamedTuple):
    label: str
    load: Callable[[], Backend]
    package: str | None = None


class _Call(NamedTuple):
    """What decides whether a kernel can run."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    softcap: bool
    dropout: bool
    deterministic: bool


IMPLEMENTATIONS = {  # by attn_implementation, fastest first on long segments
    "flash_attention_4": _Kernel("flash-attn 4", flash.Flash4, "flash-attn-4"),
    "flash_attention_3": _Kernel("flash-attn 3", flash.Flash3, "flash-attn-3"),
    "sdpa": _Kernel("PyTorch's built-in FlashAttention", flash.Builtin),
    "flash_attention_2": _Kernel("flash-attn 2", flash.Flash2, "flash-attn"),
    "eager": _Kernel("plain PyTorch", lambda: reference),
}
_ON_SHORT_SEGMENTS = ["sdpa", "flash_attention_2", "flash_attention_4", "flash_attention_3", "eager"]
# Multiply-adds in a layer's scores from which versions 3 and 4 repay their slower launch.
_LONG = 1 << 33


def require(name: str | None) -> None:
    """Raises if `name` asks for a flash-attn package that does not import."""
    if name in IMPLEMENTATIONS and isinstance(error := _load(name), Exception):
        raise ImportError(
            f"attn_implementation={name!r} needs the {IMPLEMENTATIONS[name].package} package, which does not import "
            f"({error}). Install it, or pass no attention option to use the FlashAttention kernel built into PyTorch."
        ) from error


def choose(asked: str | None, q: Tensor, varlen: Varlen, options: Options) -> Backend:
    """Returns the backend for an `attn_implementation`, and logs it. None takes the fastest that can run the call."""
    _, heads, head_dim = q.shape
    flags = bool(options.softcap), bool(options.dropout), torch.are_deterministic_algorithms_enabled()
    is_long = varlen.pairs * heads * head_dim >= _LONG
    backend, message = _choose(asked, _Call(q.device, q.dtype, head_dim, *flags), is_long)
    logs.report(message)
    return WithSpans(backend) if varlen.spans else backend


@cache
def _choose(asked: str | None, call: _Call, is_long: bool) -> tuple[Backend, str]:
    if asked is None:
        order = list(IMPLEMENTATIONS) if is_long else _ON_SHORT_SEGMENTS
    elif IMPLEMENTATIONS[asked].package is None:
        order = [asked, "eager"]
    else:
        require(asked)
        if reason := _why_cannot_run(asked, call):
            raise ValueError(f"attn_implementation={asked!r} {reason}; pass no attention option.")
        order = [asked]
    chosen = next(name for name in order if not _why_cannot_run(name, call))

    skipped: dict[str, list[str]] = {}
    for name in list(IMPLEMENTATIONS)[: list(IMPLEMENTATIONS).index(chosen)]:
        if name not in order:
            reason = f"attn_implementation={asked!r} rules it out"
        else:
            reason = _why_cannot_run(name, call, imports=is_long or chosen == "eager")
            reason = f"it {reason}" if reason else "it is tried only on long segments, which repay its slower launch"
        skipped.setdefault(reason, []).append(IMPLEMENTATIONS[name].label)
    reasons = "".join(f" Not {' or '.join(labels)}: {reason}." for reason, labels in skipped.items())
    backend: Any = _load(chosen)
    return backend, f"Attention kernel: {IMPLEMENTATIONS[chosen].label}.{reasons}"


def _why_cannot_run(name: str, call: _Call, imports: bool = True) -> str | None:
    """What keeps a kernel from serving `call`. Without `imports` its package is not tried, which takes seconds."""
    if name == "eager":
        return None
    generation = _generation(call.device)
    if generation is None or call.dtype == torch.float32:
        return f"cannot run {call.dtype} on {call.device}"
    second = name in ("sdpa", "flash_attention_2")
    if generation not in (range(8, 100) if second else (9,) if name == "flash_attention_3" else (9, 10)):
        return f"cannot run on a GPU of compute capability {generation}.x"
    if call.head_dim > (256 if second or generation == 9 else 128):
        return f"cannot run heads of size {call.head_dim}"
    if name == "flash_attention_3" and call.deterministic and call.head_dim > 192:  # which it pads to 256
        return f"cannot run heads of size {call.head_dim} with deterministic algorithms"
    if call.dropout and (not second or call.softcap):
        return "cannot run this attention dropout"
    if call.softcap and name == "sdpa":
        return "cannot run an attention softcap"
    if imports and isinstance(error := _load(name), Exception):
        return f"does not import ({error})"
    return None


def _generation(device: torch.device) -> int | None:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else None


@cache
def _load(name: str) -> Backend | Exception:
    try:
        return IMPLEMENTATIONS[name].load()
    except Exception as error:  # a binary built for another PyTorch fails in many ways
        return error.with_traceback(None)  # whose frames would keep the caller's tensors alive
