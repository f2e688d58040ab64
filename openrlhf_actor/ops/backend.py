"""Chooses between the Triton kernels and their PyTorch twins, two modules with the same functions."""

import os
from types import ModuleType

from torch import Tensor

from . import twins


def backend_for(tensor: Tensor) -> ModuleType:
    if not tensor.is_cuda and os.environ.get("TRITON_INTERPRET") != "1":
        return twins
    from .kernels import launch  # Triton is absent off Linux

    return launch
