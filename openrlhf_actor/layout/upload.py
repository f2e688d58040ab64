"""Moves host indices to a device."""

import torch
from torch import Tensor

from .batch import Indices


def upload(indices: Indices, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Copies `indices` to `device`, without waiting for the work that it has queued."""
    return torch.from_numpy(indices).to(dtype).to(device, non_blocking=True)
