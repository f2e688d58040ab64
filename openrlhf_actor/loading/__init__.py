"""From the constructor's options to a model."""

from .load import load
from .options import HeadOptions, LoadOptions

__all__ = ["HeadOptions", "LoadOptions", "load"]
