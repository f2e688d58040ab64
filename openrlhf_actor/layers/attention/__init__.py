"""Attention over a layout's segments, as one function registered with transformers."""

from .install import check_choice, is_installed, prepare, uninstall
from .interface import CannotPack, planned

__all__ = [
    "CannotPack",
    "check_choice",
    "is_installed",
    "planned",
    "prepare",
    "uninstall",
]
