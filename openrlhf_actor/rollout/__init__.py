"""Samples responses from the distribution that `Actor.forward` scores."""

from .generate import Sampler
from .request import Request
from .result import Rollout
from .serving import Settings

__all__ = ["Request", "Rollout", "Sampler", "Settings"]
