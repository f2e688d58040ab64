"""Log-probabilities and entropy from tensors. Nothing here knows about models or batches."""

from .linear import DEFAULT_SAVED_BYTES, linear_logprobs
from .logits import logprobs_from_logits
from .softmax import LogitTransform, LogProbs

__all__ = ["DEFAULT_SAVED_BYTES", "LogProbs", "LogitTransform", "linear_logprobs", "logprobs_from_logits"]
