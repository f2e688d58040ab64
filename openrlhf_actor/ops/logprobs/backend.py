"""Chooses between the Triton kernels and their PyTorch reference, two modules with the same functions."""

from types import ModuleType

from torch import Tensor

from ..dispatch import uses_triton
from . import reference


def backend_for(tensor: Tensor) -> ModuleType:
    """Returns the module that computes on `tensor`: `kernels.launch` or `reference`."""
    if not uses_triton(tensor):
        return reference
    from .kernels import launch

    return launch
