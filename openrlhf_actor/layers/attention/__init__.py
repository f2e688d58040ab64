"""Attention over a layout's segments, as one function registered with transformers."""

from .interface import packed_masks, register
from .mixers import PackingForward, first_mixer
from .switch import check_choice, install, is_installed, special_layers, uninstall, why_cannot_pack

__all__ = [
    "PackingForward",
    "check_choice",
    "first_mixer",
    "install",
    "is_installed",
    "packed_masks",
    "register",
    "special_layers",
    "uninstall",
    "why_cannot_pack",
]
