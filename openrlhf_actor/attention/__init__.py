"""Attention over a layout's segments, as one function registered with transformers."""

from .install import check_choice, is_installed, prepare, uninstall
from .interface import CannotPack, planned
from .kernels import choose_kernel
from .plan import Options, Plan

__all__ = [
    "CannotPack",
    "Options",
    "Plan",
    "check_choice",
    "choose_kernel",
    "is_installed",
    "planned",
    "prepare",
    "uninstall",
]
