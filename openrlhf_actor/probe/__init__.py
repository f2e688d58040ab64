"""Finds out what a model does by running it on a few tokens, once, before its first real forward.

Names in configs mislead, and flags such as `_supports_attention_backend` promise too much; behaviour does not.
The model is left as it was found.
"""

from .capabilities import Capabilities
from .observe import is_coarse, probe, probe_tokens

__all__ = ["Capabilities", "is_coarse", "probe", "probe_tokens"]
