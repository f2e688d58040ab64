"""Finds where top-p sampling cuts a distribution off. On a GPU it does so without sorting the vocabulary."""

import torch
from torch import Tensor

from .dispatch import uses_triton

_WIDEST_TO_SORT = 1024


def nucleus_threshold(weights: Tensor, share: float) -> Tensor:
    """The highest threshold (B, 1) for which the `weights` (B, V) at or above it have `share` of their row's sum.

    The weights are fp32, from 0 to 1. The result may be up to three steps of fp32 too low.
    """
    if uses_triton(weights) and weights.shape[1] > _WIDEST_TO_SORT:
        from .nucleus_kernels import search  # Triton is absent off Linux

        return search(weights, share)
    ordered = weights.sort(1, descending=True).values
    running = ordered.cumsum(1, dtype=torch.float64)
    return ordered.gather(1, (running[:, :-1] < share * running[:, -1:]).sum(1, keepdim=True))
