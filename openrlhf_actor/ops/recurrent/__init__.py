"""The convolutions and recurrences of hybrid models, over the prefix tree of a packed batch, as custom operators."""

from .op import convolution, recurrence, recurrence_keeping_states
from .tree import encode_tree

__all__ = ["convolution", "encode_tree", "recurrence", "recurrence_keeping_states"]
