"""How wide a model's attention is, which bounds the tokens of a training forward."""

from typing import Any

from torch import nn

from .structure import decoder_modules, text_config
from .unwrap import base_model


def query_width(model: nn.Module) -> int:
    """The most elements that a token's queries take in one layer, as FlashAttention pads them; 0 without attention."""
    config, widths = text_config(base_model(model)), [0]
    for layer in config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]:
        if heads := _size(layer, "num_attention_heads"):
            latent = _size(layer, "qk_nope_head_dim") + _size(layer, "qk_rope_head_dim")
            head_dim = max(latent, *(_size(layer, name) for name in ("head_dim", "global_head_dim", "v_head_dim")))
            widths.append(heads * _padded(head_dim or _size(layer, "hidden_size") // heads))
    for module in decoder_modules(model):  # some configs give other heads to some layers, under names of their own
        if head_dim := _size(module, "v_head_dim") or _size(module, "head_dim"):
            widths.append(_size(getattr(module, "o_proj", None), "in_features") // head_dim * _padded(head_dim))
    return max(widths)


def _size(owner: Any, name: str) -> int:
    value = getattr(owner, name, None)
    return value if isinstance(value, int) else 0


def _padded(head_dim: int) -> int:
    step = 32 if head_dim <= 128 else 64
    return -(-head_dim // step) * step
