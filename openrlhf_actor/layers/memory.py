"""How a layer trades time for memory. Only shapes and the card's size decide, so ranks and forwards agree."""

from enum import Enum
from functools import cache

import torch
from torch import Tensor, nn

_WIDTHS = "_openrlhf_actor_kept_widths"  # on a decoder layer


class Keep(Enum):
    """What a compiled layer saves for backward beside its input. The rest is computed again."""

    INPUT = "only their input"
    ATTENTION = "attention's result"
    PROJECTIONS = "attention's result and projections"
    PRODUCTS = "every matrix product"


def is_projection(inputs: int, outputs: int) -> bool:
    """Whether a product of these widths is one of attention's, and not an MLP's wide one."""
    return outputs <= 2 * inputs


def note_widths(layers: list[nn.Module]) -> None:
    """Records what the layers would keep for each token on average, so that all kinds in a model decide alike."""
    linears = [module for layer in layers for module in layer.modules() if isinstance(module, nn.Linear)]
    # The MLP's last product is counted and need not be kept; it stands for attention's result.
    widths = [linear.out_features for linear in linears if is_projection(linear.in_features, linear.out_features)]
    for layer in layers:
        vars(layer)[_WIDTHS] = len(layers), sum(widths) // len(layers)


def affordable(layer: nn.Module, hidden: Tensor) -> Keep:
    """The most that all checkpointed layers together can keep of `hidden` (B, T, H) in a tenth of the card."""
    depth, projections = vars(layer)[_WIDTHS]
    width = card_bytes(hidden.device) // (10 * depth * hidden.shape[:2].numel() * hidden.element_size())
    if width < hidden.shape[2]:
        return Keep.INPUT
    return Keep.PROJECTIONS if hidden.shape[2] < projections <= width else Keep.ATTENTION


def tile_tokens(hidden: Tensor) -> int:
    """The tokens of (..., H) that an MLP takes at once: an activation of width 4H then fills 1/32 of the card."""
    return max(1, card_bytes(hidden.device) // (32 * 4 * hidden.shape[-1] * hidden.element_size()))


def is_long(hidden: Tensor) -> bool:
    """Whether (..., H) holds more than one tile."""
    return hidden.shape[:-1].numel() > tile_tokens(hidden)


@cache
def card_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 16 << 30
