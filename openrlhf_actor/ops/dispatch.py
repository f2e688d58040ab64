"""Decides between a Triton kernel and its PyTorch reference."""

import os

from torch import Tensor


def uses_triton(tensor: Tensor) -> bool:
    """Whether operators run their kernels on `tensor`: on a GPU, or anywhere in Triton's interpreter."""
    return tensor.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"
