"""Picks the variable-length kernel for a call, and adapts the flash-attn packages to one signature."""

import importlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .builtin import builtin_kernel
from .reference import plain_kernel
from .segments import Kernel, Options, Plan

# attn_implementation: the module that has `flash_attn_varlen_func`, and the package that installs it
_PACKAGES = {
    "flash_attention_2": ("flash_attn.flash_attn_interface", "flash-attn"),
    "flash_attention_3": ("flash_attn_interface", "flash-attn-3"),
    "flash_attention_4": ("flash_attn.cute", "flash-attn-4"),
}
# Multiply-adds in a layer's scores from which versions 3 and 4 repay their slower launch.
_LONG = 1 << 33


@cache
def _load(name: str) -> Callable[..., Any] | Exception:
    try:
        return importlib.import_module(_PACKAGES[name][0]).flash_attn_varlen_func
    except Exception as error:  # a binary built for another PyTorch fails in many ways
        return error


def require_kernel(name: str | None) -> None:
    """Raises if `name` asks for a flash-attn package that does not import."""
    if name in _PACKAGES and isinstance(error := _load(name), Exception):
        raise ImportError(
            f"attn_implementation={name!r} needs the {_PACKAGES[name][1]} package, which does not import ({error}). "
            "Install it, or pass no attention option to use the FlashAttention kernel built into PyTorch."
        ) from error


def choose_kernel(name: str | None) -> Kernel:
    """The kernel for an `attn_implementation`. None picks the fastest that is correct, call by call."""
    if name not in (None, "eager", "sdpa", *_PACKAGES):
        raise ValueError(
            f"attn_implementation={name!r} cannot run packed samples; "
            f"pass None, 'sdpa', 'eager' or one of {list(_PACKAGES)}, or packing_samples=False."
        )
    return plain_kernel if name == "eager" else partial(_dispatch, name)


def _dispatch(asked: str | None, q: Tensor, k: Tensor, v: Tensor, plan: Plan, options: Options) -> Tensor:
    name = asked
    if asked in _PACKAGES:
        require_kernel(asked)
        if lack := _lacks(asked, q, options):
            raise ValueError(f"attn_implementation={asked!r} cannot run {lack}; pass no attention option.")
    else:
        order = ["sdpa"] if asked else _fastest_first(q, plan)
        name = next((n for n in order if not _lacks(n, q, options) and (n == "sdpa" or callable(_load(n)))), None)
    if name is None:
        return plain_kernel(q, k, v, plan, options)
    return (builtin_kernel if name == "sdpa" else partial(_from_package, name))(q, k, v, plan, options)


def _fastest_first(q: Tensor, plan: Plan) -> list[str]:
    newer, older = ["flash_attention_4", "flash_attention_3"], ["sdpa", "flash_attention_2"]
    return newer + older if plan.pairs * q.shape[1] * q.shape[2] >= _LONG else older + newer


@cache
def _generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


def _lacks(name: str, q: Tensor, options: Options) -> str | None:
    """What about this call the kernel cannot do."""
    if not q.is_cuda or q.dtype == torch.float32:
        return f"{q.dtype} on {q.device}"
    generation, depth = _generation(q.device), q.shape[2]
    second = name in ("sdpa", "flash_attention_2")
    if generation not in (range(8, 100) if second else (9,) if name == "flash_attention_3" else (9, 10)):
        return f"on a GPU of compute capability {generation}.x"
    if depth > (256 if second or generation == 9 else 128):
        return f"heads of size {depth}"
    if options.dropout and (not second or options.softcap):
        return "this attention dropout"
    if options.softcap and name == "sdpa":
        return "an attention softcap"
    if options.sinks is not None and name not in ("sdpa", "flash_attention_4"):
        return "attention sinks"
    return None


def _from_package(name: str, q: Tensor, k: Tensor, v: Tensor, plan: Plan, options: Options) -> Tensor:
    cu_seqlens_q, cu_seqlens_k, _ = plan.on(q.device)
    optional: dict[str, Any] = {}
    if options.window is not None:
        optional["window_size"] = (options.window - 1, 0)
    if options.softcap:
        optional["softcap"] = float(options.softcap)
    if options.dropout:
        optional["dropout_p"] = options.dropout
    if options.sinks is not None:
        optional["learnable_sink"] = options.sinks.to(q.dtype)
    function: Any = _load(name)
    out = function(
        q,
        k,
        v,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=plan.max_seqlen_q,
        max_seqlen_k=plan.max_seqlen_k,
        softmax_scale=options.scale,
        causal=True,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        **optional,
    )
    return out[0] if isinstance(out, tuple) else out
