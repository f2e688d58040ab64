"""Masks in, indices out. Host arrays only: no model and no communication."""

from .batch import Batch, Limits, read_batch
from .layout import Layout, Segments
from .packed import pack
from .padded import pad

__all__ = ["Batch", "Layout", "Limits", "Segments", "pack", "pad", "read_batch"]
