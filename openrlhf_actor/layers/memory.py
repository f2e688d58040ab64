"""How a layer trades time for memory. Only shapes and the card's size decide, so ranks and forwards agree."""

from functools import cache

import torch
from torch import Tensor, nn

DEPTH = "_openrlhf_actor_depth"  # on a decoder layer: how many the model has


def keeps_attention(layer: nn.Module, hidden: Tensor) -> bool:
    """Whether attention's results in all layers, about as large as their inputs, fit in a tenth of the card."""
    return vars(layer)[DEPTH] * hidden.nbytes <= card_bytes(hidden.device) // 10


def tile_tokens(hidden: Tensor) -> int:
    """The tokens of (..., H) that an MLP takes at once: an activation of width 4H then fills 1/32 of the card."""
    return max(1, card_bytes(hidden.device) // (32 * 4 * hidden.shape[-1] * hidden.element_size()))


@cache
def card_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 16 << 30
