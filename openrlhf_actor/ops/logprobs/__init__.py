"""Log-probabilities, entropy and divergences from tensors. Nothing here knows about models or batches."""

from .divergence import linear_divergence
from .head import Head
from .linear import DEFAULT_SAVED_BYTES, linear_logprobs
from .logits import logprobs_from_logits
from .read import read_head
from .softmax import LogitTransform, LogProbs

__all__ = [
    "DEFAULT_SAVED_BYTES",
    "Head",
    "LogProbs",
    "LogitTransform",
    "linear_divergence",
    "linear_logprobs",
    "logprobs_from_logits",
    "read_head",
]
