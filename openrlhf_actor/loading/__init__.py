"""From the constructor's options to a model."""

from .load import load
from .options import LoadOptions

__all__ = ["LoadOptions", "load"]
