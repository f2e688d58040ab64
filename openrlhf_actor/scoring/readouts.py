"""What is read off the model for each scored token."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ..checks import check_count, check_positive, check_temperature
from ..layers.lm_head import HeadOutputs
from ..ops.logprobs import LogitTransform, LogProbs, linear_logprobs, logprobs_from_logits


class Readout(Protocol):
    """Turns M scored rows into named tensors (M, ...), at least one of them floating-point.

    The ranks of a ring compare its `repr`, so that must show every setting. `labels` (M,) is on the host.
    """

    def check(self) -> None:
        """Raises for a bad setting."""

    def from_hidden(self, layer: Any, hidden: Tensor, labels: Tensor, transform: LogitTransform) -> HeadOutputs:
        """From the input (M, H) of a plain linear output `layer`, whose result the model would `transform`."""

    def from_logits(self, logits: Tensor, labels: Tensor) -> HeadOutputs:
        """The same results from the model's own output (M, V)."""


@dataclass(frozen=True)
class LogProbReadout:
    """A policy's results: `log_probs`, and `entropy` if asked for."""

    temperature: float
    entropy: bool
    max_saved_bytes: int

    def check(self) -> None:
        check_temperature("temperature", self.temperature)
        check_count("max_saved_bytes", self.max_saved_bytes)

    def from_hidden(self, layer: Any, hidden: Tensor, labels: Tensor, transform: LogitTransform) -> HeadOutputs:
        results = linear_logprobs(
            hidden,
            layer.weight,
            labels,
            bias=layer.bias,
            temperature=self.temperature,
            logit_scale=transform.scale,
            softcap=transform.softcap,
            return_entropy=self.entropy,
            max_saved_bytes=self.max_saved_bytes,
        )
        return _named(results)

    def from_logits(self, logits: Tensor, labels: Tensor) -> HeadOutputs:
        return _named(logprobs_from_logits(logits, labels, temperature=self.temperature, return_entropy=self.entropy))


@dataclass(frozen=True)
class ValueReadout:
    """A value model's results: `values`, less `mean` and over `std`, and `scored`, which is 1 wherever one is read."""

    mean: float = 0.0
    std: float = 1.0

    def check(self) -> None:
        check_positive("std", self.std)
        if not math.isfinite(self.mean):
            raise ValueError(f"mean={self.mean!r} would make every value infinite or NaN; set a finite number.")

    def from_hidden(self, layer: Any, hidden: Tensor, labels: Tensor, transform: LogitTransform) -> HeadOutputs:
        # Only a plain layer is fused, so someone has put one in the place of the head.
        raise TypeError("The value head is now a plain nn.Linear, which rounds values; copy its weight into the head.")

    def from_logits(self, logits: Tensor, labels: Tensor) -> HeadOutputs:
        if logits.dtype != torch.float32:
            raise TypeError(f"The model casts its values to {logits.dtype}, which rounds them; unset output_dtype.")
        values = (logits[:, 0] - self.mean) / self.std
        return {"values": values, "scored": torch.ones_like(values, dtype=torch.int32)}


def _named(results: LogProbs) -> HeadOutputs:
    return {name: values for name, values in results._asdict().items() if values is not None}
