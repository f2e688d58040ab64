"""The attention function and the mask function that transformers calls.

A batch's metadata reaches each layer as that layer's attention mask. Every model passes its masks on, also through
checkpoint recomputation, where some drop extra keywords; and the mask says which window the layer really has.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import (
    causal_mask_function,
    chunked_causal_mask_function,
    sdpa_mask,
    sliding_window_causal_mask_function,
)

from ...ops.attention import Options, dense_attention
from ..metadata import AttentionMetadata, CannotPack, PackedMask

NAME = "openrlhf_actor"  # "flash" or "/" in the name would send transformers to other loaders
_METADATA = "_openrlhf_actor_metadata"
# Keywords that reach attention and do not change it. The window is read from the mask.
HARMLESS = {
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


@contextmanager
def packed_masks(configs: list[Any], metadata: AttentionMetadata | None) -> Iterator[None]:
    """While this is open, the model that reads `configs` builds masks that carry `metadata`."""
    # The config is the one object of the model that transformers hands to a mask function.
    if any(_METADATA in vars(config) for config in configs):
        raise RuntimeError("This model is already in an Actor's forward; call it from one thread at a time.")
    register()
    for config in configs:
        vars(config)[_METADATA] = metadata
    try:
        yield
    finally:
        for config in configs:
            del vars(config)[_METADATA]


def is_packing(config: Any) -> bool:
    """Whether the model that reads `config` is inside `packed_masks`, with metadata."""
    return getattr(config, _METADATA, None) is not None


def register() -> None:
    """Makes transformers know this attention by `NAME`. That changes no model."""
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask)


def _mask(*args: Any, config: Any = None, **kwargs: Any) -> Any:
    metadata = getattr(config, _METADATA, None)
    return sdpa_mask(*args, config=config, **kwargs) if metadata is None else _packed_mask(metadata, config, **kwargs)


@torch.compiler.disable
def recurrent_mask(config: Any, *args: Any, **kwargs: Any) -> Any:
    """The mask of convolution and recurrent layers, for which transformers asks no registered function."""
    metadata = getattr(config, _METADATA, None)
    if metadata is None:
        return masking_utils.create_recurrent_attention_mask(config, *args, **kwargs)
    metadata.prepare_tree()
    return PackedMask(metadata, None)


@torch.compiler.disable
def compression_mask(config: Any, *args: Any, **kwargs: Any) -> Any:
    """Likewise, the mask of Qwen4's indexed attention."""
    metadata = getattr(config, _METADATA, None)
    if metadata is None:
        return masking_utils.create_compression_mask(config, *args, **kwargs)
    metadata.prepare_rows()
    return PackedMask(metadata, None)


@torch.compiler.disable
def _packed_mask(
    metadata: AttentionMetadata, config: Any, mask_function: Any, local_size: int | None = None, **_: Any
) -> PackedMask:
    expected = causal_mask_function if local_size is None else sliding_window_causal_mask_function(local_size)
    if _same_closure(mask_function, expected):
        mask = PackedMask(metadata, local_size)
    # Chunks start after a row's left padding, of which a layout has none.
    elif local_size is not None and _same_closure(mask_function, chunked_causal_mask_function(local_size, ...)):
        mask = PackedMask(metadata.in_chunks(local_size), None)
    else:
        raise CannotPack("its attention mask is not causal, a sliding window or chunked")
    if vars(config).get("attn_temperature_tuning"):
        mask.metadata.prepare_shifts()
    return mask


def _same_closure(a: Any, b: Any) -> bool:
    """Whether two functions have the same code and close over the same values. `...` in `b` matches any value."""
    if isinstance(b, tuple):
        return isinstance(a, tuple) and len(a) == len(b) and all(map(_same_closure, a, b))
    if not callable(b):
        return b is ... or (type(a) is type(b) and a == b)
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
    """Attends over segments under a `PackedMask`, and otherwise as transformers would. Returns (B, Q, Hq, Dv)."""
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    if isinstance(attention_mask, PackedMask):
        if unknown := [name for name, given in kwargs.items() if given is not None and name not in HARMLESS]:
            raise CannotPack(f"its attention takes {unknown}")
        options = Options(scale, attention_mask.window, softcap, dropout)
        return _over_segments(query, key, value, attention_mask.metadata, options, s_aux), None
    if not kwargs.pop("in_rows", False) and is_packing(getattr(module, "config", None)):
        raise CannotPack(f"{type(module).__name__} attends with a mask of its own")
    if softcap is None and s_aux is None:
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, is_causal=is_causal, **kwargs
        )
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if attention_mask is None and causal and query.shape[2] > 1:  # what sdpa_mask means by None
        attention_mask = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril_()
    out = dense_attention(query, key, value, attention_mask, Options(scale, None, softcap, dropout), s_aux)
    return out.transpose(1, 2).contiguous(), None


def _over_segments(
    query: Tensor, key: Tensor, value: Tensor, metadata: AttentionMetadata, options: Options, sinks: Tensor | None
) -> Tensor:
    rows, _, length, _ = query.shape
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    q, k, v = _by_token(query, dtype), _by_token(key, dtype), _by_token(value, dtype)
    out = metadata.attend(q, k, v, options, sinks).contiguous()
    return out.view(rows, length, *out.shape[1:])


def _by_token(heads: Tensor, dtype: torch.dtype) -> Tensor:
    """(B, H, L, D) to (B * L, H, D)."""
    tokens = heads.transpose(1, 2).flatten(0, 1)
    return tokens if tokens.dtype == dtype else tokens.to(dtype)  # even a cast that does nothing costs the host
