"""Samples responses from the distribution that `Actor.forward` scores."""

from .generate import Sampler
from .request import Request
from .result import Rollout

__all__ = ["Request", "Rollout", "Sampler"]
