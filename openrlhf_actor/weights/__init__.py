"""From a model, however it is wrapped, to files or to an inference engine."""

from .export import inference_weights
from .save import save

__all__ = ["inference_weights", "save"]
