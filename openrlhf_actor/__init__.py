"""The policy model for RL post-training of language models."""

from .actor import Actor
from .microbatch import split_batch
from .ops import LogProbs, linear_divergence, linear_logprobs, logprobs_from_logits
from .rollout import Rollout
from .value_models import Critic, RewardModel

__all__ = [
    "Actor",
    "Critic",
    "LogProbs",
    "RewardModel",
    "Rollout",
    "linear_divergence",
    "linear_logprobs",
    "logprobs_from_logits",
    "split_batch",
]
