"""Samples responses from the distribution that `Actor.forward` scores."""

from .request import Request
from .result import Rollout
from .sampler import Sampler

__all__ = ["Request", "Rollout", "Sampler"]
