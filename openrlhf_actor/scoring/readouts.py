"""What is read off the model for each scored token."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from ..checks import check_count, check_temperature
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


def _named(results: LogProbs) -> HeadOutputs:
    return {name: values for name, values in results._asdict().items() if values is not None}
