"""The attention function and the mask function that transformers calls.

A plan reaches each layer inside that layer's attention mask. Every model passes its masks on, also through
checkpoint recomputation, where some drop extra keywords; and the mask says which window the layer really has.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask, sliding_window_causal_mask_function

from ...ops.attention.op import attend
from ...ops.attention.reference import attend_block
from ...ops.attention.segments import Options, Plan

NAME = "openrlhf_actor"  # "flash" or "/" in the name would send transformers to other loaders
_PLAN = "_openrlhf_actor_plan"
# Keywords that reach attention and do not change it. The window is read from the mask.
_HARMLESS = {
    "cache_position",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "sliding_window",
    "use_cache",
}


class CannotPack(ValueError):
    """The model does something that attention over segments would get wrong."""

    def about(self, model: str) -> ValueError:
        return ValueError(f"{model} cannot be packed: {self}. Turn packing off with packing_samples=False.")


class _PlannedMask:
    def __init__(self, plan: Plan, window: int | None) -> None:
        self.plan, self.window = plan, window

    def __getitem__(self, index: Any) -> "_PlannedMask":
        parts = index if isinstance(index, tuple) else [index]
        if not all(isinstance(part, slice) and part in (slice(None), slice(0, None)) for part in parts):
            raise CannotPack("it cuts its attention mask")
        return self


@contextmanager
def planned(configs: list[Any], plan: Plan | None) -> Iterator[None]:
    """While this is open, the model that reads `configs` builds masks that carry `plan`."""
    register()
    if any(_PLAN in vars(config) for config in configs):
        raise RuntimeError("This model is already in an Actor's forward; call it from one thread at a time.")
    for config in configs:
        vars(config)[_PLAN] = plan
    try:
        yield
    finally:
        for config in configs:
            del vars(config)[_PLAN]


def register() -> None:
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask)


def _mask(*args: Any, config: Any = None, **kwargs: Any) -> Any:
    plan = getattr(config, _PLAN, None)
    return sdpa_mask(*args, config=config, **kwargs) if plan is None else _planned_mask(plan, **kwargs)


@torch.compiler.disable
def _planned_mask(plan: Plan, mask_function: Any, local_size: int | None = None, **_: Any) -> _PlannedMask:
    expected = causal_mask_function if local_size is None else sliding_window_causal_mask_function(local_size)
    if not _same_closure(mask_function, expected):
        raise CannotPack("its attention mask is neither causal nor a sliding window")
    return _PlannedMask(plan, local_size)


def _same_closure(a: Any, b: Any) -> bool:
    if isinstance(b, tuple):
        return isinstance(a, tuple) and len(a) == len(b) and all(map(_same_closure, a, b))
    if not callable(b):
        return type(a) is type(b) and a == b
    cells = [tuple(cell.cell_contents for cell in getattr(f, "__closure__", None) or ()) for f in (a, b)]
    return getattr(a, "__code__", None) is b.__code__ and _same_closure(*cells)


def _attention(
    module: nn.Module,
    query: Tensor,  # (B, Hq, Q, D)
    key: Tensor,  # (B, Hkv, K, D)
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    options = Options(query.shape[3] ** -0.5 if scaling is None else scaling, None, softcap, dropout, s_aux)
    if isinstance(attention_mask, _PlannedMask):
        return _over_segments(query, key, value, attention_mask, options, kwargs), None
    if getattr(getattr(module, "config", None), _PLAN, None) is not None:
        raise CannotPack(f"{type(module).__name__} attends with a mask of its own")
    if softcap is None and s_aux is None:
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, is_causal=is_causal, **kwargs
        )
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if attention_mask is None and causal and query.shape[2] > 1:  # what sdpa_mask means by None
        attention_mask = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril_()
    return attend_block(query, key, value, attention_mask, options).transpose(1, 2).contiguous(), None


@torch.compiler.disable
def _over_segments(
    query: Tensor, key: Tensor, value: Tensor, mask: _PlannedMask, options: Options, extras: dict[str, Any]
) -> Tensor:
    if unknown := [name for name, given in extras.items() if given is not None and name not in _HARMLESS]:
        raise CannotPack(f"its attention takes {unknown}")
    rows, _, length, _ = query.shape
    if rows * length != mask.plan.tokens or key.shape[2] != length:
        raise CannotPack("its attention does not have one query and one key for each token")
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    q, k, v = _by_token(query, dtype), _by_token(key, dtype), _by_token(value, dtype)
    window = mask.window if mask.window is not None and mask.window < mask.plan.max_seqlen_k else None
    out = attend(q, k, v, mask.plan, options if window is None else options._replace(window=window)).contiguous()
    return out.view(rows, length, *out.shape[1:])


def _by_token(heads: Tensor, dtype: torch.dtype) -> Tensor:
    """(B, H, L, D) to (B * L, H, D). It runs three times in a layer, so it calls no operator that it can spare."""
    tokens = heads.transpose(1, 2).flatten(0, 1)
    return tokens if tokens.dtype == dtype and tokens.stride(2) == 1 else tokens.to(dtype).contiguous()
