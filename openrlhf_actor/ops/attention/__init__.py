"""Causal attention over the segments of a packed batch, as one custom operator."""

from .backends import IMPLEMENTATIONS, require
from .op import attention
from .reference import dense_attention
from .segments import Options, encode_segments

__all__ = ["IMPLEMENTATIONS", "Options", "attention", "dense_attention", "encode_segments", "require"]
