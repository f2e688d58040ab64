"""Operators: tensors in, tensors out. Nothing here knows about models."""

from .logprobs import DEFAULT_SAVED_BYTES, LogProbs, linear_divergence, linear_logprobs, logprobs_from_logits

__all__ = ["DEFAULT_SAVED_BYTES", "LogProbs", "linear_divergence", "linear_logprobs", "logprobs_from_logits"]
