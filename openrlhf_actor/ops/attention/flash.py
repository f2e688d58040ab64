"""The FlashAttention kernels as backends: the one inside PyTorch, and the flash-attn packages 2, 3 and 4.

Each calls the two functions behind its package's autograd wrapper, since an operator needs them apart.
"""

import importlib
import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .segments import Options, Varlen

Gradients = tuple[Tensor, Tensor, Tensor]


class Builtin:
    """PyTorch's build of FlashAttention-2.

    `torch.nn.attention.varlen.varlen_attn` wraps the same operators, but has no dropout, and has a cuDNN branch that
    aligns the causal mask top-left, which is wrong when a segment has more keys than queries.
    """

    def forward(self, q: Tensor, k: Tensor, v: Tensor, varlen: Varlen, options: Options, seed: int) -> Any:
        args, kwargs = self._arguments(varlen, options)
        with _seeded(seed, q.device) if options.dropout else nullcontext():
            return torch.ops.aten._flash_attention_forward.default(q, k, v, *args, False, **kwargs)[:2]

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
    ) -> Gradients:
        args, kwargs = self._arguments(varlen, options)
        state = _rng_state(seed, q).view(torch.uint64) if options.dropout else q.new_empty(2, dtype=torch.uint64)
        return torch.ops.aten._flash_attention_backward.default(grad, q, k, v, out, lse, *args, state, state, **kwargs)

    @staticmethod
    def _arguments(varlen: Varlen, options: Options) -> tuple[tuple[Any, ...], dict[str, Any]]:
        window = {} if options.window is None else {"window_size_left": options.window - 1, "window_size_right": 0}
        return (*_lengths(varlen), options.dropout, True), {"scale": options.scale, **window}


class Flash2:
    def __init__(self) -> None:
        module = importlib.import_module("flash_attn.flash_attn_interface")
        self._forward, self._backward = module._flash_attn_varlen_forward, module._flash_attn_varlen_backward

    def forward(self, q: Tensor, k: Tensor, v: Tensor, varlen: Varlen, options: Options, seed: int) -> Any:
        with _seeded(seed, q.device) if options.dropout else nullcontext():
            return self._forward(q, k, v, *_lengths(varlen), **self._keywords(options))[:2]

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
    ) -> Gradients:
        grads = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
        keywords = self._keywords(options) | _determinism()
        state = _rng_state(seed, q) if options.dropout else None
        self._backward(grad, q, k, v, out, lse, *grads, *_lengths(varlen), rng_state=state, **keywords)
        return grads

    @staticmethod
    def _keywords(options: Options) -> dict[str, Any]:
        return _common(options, no_window=-1) | {"dropout_p": options.dropout, "causal": True, "alibi_slopes": None}


class Flash3:
    def __init__(self) -> None:
        module = importlib.import_module("flash_attn_interface")
        self._forward, self._backward = module._flash_attn_forward, module._flash_attn_backward
        # The release that made these two custom operators also split the window into two arguments.
        self._splits_window = isinstance(self._forward, torch.library.CustomOpDef)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, varlen: Varlen, options: Options, seed: int) -> Any:
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k = _lengths(varlen)
        # None for new keys, paging, rotation and fp8 scales, which have no default in early releases.
        args = *[None] * 4, cu_seqlens_q, cu_seqlens_k, *[None] * 3, max_seqlen_q, max_seqlen_k, *[None] * 9
        return self._forward(q, k, v, *args, *self._masking(options), softcap=options.softcap or 0.0)[:2]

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
    ) -> Gradients:
        grads = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k = _lengths(varlen)
        args = cu_seqlens_q, cu_seqlens_k, None, None, max_seqlen_q, max_seqlen_k, *grads, *self._masking(options)
        self._backward(grad, q, k, v, out, lse, *args, softcap=options.softcap or 0.0, **_determinism())
        return grads

    def _masking(self, options: Options) -> tuple[Any, ...]:
        window = (-1, -1) if options.window is None else (options.window - 1, 0)
        return options.scale, True, *(window if self._splits_window else [window])


class Flash4:
    def __init__(self) -> None:
        module = importlib.import_module("flash_attn.cute.interface")
        self._forward, self._backward = module._flash_attn_fwd, module._flash_attn_bwd
        if not {"cu_seqlens_q", "max_seqlen_q", "deterministic"} <= set(inspect.signature(self._backward).parameters):
            raise ImportError("flash_attn.cute is the preview that flash-attn 2 ships, which cannot train packed rows")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, varlen: Varlen, options: Options, seed: int) -> Any:
        return self._forward(q, k, v, return_lse=True, **self._keywords(varlen, options))[:2]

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
    ) -> Gradients:
        return self._backward(q, k, v, out, grad, lse, **self._keywords(varlen, options), **_determinism())[:3]

    @staticmethod
    def _keywords(varlen: Varlen, options: Options) -> dict[str, Any]:
        names = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
        return dict(zip(names, _lengths(varlen), strict=True), causal=True, **_common(options, no_window=None))


def _lengths(varlen: Varlen) -> tuple[Tensor, Tensor, int, int]:
    # A longest query of 1 would select a decoding path, which lays `lse` out differently.
    return varlen.cu_seqlens_q, varlen.cu_seqlens_k, max(2, varlen.max_seqlen_q), max(2, varlen.max_seqlen_k)


def _common(options: Options, no_window: int | None) -> dict[str, Any]:
    left, right = (no_window, no_window) if options.window is None else (options.window - 1, 0)
    softcap = options.softcap or 0.0
    return {"softmax_scale": options.scale, "window_size_left": left, "window_size_right": right, "softcap": softcap}


def _determinism() -> dict[str, bool]:
    return {"deterministic": torch.are_deterministic_algorithms_enabled()}


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the device's default generator, which the kernels' dropout reads, and then restores it."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


def _rng_state(seed: int, like: Tensor) -> Tensor:
    """Philox's seed and offset, as a forward under `_seeded` records them."""
    return torch.tensor([seed, 0]).to(like.device, non_blocking=True)
