"""From the constructor's options to a model."""

from .model import load
from .options import LoadOptions

__all__ = ["LoadOptions", "load"]
