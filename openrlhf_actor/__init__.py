"""The policy model for RL post-training of language models."""

from .ops import LogProbs, linear_logprobs, logprobs_from_logits

__all__ = ["LogProbs", "linear_logprobs", "logprobs_from_logits"]
