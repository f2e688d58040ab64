"""From a model, however it is wrapped, to files, to an inference engine or to its reference policy."""

from .export import inference_weights, weights_of_one_dtype
from .reference import Reference
from .save import save

__all__ = ["Reference", "inference_weights", "save", "weights_of_one_dtype"]
